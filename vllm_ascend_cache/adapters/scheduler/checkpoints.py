"""Ends a hybrid prompt's chunks where a state will be used, and tells the pool which states those are."""

from bisect import bisect_left
from typing import TYPE_CHECKING, Any

from typing_extensions import override
from vllm.v1.request import Request, RequestStatus

from vllm_ascend_cache.adapters import scheduler
from vllm_ascend_cache.eviction.checkpoints import CheckpointRule, end_of_chunk
from vllm_ascend_cache.upstream import compat

if TYPE_CHECKING:
    from vllm_ascend_cache.adapters.scheduler.block_manager import BlockManagerMixin as _Scheduler
else:
    _Scheduler = object


class CheckpointsMixin(_Scheduler):
    """Only ever shortens a chunk to the end of a block, which vLLM does too when a step is full."""

    _rule: CheckpointRule | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # By request id, from its admission.
        self._checkpoints: dict[str, frozenset[int]] = {}
        manager, queue = self.kv_cache_manager, self.retention_queue
        block_size = manager.block_pool.hash_block_size
        # With --prefix-match-unit, vLLM keeps states inside blocks by rules of its own.
        is_by_block = all(group.block_size == block_size for group in manager.coordinator.single_type_managers)
        if not (queue and queue.has_states and self.need_mamba_block_aligned_split and is_by_block):
            return
        self._rule = CheckpointRule(block_size, compat.num_hash_lookahead_tokens(self), compat.num_dropped_blocks(self))
        # Whoever sets an interval asks for states that we would not keep.
        self._keeps_every_state = bool(compat.retention_interval(self.cache_config))
        if not self._keeps_every_state:
            queue.transient_states = self._transient_states

    @override
    def _mamba_block_aligned_split(self, request: Request, num_new_tokens: int, *num_hit_tokens: int) -> int:
        if request.num_preemptions > 1 and _has_a_chunk_in_flight(request):
            # Until that chunk is done, the state before it stays. With a third state, a request that nearly fills
            # the pool would preempt itself for ever.
            return 0
        # The call that every decoding request makes in every step. No line cuts such a chunk.
        if request.num_computed_tokens >= max(request.num_prompt_tokens, request.num_tokens - 1):
            return num_new_tokens
        num_new_tokens = super()._mamba_block_aligned_split(request, num_new_tokens, *num_hit_tokens)
        start = request.num_computed_tokens + sum(num_hit_tokens)
        if self._rule is None or start >= request.num_prompt_tokens:
            return num_new_tokens
        # After a preemption, the prefix that is known is the request's own.
        is_resumed = request.num_preemptions and request.request_id in self._checkpoints
        if request.status is not RequestStatus.RUNNING and not is_resumed:
            self._place_checkpoints(self._rule, request, start)
        checkpoints = self._checkpoints.get(request.request_id, frozenset())
        return end_of_chunk(checkpoints, self._rule.block_size, start, start + num_new_tokens) - start

    @override
    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> object:
        self._checkpoints.pop(request.request_id, None)
        return super()._free_request(request, *args, **kwargs)

    def _place_checkpoints(self, rule: CheckpointRule, request: Request, num_hit_tokens: int) -> None:
        queue, hashes = self.retention_queue, request.block_hashes
        assert queue is not None
        num_hit = num_hit_tokens // rule.block_size
        num_known = bisect_left(hashes, True, lo=num_hit, key=lambda block_hash: not queue.has_seen(block_hash))
        num_known = max(num_known, self.num_blocks_in_tiers(request))
        is_pinned = scheduler.options_of(request, self.cache_settings).has_priority
        checkpoints = rule.checkpoints(request.num_prompt_tokens, num_hit, num_known, is_pinned)
        self._checkpoints[request.request_id] = checkpoints
        compat.keep_shared_prefix_state(request, num_known * rule.block_size if num_known > num_hit else 0)
        if not self._keeps_every_state:
            self.checkpoints_placed(request, {hashes[at - 1] for at in checkpoints if at <= len(hashes)})

    def _transient_states(self, request: Request, position: int) -> list[int]:
        """The request has cached its state at `position`. Returns the positions whose states are now to go first."""
        assert self._rule is not None
        is_loaded = request.status is RequestStatus.WAITING_FOR_REMOTE_KVS
        if is_loaded or position in self._checkpoints.get(request.request_id, (position,)):
            return []
        num_prompt_blocks = request.num_prompt_tokens // self._rule.block_size
        if position <= num_prompt_blocks:
            return [position]
        # Of an answer's states, the next turn can use only the last.
        earlier = position - 1 - self._rule.num_dropped_blocks
        return [earlier] if earlier > num_prompt_blocks else []


def _has_a_chunk_in_flight(request: Request) -> bool:
    return request.num_computed_tokens < request.num_tokens and compat.num_in_flight_tokens(request) > 0
