"""Our connector, in the terms of this line's offloading interfaces."""

from collections.abc import Collection

import torch
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.kv_offload import base
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from vllm_ascend_cache.adapters import patches
from vllm_ascend_cache.adapters.connector.base import Connector, Manager
from vllm_ascend_cache.adapters.connector.worker_side import Slots, WorkerSide
from vllm_ascend_cache.kv_offload.layout import Key
from vllm_ascend_cache.kv_offload.scheduler.host import HOST
from vllm_ascend_cache.kv_offload.tier_specs import DISK

_SOURCES = {HOST: CacheHitSource.HOST, DISK: CacheHitSource.DISK}


@patches.checked
class AscendCacheConnector(Connector):
    # Loads advance only between steps, so a poll would find nothing new.
    supports_transfer_polling = False

    @classmethod
    @override
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> None:
        return None

    @override
    def group_kinds(self) -> list[str]:
        return [_kind_of(group.manager_cls) for group in self._kv_cache_config.kv_cache_groups]

    @override
    def use_transfers(self, side: WorkerSide) -> None:
        # vLLM turns blocks into addresses within the tensors that it is given. In this one, those are their numbers.
        numbers = base.CanonicalKVCacheTensor(torch.empty(1, 1, dtype=torch.int8, device="meta"), 1)
        references = [[base.CanonicalKVCacheRef(0, 1)] for _ in self._kv_cache_config.kv_cache_groups]
        self.connector_worker.spec.side = side
        self.connector_worker._init_worker(base.CanonicalKVCaches([numbers], references))


def _kind_of(manager: type) -> str:
    if issubclass(manager, MambaManager):
        return "state"
    return "attention" if manager is FullAttentionManager else manager.__name__


@patches.checked
class AscendCacheSpec(base.OffloadingSpec):
    side: WorkerSide

    @override
    def get_manager(self) -> "_Manager":
        return _Manager()

    @override
    def get_worker(self, kv_caches: base.CanonicalKVCaches) -> "_Worker":
        return _Worker(self.side)


@patches.checked
class _Manager(Manager):
    @override
    def lookup(self, key: Key, req_context: base.ReqContext) -> base.LookupResult:
        return base.LookupResult.HIT if self.holds(key, req_context) else base.LookupResult.MISS

    @override
    def get_load_source(self, key: Key, req_context: base.ReqContext) -> CacheHitSource:
        source = self.side.requests[req_context.req_id].source_of(key)
        return _SOURCES.get(source, CacheHitSource.EXTERNAL_UNSPECIFIED)


@patches.checked
class _Worker(base.OffloadingWorker):
    def __init__(self, side: WorkerSide) -> None:
        self._side = side

    @override
    def submit_store(self, job_id: int, device_ptrs: base.DevicePointers, dst_spec: Slots) -> bool:
        self._side.transfers.store(job_id, dst_spec.paired_with(device_ptrs.ptrs))
        return True

    @override
    def submit_load(self, job_id: int, src_spec: Slots, device_ptrs: base.DevicePointers, **_: object) -> bool:
        self._side.transfers.load(job_id, src_spec.paired_with(device_ptrs.ptrs))
        return True

    @override
    def get_finished(self) -> list[base.TransferResult]:
        return [base.TransferResult(job, True, size, seconds) for job, _, size, seconds in self._side.take_finished()]

    @override
    def wait(self, job_ids: Collection[int]) -> None:
        self._side.transfers.wait(job_ids)
