"""Our connector, in the terms of this line's offloading interfaces."""

import os
from collections.abc import Collection, Iterator
from typing import Any

from vllm.v1.kv_cache_interface import FullAttentionSpec, MambaSpec
from vllm.v1.kv_offload.base import GPULoadStoreSpec, OffloadingSpec
from vllm.v1.kv_offload.worker.worker import OffloadingHandler, TransferResult

from vllm_ascend_cache import settings
from vllm_ascend_cache.adapters import compat
from vllm_ascend_cache.adapters.connector import base
from vllm_ascend_cache.adapters.connector.worker_side import Slots, WorkerSide
from vllm_ascend_cache.kv_offload import tier_specs
from vllm_ascend_cache.kv_offload.layout import Key


class AscendCacheConnector(base.Connector):
    prefer_cross_layer_blocks = False

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> None:
        return None

    def kind_of(self, group: Any) -> str:
        spec = group.kv_cache_spec
        if type(spec) is FullAttentionSpec:
            return "attention"
        return "state" if isinstance(spec, MambaSpec) else type(spec).__name__

    def use_transfers(self, side: WorkerSide) -> None:
        self.connector_worker._register_handlers(side)

    def set_xfer_handshake_metadata(self, metadata: Any) -> None:
        if tier_specs.names(settings.current()):
            # This line's chain of block hashes starts from a random value without it. The engine reads it next.
            os.environ.setdefault("PYTHONHASHSEED", "0")
        super().set_xfer_handshake_metadata(metadata)

    def has_pending_push_work(self) -> bool:
        return bool(compat.transfer_jobs(self.connector_scheduler))


class AscendCacheSpec(OffloadingSpec):
    def get_manager(self) -> "_Manager":
        return _Manager()

    def get_handlers(self, side: WorkerSide) -> Iterator[tuple[type, type, "_Handler"]]:
        handler = _Handler(side)
        yield GPULoadStoreSpec, Slots, handler
        yield Slots, GPULoadStoreSpec, handler


class _Manager(base.Manager):
    def lookup(self, key: Key, req_context: Any) -> bool:
        return self.holds(key, req_context)


class _Handler(OffloadingHandler):
    def __init__(self, side: WorkerSide) -> None:
        self._side = side

    def transfer_async(self, job_id: int, spec: tuple[Any, Any]) -> bool:
        source, target = spec
        if isinstance(target, Slots):
            self._side.transfers.store(job_id, target.paired_with(source.block_ids))
        else:
            self._side.transfers.load(job_id, source.paired_with(target.block_ids))
        return True

    def get_finished(self) -> list[TransferResult]:
        return [
            TransferResult(job, True, num_bytes, seconds, ("GPU", "CPU") if is_store else ("CPU", "GPU"))
            for job, is_store, num_bytes, seconds in self._side.take_finished()
        ]

    def wait(self, job_ids: Collection[int]) -> None:
        self._side.transfers.wait(job_ids)
