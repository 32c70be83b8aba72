"""Counts the prompt tokens that did not hit, by cause."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import add
from typing import NamedTuple

from vllm.v1.core.kv_cache_utils import BlockHash
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.metrics.stats import PrefillStats
from vllm.v1.request import Request

from vllm_ascend_cache.adapters import metrics
from vllm_ascend_cache.adapters.keys.whole_blocks import WholeBlocks
from vllm_ascend_cache.adapters.scheduler.cache_options import CacheOptions
from vllm_ascend_cache.adapters.scheduler.restores import NoRestores
from vllm_ascend_cache.adapters.scheduler.retention import RetentionQueue
from vllm_ascend_cache.metrics.series import MISS_SERIES, Misses
from vllm_ascend_cache.request_options import DEVICE
from vllm_ascend_cache.scheduling.miss_causes import Prospect, Recalled, causes_of
from vllm_ascend_cache.scheduling.seen_text import Sample, SeenText
from vllm_ascend_cache.upstream import compat, patches

# An attribute of a request.
_SAMPLE = "ascend_cache_passages"


def _sampling(init: patches.Function, request: Request, *args: object, **kwargs: object) -> None:
    """On the engine's input thread, where vLLM hashes the prompt's blocks too, and where no step waits for it."""
    init(request, *args, **kwargs)
    setattr(request, _SAMPLE, Sample([], []))
    # An error would end that thread.
    with suppress(OverflowError, TypeError):
        setattr(request, _SAMPLE, Sample.of(request.prompt_token_ids or ()))


class _Started(NamedTuple):
    stats: PrefillStats
    prospect: Prospect
    stores: bool


class MissMeter:
    """A request counts when vLLM reports its prompt, with its first token. So the two add up."""

    def __init__(
        self, scheduler: Scheduler, queue: RetentionQueue | None, restores: NoRestores, options: CacheOptions
    ) -> None:
        self.tokens = Misses()
        manager = scheduler.kv_cache_manager
        self._restores, self._options = restores, options
        self._is_caching = queue is not None
        blocks = WholeBlocks.of(manager)
        self._queue = queue if queue and queue.has_attention and blocks else None
        self._blocks = blocks or WholeBlocks(manager.block_pool.hash_block_size)
        self._num_dropped_blocks = compat.num_dropped_blocks(scheduler)
        self.seen_text = SeenText(self._blocks.size)
        self._started: dict[Request, _Started] = {}
        # Those whose own options limit their hits, and those that a tier's silence about erasures keeps from any.
        self._limited: set[Request] = set()
        self._in_doubt: set[Request] = set()
        self._publisher = None
        if compat.collects_stats(scheduler):
            self._publisher = metrics.publisher(scheduler.vllm_config, MISS_SERIES)
            self._publisher.publish(self.tokens)
            patches.around(Request, "__init__", _sampling)

    def add(self, request: Request, may_hit: bool) -> None:
        """Call while only its own options have limited its hit."""
        asks_for_less = "max_load_tokens" in (request.kv_transfer_params or ())
        if asks_for_less or self._options.of(request).skips(DEVICE) or compat.limits_its_hit(request):
            self._limited.add(request)
        if not may_hit:
            self._in_doubt.add(request)

    def before_admission(self, request: Request) -> None:
        """The pool has not cached any of its own blocks yet."""
        if self._publisher and request.prefill_stats and not request.num_preemptions:
            stores = self._options.of(request).stores
            self._started[request] = _Started(request.prefill_stats, self._prospect(request), stores)

    def after_output(self) -> None:
        for request in [one for one in self._started if one.prefill_stats is None or one.is_finished()]:
            started = self._started.pop(request)
            if request.prefill_stats is None:
                self._count(request, started)

    def remove(self, request: Request) -> None:
        """If it ends with its first token, vLLM has yet to report it."""
        self._limited.discard(request)
        self._in_doubt.discard(request)

    def _prospect(self, request: Request) -> Prospect:
        in_tiers, size = self._restores.state_of(request), self._blocks.size
        is_in_doubt = request in self._in_doubt
        prospect = Prospect(
            has_limited_hits=request in self._limited,
            has_lacked_a_tier=is_in_doubt or bool(in_tiers and in_tiers.has_lacked_a_tier),
        )
        if (queue := self._queue) is None:
            return prospect
        hashes = self._blocks.hashes(request)
        held = 0 if is_in_doubt else _num_leading(hashes, queue.holds, 0)
        held = max(held, in_tiers.num_known_blocks if in_tiers else 0)
        seen = _num_leading(hashes, queue.has_seen, held)
        # The last token is always computed, for its logits.
        usable = min(held, (request.num_prompt_tokens - 1) // size) - self._num_dropped_blocks
        return prospect._replace(usable=usable * size * queue.has_states, held=held * size, seen=seen * size)

    def _count(self, request: Request, started: _Started) -> None:
        stats, prospect, stores = started
        num_tokens, num_hit, size = stats.num_prompt_tokens, stats.num_cached_tokens, self._blocks.size
        recalled = Recalled()
        if self._is_caching and request.prompt_token_ids:
            hashes, sample = self._blocks.hashes(request), getattr(request, _SAMPLE)
            start = min(max(prospect.seen, num_hit) // size, len(hashes)) * size
            recalled = self.seen_text.recall(
                request.prompt_token_ids, sample, hashes, start, request.cache_salt, stores
            )
            recalled = recalled.without(max(0, num_hit - start))
        causes = causes_of(
            num_tokens,
            num_hit,
            prospect,
            recalled,
            unanswered=(num_tokens - 1) // size * size,
            is_private=not (stores and self._is_caching),
        )
        self.tokens = Misses._make(map(add, self.tokens, causes))
        assert self._publisher is not None
        self._publisher.publish(self.tokens)


def _num_leading(hashes: Sequence[BlockHash], has: Callable[[BlockHash], bool], least: int) -> int:
    if least >= len(hashes) or not has(hashes[least]):
        return least
    return bisect_left(hashes, True, lo=least + 1, key=lambda block_hash: not has(block_hash))
