"""Our connector, in the terms of this line's offloading interfaces."""

import torch
from typing_extensions import override
from vllm.v1.kv_offload import base
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from vllm_ascend_cache.adapters.connector.base import Connector
from vllm_ascend_cache.adapters.connector.worker_side import Slots, WorkerSide
from vllm_ascend_cache.adapters.v0_30.connector import LookupManager, TransferWorker
from vllm_ascend_cache.kv_offload.layout import Key
from vllm_ascend_cache.kv_offload.scheduler.host import HOST
from vllm_ascend_cache.kv_offload.tier_specs import DISK
from vllm_ascend_cache.upstream import patches

_SOURCES = {HOST: CacheHitSource.HOST, DISK: CacheHitSource.DISK}


@patches.checked
class AscendCacheConnector(Connector):
    # Loads advance only between steps, so a poll would find nothing new.
    supports_transfer_polling = False

    @override
    def use_transfers(self, side: WorkerSide) -> None:
        # vLLM turns blocks into addresses within the tensors that it is given. In this one, those are their numbers.
        numbers = base.CanonicalKVCacheTensor(torch.empty(1, 1, dtype=torch.int8, device="meta"), 1)
        references = [[base.CanonicalKVCacheRef(0, 1)] for _ in self._kv_cache_config.kv_cache_groups]
        self.connector_worker.spec.side = side
        self.connector_worker._init_worker(base.CanonicalKVCaches([numbers], references))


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
class _Manager(LookupManager):
    @override
    def get_load_source(self, key: Key, req_context: base.ReqContext) -> CacheHitSource:
        source = self.side.requests[req_context.req_id].source_of(key)
        return _SOURCES.get(source, CacheHitSource.EXTERNAL_UNSPECIFIED)


@patches.checked
class _Worker(TransferWorker):
    @override
    def submit_store(self, job_id: int, device_ptrs: base.DevicePointers, dst_spec: Slots) -> bool:
        self.side.transfers.store(job_id, dst_spec.paired_with(device_ptrs.ptrs))
        return True

    @override
    def submit_load(self, job_id: int, src_spec: Slots, device_ptrs: base.DevicePointers, **_: object) -> bool:
        self.side.transfers.load(job_id, src_spec.paired_with(device_ptrs.ptrs))
        return True
