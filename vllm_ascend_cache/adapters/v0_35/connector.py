"""Our connector, in the terms of this line's offloading interfaces."""

from collections.abc import Collection
from typing import Any

import torch
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.kv_offload import base
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from vllm_ascend_cache.adapters.connector.base import Connector, Manager
from vllm_ascend_cache.adapters.connector.worker_side import Slots, WorkerSide
from vllm_ascend_cache.kv_offload.layout import Key
from vllm_ascend_cache.kv_offload.scheduler.host import HOST
from vllm_ascend_cache.kv_offload.tier_specs import DISK

_SOURCES = {HOST: CacheHitSource.HOST, DISK: CacheHitSource.DISK}


class AscendCacheConnector(Connector):
    # Loads advance only between steps, so a poll would find nothing new.
    supports_transfer_polling = False

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> None:
        return None

    def kind_of(self, group: Any) -> str:
        if issubclass(group.manager_cls, MambaManager):
            return "state"
        return "attention" if group.manager_cls is FullAttentionManager else group.manager_cls.__name__

    def use_transfers(self, side: WorkerSide) -> None:
        # vLLM turns blocks into addresses within the tensors that it is given. In this one, those are their numbers.
        numbers = base.CanonicalKVCacheTensor(torch.empty(1, 1, dtype=torch.int8, device="meta"), 1)
        references = [[base.CanonicalKVCacheRef(0, 1)] for _ in self._kv_cache_config.kv_cache_groups]
        self.connector_worker.spec.side = side
        self.connector_worker._init_worker(base.CanonicalKVCaches([numbers], references))


class AscendCacheSpec(base.OffloadingSpec):
    side: WorkerSide

    def get_manager(self) -> "_Manager":
        return _Manager()

    def get_worker(self, kv_caches: base.CanonicalKVCaches) -> "_Worker":
        return _Worker(self.side)


class _Manager(Manager):
    def lookup(self, key: Key, req_context: Any) -> base.LookupResult:
        return base.LookupResult.HIT if self.holds(key, req_context) else base.LookupResult.MISS

    def get_load_source(self, key: Key, req_context: Any) -> CacheHitSource:
        source = self.side.sessions[req_context.req_id].source_of(key)
        return _SOURCES.get(source, CacheHitSource.EXTERNAL_UNSPECIFIED)


class _Worker(base.OffloadingWorker):
    def __init__(self, side: WorkerSide) -> None:
        self._side = side

    def submit_store(self, job_id: int, device_ptrs: base.DevicePointers, dst_spec: Slots) -> bool:
        self._side.transfers.store(job_id, dst_spec.paired_with(device_ptrs.ptrs))
        return True

    def submit_load(self, job_id: int, src_spec: Slots, device_ptrs: base.DevicePointers, **_: Any) -> bool:
        self._side.transfers.load(job_id, src_spec.paired_with(device_ptrs.ptrs))
        return True

    def get_finished(self) -> list[base.TransferResult]:
        return [base.TransferResult(job, True, size, seconds) for job, _, size, seconds in self._side.take_finished()]

    def wait(self, job_ids: Collection[int]) -> None:
        self._side.transfers.wait(job_ids)
