"""Keeps score against the LRU cache that would have stood in our place."""

from collections import OrderedDict

from vllm_ascend_cache.eviction.learned.run import Run

# How far behind is more than bad luck: this many typical disagreements in a row, and this share of the pool.
_PATIENCE = 5
_PATIENCE_SHARE = 0.01
# Each hit that LRU gets excuses this much of a lost one, so that small losses do not add up without end.
_ALLOWANCE = 0.005
_SIZE_DECAY = 0.99


class ShadowLRU:
    """LRU holds the most recently released runs, so following it costs one number a run."""

    def __init__(self, capacity: int) -> None:
        self._min_patience = _PATIENCE_SHARE * capacity
        self._runs: OrderedDict[Run, None] = OrderedDict()
        self._num_blocks = 0
        self._deficit = 0.0
        self._sum_of_sizes = self._sum_of_squares = 1.0

    def add(self, run: Run) -> None:
        self._runs[run] = None
        self._num_blocks += run.num_in_lru

    def removed(self, run: Run, num_blocks: int) -> None:
        """`run.remove` took this many blocks that LRU held."""
        self._num_blocks -= num_blocks
        if not run.num_in_lru:
            del self._runs[run]

    def shrink_to(self, num_blocks: int) -> None:
        while self._num_blocks > num_blocks:
            oldest = next(iter(self._runs))
            count = min(oldest.num_in_lru, self._num_blocks - num_blocks)
            oldest.num_in_lru -= count
            self.removed(oldest, count)

    def pulls_ahead(self, our_hits: int, lru_hits: int) -> bool:
        """Score one return. True when LRU has clearly done better of late, and then the score starts again.

        This is a CUSUM test: our lead is never saved up, so that old wins cannot hide a change.
        """
        loss = lru_hits - our_hits
        self._deficit = max(0.0, self._deficit + loss - _ALLOWANCE * lru_hits)
        if not loss:
            return False
        self._sum_of_sizes = _SIZE_DECAY * self._sum_of_sizes + abs(loss)
        self._sum_of_squares = _SIZE_DECAY * self._sum_of_squares + loss * loss
        if self._deficit <= max(self._min_patience, _PATIENCE * self._sum_of_squares / self._sum_of_sizes):
            return False
        self._deficit = 0.0
        return True
