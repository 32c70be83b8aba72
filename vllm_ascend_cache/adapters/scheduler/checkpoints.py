"""Ends a hybrid prompt's chunks where a state will be used, and tells the pool which states those are."""

from bisect import bisect_left

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from vllm_ascend_cache.adapters.keys.whole_blocks import WholeBlocks
from vllm_ascend_cache.adapters.scheduler.cache_options import CacheOptions
from vllm_ascend_cache.adapters.scheduler.restores import NoRestores
from vllm_ascend_cache.adapters.scheduler.retention import RetentionQueue
from vllm_ascend_cache.eviction.checkpoints import CheckpointRule, end_of_chunk
from vllm_ascend_cache.upstream import compat


class Checkpoints:
    """Only ever shortens a chunk to the end of a block, which vLLM does too when a step is full.

    With --prefix-match-unit, vLLM also keeps a state inside a prompt's last block, by rules of its own.
    """

    def __init__(
        self, scheduler: Scheduler, queue: RetentionQueue | None, restores: NoRestores, options: CacheOptions
    ) -> None:
        # By request id, from its admission: the numbers of blocks after which its chunks end.
        self.positions: dict[str, frozenset[int]] = {}
        self._restores, self._options = restores, options
        manager = scheduler.kv_cache_manager
        blocks = WholeBlocks.of(manager)
        self._blocks = blocks or WholeBlocks(scheduler.block_size)
        self._rule = CheckpointRule(
            self._blocks.size,
            compat.num_hash_lookahead_tokens(scheduler),
            compat.num_dropped_blocks(scheduler),
        )
        applies = queue and queue.has_states and scheduler.need_mamba_block_aligned_split
        self._queue = queue if applies and blocks else None
        # Whoever sets an interval asks for states that we would not keep.
        self._keeps_every_state = bool(compat.retention_interval(scheduler.cache_config))
        if self._queue and not self._keeps_every_state:
            self._queue.transient_states = self._transient_states

    def cut(self, request: Request, start: int, num_tokens: int) -> int:
        """The length of a chunk that begins at `start`, and has at most `num_tokens`."""
        if self._queue is None or start >= request.num_prompt_tokens or not num_tokens:
            return num_tokens
        # After a preemption, the prefix that is known is the request's own.
        is_resumed = request.num_preemptions and request.request_id in self.positions
        if request.status is not RequestStatus.RUNNING and not is_resumed:
            self._place(self._queue, request, start)
        positions = self.positions.get(request.request_id, frozenset())
        return end_of_chunk(positions, self._rule.block_size, start, start + num_tokens) - start

    def remove(self, request: Request) -> None:
        self.positions.pop(request.request_id, None)

    def _place(self, queue: RetentionQueue, request: Request, num_hit_tokens: int) -> None:
        rule, hashes = self._rule, self._blocks.hashes(request)
        num_hit = num_hit_tokens // rule.block_size
        num_known = bisect_left(hashes, True, lo=num_hit, key=lambda block_hash: not queue.has_seen(block_hash))
        if in_tiers := self._restores.state_of(request):
            num_known = max(num_known, in_tiers.num_known_blocks)
        is_pinned = self._options.of(request).has_priority
        positions = rule.checkpoints(request.num_prompt_tokens, num_hit, num_known, is_pinned)
        self.positions[request.request_id] = positions
        compat.keep_shared_prefix_state(request, num_known * rule.block_size if num_known > num_hit else 0)
        if in_tiers and not self._keeps_every_state:
            in_tiers.transient_states.checkpoints = {hashes[at - 1] for at in positions if at <= len(hashes)}

    def _transient_states(self, request: Request, position: int) -> list[int]:
        """The request has cached its state at `position`. Returns the positions whose states are now to go first."""
        is_loaded = request.status is RequestStatus.WAITING_FOR_REMOTE_KVS
        if is_loaded or position in self.positions.get(request.request_id, (position,)):
            return []
        num_prompt_blocks = request.num_prompt_tokens // self._rule.block_size
        if position <= num_prompt_blocks:
            return [position]
        # Of an answer's states, the next turn can use only the last.
        earlier = position - 1 - self._rule.num_dropped_blocks
        return [earlier] if earlier > num_prompt_blocks else []
