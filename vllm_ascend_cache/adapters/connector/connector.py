"""The KV tiers' connector, for every release line. It passes vLLM's calls to the half that this process has.

It loads what a prefetch has pinned in the host tier, and stores what the device's prefix cache holds.
"""

from typing import TYPE_CHECKING, Any

from typing_extensions import override
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    SupportsHMA,
)
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from vllm_ascend_cache.adapters.connector import waking
from vllm_ascend_cache.adapters.connector.messages import FinishedJobs, StepCopies, WorkerHandshake
from vllm_ascend_cache.adapters.connector.scheduler_side import SchedulerSide
from vllm_ascend_cache.adapters.connector.worker_side import KVCaches, WorkerSide
from vllm_ascend_cache.adapters.events.publisher import KVEventPublisher
from vllm_ascend_cache.kv_offload.scheduler.host import HOST
from vllm_ascend_cache.kv_offload.tier_specs import DISK
from vllm_ascend_cache.upstream import patches
from vllm_ascend_cache.upstream_fixes.shutdown.engine import flush_at_stop

if TYPE_CHECKING:
    from vllm.v1.metrics.cache_hit_source import CacheHitSource


@patches.checked
class AscendCacheConnector(KVConnectorBase_V1, SupportsHMA):
    _scheduler_side: SchedulerSide | None = None
    worker_side: WorkerSide | None = None
    # The scheduler sets it before the handshake, if KV events are on.
    events: KVEventPublisher | None = None

    @property
    def requires_kv_delivery(self) -> bool:
        """A decode instance computes whatever does not reach it, so a preempted prefill need not start over."""
        return False

    @override
    def shutdown(self) -> None:
        if self.worker_side:
            self.worker_side.transfers.close()
        if self._scheduler_side:
            self._scheduler_side.tiers.close()

    # In the scheduler.

    @property
    def side(self) -> SchedulerSide:
        assert self._scheduler_side is not None
        return self._scheduler_side

    @override
    def bind_gpu_block_pool(self, gpu_block_pool: BlockPool) -> None:
        self._pool = gpu_block_pool

    @override
    def set_xfer_handshake_metadata(self, metadata: dict[int, KVConnectorHandshakeMetadata]) -> None:
        # 0.35 repeats the handshake when it wakes up.
        if self._scheduler_side:
            return
        workers = [one for _, one in sorted(metadata.items()) if isinstance(one, WorkerHandshake)]
        self._scheduler_side = SchedulerSide(self._vllm_config, self._pool, workers, self.events)
        flush_at_stop(self._vllm_config, self.side.tiers)
        waking.install()

    @override
    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        num_tokens = self.side.restore(request, num_computed_tokens)
        return num_tokens, bool(num_tokens)

    @override
    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        self.side.admit(request, blocks, num_external_tokens)

    def get_external_cache_hit_sources(self, request: Request, num_external_tokens: int) -> "dict[CacheHitSource, int]":
        """Only 0.35 asks. It has no name for a shared store."""
        from vllm.v1.metrics.cache_hit_source import CacheHitSource

        names = {HOST: CacheHitSource.HOST, DISK: CacheHitSource.DISK}
        loaded = self.side.states[request.request_id].loaded_tokens
        return {names.get(tier, CacheHitSource.EXTERNAL_UNSPECIFIED): count for tier, count in loaded.items()}

    @override
    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> StepCopies:
        return self.side.copies_for(scheduler_output)

    @override
    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        if isinstance(finished := connector_output.kv_connector_worker_meta, FinishedJobs):
            self.side.jobs.finish(finished)

    @override
    def request_finished(self, request: Request, block_ids: object) -> tuple[bool, dict[str, Any] | None]:
        """Its blocks are freed at once. A step that reuses one first waits for its store."""
        return False, self.side.finish(request)

    @override
    def request_finished_all_groups(self, request: Request, block_ids: object) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished(request, block_ids)

    def has_pending_push_work(self) -> bool:
        """A worker reports its copies only in a step, so the engine must go on stepping until they have ended."""
        return bool(self.side.jobs)

    @override
    def reset_cache(self) -> bool:
        """Copies in flight end as usual, and the tiers discard what they bring."""
        return self.side.tiers.reset()

    # In a worker.

    @property
    def _worker(self) -> WorkerSide:
        assert self.worker_side is not None
        return self.worker_side

    @override
    def register_kv_caches(self, kv_caches: KVCaches) -> None:
        self.worker_side = WorkerSide.create(self._vllm_config, self._kv_cache_config, kv_caches)

    @override
    def get_handshake_metadata(self) -> WorkerHandshake | None:
        return self.worker_side.handshake if self.worker_side else None

    @override
    def handle_preemptions(self, kv_connector_metadata: KVConnectorMetadata) -> None:
        assert isinstance(kv_connector_metadata, StepCopies)
        self._worker.before_step(kv_connector_metadata)

    @override
    def start_load_kv(self, forward_context: object, **kwargs: object) -> None:
        copies = self._get_connector_metadata()
        assert isinstance(copies, StepCopies)
        self._worker.load(copies)

    @override
    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        return None, self._worker.take_loaded_requests()

    @override
    def build_connector_worker_meta(self) -> FinishedJobs | None:
        return self._worker.take_finished_jobs()

    def _do_nothing(self, *args: object, **kwargs: object) -> None:
        """Blocks move whole and between steps, never layer by layer."""

    wait_for_layer_load = save_kv_layer = wait_for_save = _do_nothing
