"""Our connector, in the terms of this line's offloading interfaces."""

import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict

from typing_extensions import override
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorStats
from vllm.v1.kv_offload.base import GPULoadStoreSpec, OffloadingSpec, ReqContext
from vllm.v1.kv_offload.worker.worker import OffloadingHandler, TransferResult, TransferSpec

from vllm_ascend_cache import settings
from vllm_ascend_cache.adapters.connector import base
from vllm_ascend_cache.adapters.connector.worker_side import Rank, Slots, WorkerSide
from vllm_ascend_cache.kv_offload import tier_specs
from vllm_ascend_cache.kv_offload.layout import Key
from vllm_ascend_cache.upstream import compat, patches


@patches.checked
class AscendCacheConnector(base.Connector):
    prefer_cross_layer_blocks = False

    @override
    def use_transfers(self, side: WorkerSide) -> None:
        self.connector_worker._register_handlers(side)

    @override
    def get_kv_connector_stats(self) -> KVConnectorStats | None:
        """vLLM's logger takes only dicts, which its records become by chance when they pass to another process."""
        if stats := super().get_kv_connector_stats():
            stats.data = {direction: list(map(asdict, records)) for direction, records in stats.data.items()}
        return stats

    @override
    def set_xfer_handshake_metadata(self, metadata: Mapping[int, Rank]) -> None:
        if tier_specs.names(settings.current()):
            # This line's chain of block hashes starts from a random value without it. The engine reads it next.
            os.environ.setdefault("PYTHONHASHSEED", "0")
        super().set_xfer_handshake_metadata(metadata)

    def has_pending_push_work(self) -> bool:
        return bool(compat.transfer_jobs(self.connector_scheduler))


@patches.checked
class AscendCacheSpec(OffloadingSpec):
    @override
    def get_manager(self) -> "_Manager":
        return _Manager()

    @override
    def get_handlers(self, side: WorkerSide) -> Iterator[tuple[type, type, "_Handler"]]:
        handler = _Handler(side)
        yield GPULoadStoreSpec, Slots, handler
        yield Slots, GPULoadStoreSpec, handler


@patches.checked
class _Manager(base.Manager):
    @override
    def lookup(self, key: Key, req_context: ReqContext) -> bool:
        return self.holds(key, req_context)


@patches.checked
class _Handler(OffloadingHandler):
    def __init__(self, side: WorkerSide) -> None:
        self._side = side

    @override
    def transfer_async(self, job_id: int, spec: TransferSpec) -> bool:
        source, target = spec
        if isinstance(target, Slots):
            self._side.transfers.store(job_id, target.paired_with(source.block_ids))
        else:
            self._side.transfers.load(job_id, source.paired_with(target.block_ids))
        return True

    @override
    def get_finished(self) -> list[TransferResult]:
        return [
            TransferResult(job, True, num_bytes, seconds, ("GPU", "CPU") if is_store else ("CPU", "GPU"))
            for job, is_store, num_bytes, seconds in self._side.take_finished()
        ]

    @override
    def wait(self, job_ids: Collection[int]) -> None:
        self._side.transfers.wait(job_ids)
