"""What our offloading connector and its manager are on both lines.

vLLM's connector decides which blocks to offer, waits for every rank, and keeps a block from being reused while it
is being stored. Before it looks anything up, the request's session has gathered and pinned in the host tier all that
it is to find.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.kv_offload.base import OffloadingManager, OffloadPolicy, PrepareStoreOutput, RequestOffloadingContext
from vllm.v1.request import Request

from vllm_ascend_cache.adapters.connector.scheduler_side import SchedulerSide
from vllm_ascend_cache.adapters.connector.worker_side import Rank, Slots, WorkerSide
from vllm_ascend_cache.kv_offload.layout import Key, group_of
from vllm_ascend_cache.settings import SettingError


class Manager(OffloadingManager):
    side: SchedulerSide

    def holds(self, key: Key, context: Any) -> bool:
        return key in self.side.sessions[context.req_id].held

    def on_new_request(self, req_context: Any) -> RequestOffloadingContext:
        # Offer the blocks that the device hit too. What comes after them is of no use in a tier without them.
        return RequestOffloadingContext(OffloadPolicy.REQUEST_LEVEL)

    def prepare_load(self, keys: Collection[Key], req_context: Any) -> Slots:
        return Slots(list(map(group_of, keys)), self.side.sessions[req_context.req_id].start_load(keys))

    def complete_load(self, keys: Collection[Key], req_context: Any) -> None:
        self.side.sessions[req_context.req_id].finish_load()
        self.side.forget_if_over(req_context.req_id)

    def prepare_store(self, keys: Collection[Key], req_context: Any, **_: Any) -> PrepareStoreOutput:
        slots = self.side.session(req_context.req_id).start_store(keys)
        return PrepareStoreOutput(list(slots), Slots(list(map(group_of, slots)), list(slots.values())), [])

    def complete_store(self, keys: Collection[Key], req_context: Any, success: bool = True, **_: Any) -> None:
        self.side.session(req_context.req_id).finish_store(keys, success)
        self.side.forget_if_over(req_context.req_id)

    def on_request_finished(self, req_context: Any) -> None:
        if session := self.side.sessions.get(req_context.req_id):
            session.finish()
            self.side.forget_if_over(req_context.req_id)


class Connector(OffloadingConnector):
    scheduler_side: SchedulerSide | None = None
    worker_side: WorkerSide | None = None

    def kind_of(self, group: Any) -> str:
        """Of a group of layers: "attention" for full attention, "state" for a recurrent one, or its own name."""
        raise NotImplementedError

    def use_transfers(self, side: WorkerSide) -> None:
        """Have vLLM's worker half send its jobs there."""
        raise NotImplementedError

    # In a worker.

    def register_kv_caches(self, kv_caches: Mapping[str, Any]) -> None:
        kinds = [self.kind_of(group) for group in self._kv_cache_config.kv_cache_groups]
        if others := set(kinds) - {"attention", "state"} or ("attention" not in kinds and {"no attention"}):
            raise SettingError(f"KV tiers cannot be used with a model whose cache has {', '.join(sorted(others))}.")
        states = [index for index, kind in enumerate(kinds) if kind == "state"]
        self.worker_side = WorkerSide(self._vllm_config, self._kv_cache_config, kv_caches, states)
        self.use_transfers(self.worker_side)

    def get_handshake_metadata(self) -> Rank | None:
        return self.worker_side.rank if self.worker_side else None

    def start_load_kv(self, *args: Any, **kwargs: Any) -> None:
        super().start_load_kv(*args, **kwargs)
        if self.worker_side:
            self.worker_side.transfers.advance_loads()

    # In the scheduler.

    def set_xfer_handshake_metadata(self, metadata: Mapping[int, Rank]) -> None:
        ranks: Sequence[Rank] = [metadata[rank] for rank in sorted(metadata)]
        self.scheduler_side = self.connector_scheduler.manager.side = SchedulerSide(self._vllm_config, ranks)

    def on_new_request(self, request: Request) -> None:
        self._side.add(request)
        super().on_new_request(request)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        # A preempted request first waits for its own stores. 0.23 would fail an assertion otherwise.
        if self._side.sessions[request.request_id].is_storing or not self._side.restore(request, num_computed_tokens):
            return None, False
        return super().get_num_new_matched_tokens(request, num_computed_tokens)

    def update_state_after_alloc(self, request: Request, blocks: Any, num_external_tokens: int) -> None:
        super().update_state_after_alloc(request, blocks, num_external_tokens)
        self._side.sessions[request.request_id].admitted()

    def request_finished(self, request: Request, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        params = self._side.finish(request)
        return super().request_finished(request, block_ids)[0], params

    request_finished_all_groups = request_finished

    def reset_cache(self) -> bool:
        """vLLM's half is not reset: its transfers in flight end as usual, and ours discards what they bring."""
        self._side.check_weights()
        return self._side.tiers.reset()

    def shutdown(self) -> None:
        super().shutdown()
        if self.worker_side:
            self.worker_side.transfers.close()
        if self.scheduler_side:
            self.scheduler_side.tiers.close()

    @property
    def _side(self) -> SchedulerSide:
        assert self.scheduler_side is not None
        return self.scheduler_side
