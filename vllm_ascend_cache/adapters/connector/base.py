"""What our offloading connector and its manager are on every line.

vLLM's connector decides which blocks to offer, waits for every rank, and keeps a block from being reused while it
is being stored. Before it looks anything up, a prefetch has pinned in the host tier all that it is to find.
"""

from collections.abc import Collection, Mapping
from typing import Any

from typing_extensions import override
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingConnectorMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_offload.base import (
    OffloadingManager,
    OffloadPolicy,
    PrepareStoreOutput,
    ReqContext,
    RequestOffloadingContext,
)
from vllm.v1.request import Request

from vllm_ascend_cache.adapters.connector.scheduler_side import SchedulerSide
from vllm_ascend_cache.adapters.connector.worker_side import KVCaches, Rank, Slots, WorkerSide
from vllm_ascend_cache.adapters.events.announcer import Announcer
from vllm_ascend_cache.kv_offload.layout import Key, group_of
from vllm_ascend_cache.settings import SettingError
from vllm_ascend_cache.upstream import compat
from vllm_ascend_cache.upstream.patches import overridden
from vllm_ascend_cache.upstream_fixes.shutdown.engine import flush_at_stop


class Manager(OffloadingManager):
    side: SchedulerSide

    def holds(self, key: Key, context: ReqContext) -> bool:
        return key in self.side.requests[context.req_id].held

    @override
    def on_new_request(self, req_context: ReqContext) -> RequestOffloadingContext:
        # Offer the blocks that the device hit too. What comes after them is of no use in a tier without them.
        return RequestOffloadingContext(OffloadPolicy.REQUEST_LEVEL)

    @override
    def prepare_load(self, keys: Collection[Key], req_context: ReqContext) -> Slots:
        return Slots(list(map(group_of, keys)), self.side.requests[req_context.req_id].start_load(keys))

    @override
    def complete_load(self, keys: Collection[Key], req_context: ReqContext) -> None:
        self.side.finish_load(req_context.req_id)

    @override
    def prepare_store(self, keys: Collection[Key], req_context: ReqContext, **_: object) -> PrepareStoreOutput:
        slots = self.side.requests[req_context.req_id].start_store(keys)
        return PrepareStoreOutput(list(slots), Slots(list(map(group_of, slots)), list(slots.values())), [])

    @override
    def complete_store(self, keys: Collection[Key], req_context: ReqContext, success: bool = True, **_: object) -> None:
        self.side.requests[req_context.req_id].finish_store(keys, success)
        self.side.forget_if_over(req_context.req_id)

    @override
    def on_request_finished(self, req_context: ReqContext) -> None:
        if state := self.side.requests.get(req_context.req_id):
            state.finish()
            self.side.forget_if_over(req_context.req_id)


class Connector(OffloadingConnector):
    scheduler_side: SchedulerSide | None = None
    worker_side: WorkerSide | None = None
    # The scheduler sets it, if KV events are on.
    announcer: Announcer | None = None

    @classmethod
    @override
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> None:
        return None

    def group_kinds(self) -> list[str]:
        """For each group of layers: "attention" for full attention, "state" for a recurrent one, or its own name."""
        return list(map(compat.kind_of_group, self._kv_cache_config.kv_cache_groups))

    def use_transfers(self, side: WorkerSide) -> None:
        """Have vLLM's worker half send its jobs there."""
        raise NotImplementedError

    # In a worker.

    @override
    def register_kv_caches(self, kv_caches: KVCaches) -> None:
        kinds = self.group_kinds()
        if others := set(kinds) - {"attention", "state"} or ("attention" not in kinds and {"no attention"}):
            raise SettingError(f"KV tiers cannot be used with a model whose cache has {', '.join(sorted(others))}.")
        states = [index for index, kind in enumerate(kinds) if kind == "state"]
        self.worker_side = WorkerSide(self._vllm_config, self._kv_cache_config, kv_caches, states)
        self.use_transfers(self.worker_side)

    @override
    def get_handshake_metadata(self) -> Rank | None:
        return self.worker_side.rank if self.worker_side else None

    @override
    def start_load_kv(self, *args: Any, **kwargs: Any) -> None:
        super().start_load_kv(*args, **kwargs)
        if self.worker_side:
            self.worker_side.transfers.advance_loads()

    # In the scheduler.

    @property
    def side(self) -> SchedulerSide:
        assert self.scheduler_side is not None
        return self.scheduler_side

    @override
    def set_xfer_handshake_metadata(self, metadata: Mapping[int, Rank]) -> None:
        ranks = [metadata[rank] for rank in sorted(metadata)]
        side = SchedulerSide(self._vllm_config, ranks, self.announcer)
        self.scheduler_side = self.connector_scheduler.manager.side = side
        flush_at_stop(self._vllm_config, side.tiers)

    @override
    def on_new_request(self, request: Request) -> None:
        self.side.add(request)
        super().on_new_request(request)

    @override
    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        if not self.side.restore(request, num_computed_tokens):
            return None, False
        num_tokens, is_async = super().get_num_new_matched_tokens(request, num_computed_tokens)
        if num_tokens is None:
            self.side.wait_for_a_load(request)
        return num_tokens, is_async

    @override
    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        super().update_state_after_alloc(request, blocks, num_external_tokens)
        self.side.requests[request.request_id].admitted()

    @override
    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> OffloadingConnectorMetadata:
        # After a forced reset, a request can be reported as preempted in the step that starts its load.
        # 0.30 then fails an assertion. Such a request has no stores to flush.
        preempted = scheduler_output.preempted_req_ids or set()
        with overridden(scheduler_output, "preempted_req_ids", preempted - self.side.loading(preempted)):
            meta = super().build_connector_meta(scheduler_output)
        if self.side.must_flush:
            self.side.must_flush = False
            earlier_jobs = set(compat.transfer_jobs(self.connector_scheduler)) - {*meta.load_jobs, *meta.store_jobs}
            meta.jobs_to_flush = earlier_jobs.union(meta.jobs_to_flush or ())
        return meta

    @override
    def request_finished(self, request: Request, block_ids: object) -> tuple[bool, dict[str, Any] | None]:
        params = self.side.finish(request)
        return super().request_finished(request, block_ids)[0], params

    @override
    def request_finished_all_groups(self, request: Request, block_ids: object) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished(request, block_ids)

    @override
    def reset_cache(self) -> bool:
        """vLLM's half is not reset: its transfers in flight end as usual, and ours discards what they bring."""
        return self.side.tiers.reset()

    @override
    def shutdown(self) -> None:
        super().shutdown()
        if self.worker_side:
            self.worker_side.transfers.close()
        if self.scheduler_side:
            self.scheduler_side.tiers.close()
