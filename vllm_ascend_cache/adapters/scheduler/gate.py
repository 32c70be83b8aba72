"""Admission: starts a request only if every started request keeps its decode reserve."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import CrossAttentionManager, SingleTypeKVCacheManager
from vllm.v1.request import Request, RequestStatus

from vllm_ascend_cache.scheduling.admission import DecodeReserve, Group, default_reserve
from vllm_ascend_cache.upstream import compat, our_config, patches

_RUNNING = RequestStatus.RUNNING


class AdmissionGate:
    """Stands in front of one KV cache manager's `allocate_slots`, and sets its `reserved_blocks`.

    The scheduler stops admitting at the first refusal, so nobody who ranks behind a refused request passes it, and
    the reserve is waived once nothing runs. Together these rule out starvation.
    """

    def __init__(
        self, scheduler: Scheduler, num_tokens: int | None, before_admission: Callable[[Request], None]
    ) -> None:
        manager = scheduler.kv_cache_manager
        self._scheduler, self._before_admission = scheduler, before_admission
        self._pool = manager.block_pool
        self._allocate_slots = patches.replace(manager, "allocate_slots", self.allocate_slots)

        self.num_slots = compat.num_request_slots(scheduler)
        if our_config.is_prefill_instance(scheduler.vllm_config):
            num_tokens = 0
        elif num_tokens is None:
            # Whoever switches off vLLM's whole-prompt check has asked to overcommit.
            wanted = scheduler.scheduler_config.scheduler_reserve_full_isl
            num_tokens = default_reserve(scheduler.block_size) if wanted else 0
        self._reserve = DecodeReserve(
            num_tokens,
            [_group(one, self._pool.num_gpu_blocks) for one in manager.coordinator.single_type_managers],
            scheduler.max_model_len,
            scheduler.num_spec_tokens + scheduler.num_lookahead_tokens,
        )
        # Admitted, but not running until a connector has loaded their blocks.
        self._loading: list[Request] = []
        self._owed: int | None = None
        # The waiting request that found no room in this step.
        self.refused: Request | None = None
        # Whether it asked for room for a load, which can take more than computing does.
        self.refused_a_load = False
        self.num_deferred: Counter[str] = Counter()
        # The head of the queue is refused again in every step, and counts once.
        self._head_lacked_slot = False
        self._head_lacking_room: str | None = None

    def before_step(self) -> None:
        self._owed = self.refused = None

    def after_step(self) -> None:
        num_running, num_waiting = self._scheduler.get_request_counts()
        if num_waiting and num_running >= self.num_slots and not self._head_lacked_slot:
            self._head_lacked_slot = True
            self.num_deferred["slots"] += 1

    def num_reserved_blocks(self) -> int:
        """The blocks that started requests are promised and do not hold. Takes time for each of them."""
        if not self._reserve.num_tokens:
            return 0
        self._loading = [request for request in self._loading if _holds_blocks_and_waits(request)]
        return self._reserve.owed_to(self._scheduler.running + self._loading)

    def allocate_slots(
        self, request: Request, num_new_tokens: int, *args: Any, num_lookahead_tokens: int = 0, **kwargs: Any
    ) -> KVCacheBlocks | None:
        if request.status is _RUNNING and not args and not kwargs:
            # The call that every running request makes in every step. Forwarding with ** would slow a step by 5%.
            return self._allocate_slots(request, num_new_tokens, num_lookahead_tokens=num_lookahead_tokens)
        kwargs["num_lookahead_tokens"] = num_lookahead_tokens
        if request.status is _RUNNING:
            return self._allocate_slots(request, num_new_tokens, *args, **kwargs)
        # Some of vllm-ascend's schedulers pass these by position.
        kwargs.update(zip(("num_new_computed_tokens", "new_computed_blocks"), args, strict=False))
        # A request that holds blocks was admitted before. Holding it back could only pin those blocks for longer.
        if request.num_computed_tokens:
            blocks = self._allocate_slots(request, num_new_tokens, **kwargs)
        else:
            self._before_admission(request)
            blocks = self._admit(request, num_new_tokens, kwargs)
        if blocks is None:
            self.refused, self.refused_a_load = request, bool(kwargs.get("num_external_computed_tokens"))
        return blocks

    def _admit(self, request: Request, num_new_tokens: int, kwargs: dict[str, Any]) -> KVCacheBlocks | None:
        reserved = 0
        if self._reserve.num_tokens and self._scheduler.running:
            # Running requests are served first, so within a step only admissions change this sum.
            if self._owed is None:
                self._owed = self.num_reserved_blocks()
            num_slots = num_new_tokens + sum(
                kwargs.get(name, 0)
                for name in ("num_new_computed_tokens", "num_external_computed_tokens", "num_lookahead_tokens")
            )
            reserved = self._owed + self._reserve.owed_after(request, num_slots)
            # The scheduler's own figure is for unfinished prefills, which ours includes.
            kwargs["reserved_blocks"] = max(reserved, kwargs.get("reserved_blocks", 0))

        blocks = self._allocate_slots(request, num_new_tokens, **kwargs)
        if blocks is None:
            self._note_no_room(request, kwargs.get("new_computed_blocks"), reserved)
            return None
        self._head_lacked_slot, self._head_lacking_room = False, None
        if self._owed is not None:
            self._owed += self._reserve.owed_to((request,))
        if kwargs.get("delay_cache_blocks") and self._reserve.num_tokens:
            self._loading = [*filter(_holds_blocks_and_waits, self._loading), request]
        return blocks

    def _note_no_room(self, request: Request, hits: KVCacheBlocks | None, reserved: int) -> None:
        if request.request_id == self._head_lacking_room:
            return
        groups = self._reserve.groups
        tables = hits.blocks if hits is not None else [()] * len(groups)
        # A hit on an idle block takes it from the free ones.
        needed = sum(block.ref_cnt == 0 and not block.is_null for table in tables for block in table)
        for group, table in zip(groups, tables, strict=True):
            needed += group.growth(len(table) + group.num_draft_blocks, request.num_tokens) + group.num_draft_blocks
        num_free = self._pool.get_num_free_blocks()
        # Otherwise vLLM had a reason of its own, such as a state that is still being computed.
        if needed + reserved > num_free:
            self._head_lacking_room = request.request_id
            self.num_deferred["blocks" if needed > num_free else "reserve"] += 1


def _holds_blocks_and_waits(request: Request) -> bool:
    return request.num_computed_tokens > 0 and request.status is not _RUNNING and not request.is_finished()


def _group(manager: SingleTypeKVCacheManager, pool_size: int) -> Group:
    if isinstance(manager, CrossAttentionManager):
        return Group(manager.block_size, manager.req_to_blocks, max_growth=0)
    if compat.holds_state(manager):
        return Group.of_states(manager.block_size, manager.req_to_blocks, manager.num_speculative_blocks)  # type: ignore[attr-defined]
    return Group(manager.block_size, manager.req_to_blocks, compat.max_admission_blocks(manager) or pool_size)
