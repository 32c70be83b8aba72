"""Our connector, in the terms of this line's offloading interfaces."""

from collections.abc import Collection

from typing_extensions import override
from vllm.v1.kv_offload import base

from vllm_ascend_cache.adapters.connector.base import Connector, Manager
from vllm_ascend_cache.adapters.connector.worker_side import Slots, WorkerSide
from vllm_ascend_cache.kv_offload.layout import Key
from vllm_ascend_cache.upstream import patches


@patches.checked
class AscendCacheConnector(Connector):
    @override
    def use_transfers(self, side: WorkerSide) -> None:
        self.connector_worker._init_worker(side)


@patches.checked
class AscendCacheSpec(base.OffloadingSpec):
    @override
    def get_manager(self) -> "LookupManager":
        return LookupManager()

    @override
    def get_worker(self, side: WorkerSide) -> "_Worker":
        return _Worker(side)


@patches.checked
class LookupManager(Manager):
    @override
    def lookup(self, key: Key, req_context: base.ReqContext) -> base.LookupResult:
        return base.LookupResult.HIT if self.holds(key, req_context) else base.LookupResult.MISS


@patches.checked
class TransferWorker(base.OffloadingWorker):
    def __init__(self, side: WorkerSide) -> None:
        self.side = side

    @override
    def get_finished(self) -> list[base.TransferResult]:
        return [base.TransferResult(job, True, size, seconds) for job, _, size, seconds in self.side.take_finished()]

    @override
    def wait(self, job_ids: Collection[int]) -> None:
        self.side.transfers.wait(job_ids)


@patches.checked
class _Worker(TransferWorker):
    @override
    def submit_store(self, job_id: int, src_spec: "base.GPULoadStoreSpec", dst_spec: Slots) -> bool:
        self.side.transfers.store(job_id, dst_spec.paired_with(src_spec.block_ids))
        return True

    @override
    def submit_load(self, job_id: int, src_spec: Slots, dst_spec: "base.GPULoadStoreSpec") -> bool:
        self.side.transfers.load(job_id, src_spec.paired_with(dst_spec.block_ids))
        return True
