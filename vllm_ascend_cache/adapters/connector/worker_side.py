"""The connector's work in a worker: its share of the host tier, the self-test, and the copies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import TYPE_CHECKING

import torch
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_ascend_cache.adapters import metrics
from vllm_ascend_cache.adapters.worker import weights
from vllm_ascend_cache.common.shared_memory import Address
from vllm_ascend_cache.common.sizes import gib
from vllm_ascend_cache.kv_offload.layout import SlotLayout
from vllm_ascend_cache.kv_offload.region import Region
from vllm_ascend_cache.kv_offload.scheduler.host import HOST
from vllm_ascend_cache.kv_offload.worker.copier import KVTensors, Pair
from vllm_ascend_cache.kv_offload.worker.self_test import self_test
from vllm_ascend_cache.kv_offload.worker.transfers import Finished, Transfers
from vllm_ascend_cache.metrics.group import MetricGroup
from vllm_ascend_cache.metrics.series import COPY_METRICS, tier_series
from vllm_ascend_cache.settings import SettingError
from vllm_ascend_cache.storage.fingerprint import Stamp

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# By layer: its K and V, or its recurrent states.
KVCaches = Mapping[str, Sequence[torch.Tensor]]


@dataclass
class Rank(KVConnectorHandshakeMetadata):
    """What a worker tells the scheduler at start-up."""

    layout: SlotLayout
    tensors: list[list[str]]
    region: Address
    # What vLLM's default loader has read.
    weight_files: dict[str, Stamp]


@dataclass
class Slots:
    """The host's end of a transfer: a group and a slot for each of the device's blocks."""

    groups: list[int]
    slots: list[int]

    @staticmethod
    def medium() -> str:
        return "CPU"

    def paired_with(self, blocks: Sequence[int]) -> list[Pair]:
        return list(starmap(Pair, zip(self.groups, map(int, blocks), self.slots, strict=True)))


class WorkerSide:
    def __init__(
        self, config: "VllmConfig", kv_cache_config: KVCacheConfig, kv_caches: KVCaches, state_groups: Sequence[int]
    ) -> None:
        tensors = KVTensors(
            [_tensors_of(group.layer_names, kv_caches) for group in kv_cache_config.kv_cache_groups],
            kv_cache_config.num_blocks,
        )
        layout = tensors.layout(config.cache_config.block_size, state_groups)
        self._num_ranks = config.parallel_config.world_size
        num_slots = _num_slots(config, layout)
        self_test(tensors, layout)
        self.region = Region.create(layout, num_slots)
        self.transfers = Transfers(tensors, self.region)
        self.rank = Rank(layout, tensors.describe(), self.region.address, weights.loaded_files(config))
        is_first, publisher_for = get_tensor_model_parallel_rank() == 0, partial(metrics.publisher, config)
        self._metrics = MetricGroup(partial(tier_series, HOST), COPY_METRICS, publisher_for) if is_first else None

    def take_finished(self) -> list[Finished]:
        finished = self.transfers.take_finished()
        if self._metrics is None:
            return finished
        for _, is_store, num_bytes, seconds in finished:
            names = ("written_bytes", "write_seconds") if is_store else ("read_bytes", "read_seconds")
            self._metrics.add(**dict(zip(names, (num_bytes * self._num_ranks, seconds), strict=True)))
        return finished


def _tensors_of(layer_names: Sequence[str], kv_caches: KVCaches) -> list[torch.Tensor]:
    """Layers that share their cache count once."""
    return list({tensor.data_ptr(): tensor for name in layer_names for tensor in kv_caches[name]}.values())


def _num_slots(config: "VllmConfig", layout: SlotLayout) -> int:
    options = config.kv_transfer_config.kv_connector_extra_config
    slot_bytes = layout.slot_bytes * config.parallel_config.world_size
    num_slots = options["host_bytes"] // slot_bytes
    if options["is_staging"]:
        # The longest prompt on its way up, and as much on its way down for each request that can run.
        longest = layout.num_slots_for(-(-config.model_config.max_model_len // layout.block_size))
        num_slots = min(num_slots, (1 + config.scheduler_config.max_num_seqs) * longest)
    if num_slots < layout.num_slots_for(1):
        least = gib(layout.num_slots_for(1) * slot_bytes)
        raise SettingError(f"--kv-offloading-size is too small for one block of this model, which takes {least}.")
    return num_slots
