"""The default order: recency, extended by remembered hits as far as the traffic shows them to be worth."""

import itertools
import math
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter

from vllm_ascend_cache.eviction.order import Key, Order, history_limit
from vllm_ascend_cache.eviction.reuse import ReuseModel
from vllm_ascend_cache.eviction.run import Branches, Run
from vllm_ascend_cache.eviction.shadow_lru import ShadowLRU

# A block that was hit has a kind by its number of hits. One that was not has a kind by how many new blocks came
# with it, and by whether they continue one user's prefix (a few hits) or start afresh (none, or a system prompt's).
_HIT_GRADES = (1, 2, 4, 8, 16)
_LENGTH_GRADES = (2, 8, 32, 128)
_NUM_NEW_KINDS = 2 * (len(_LENGTH_GRADES) + 1)
# Before any evidence, a block is taken to return in proportion to its hits.
_PRIOR_ODDS = [1.0] * _NUM_NEW_KINDS + [2.0 * hits for hits in _HIT_GRADES]
# Worth is an estimate, so we evict from the kind that LRU would unless another is worth less than this share of it.
_MARGIN = 0.8
_MAX_LRU_TURNOVERS = 16


def _kind(grade: int, length: int, parent_grade: int) -> int:
    if grade:
        return _NUM_NEW_KINDS + grade - 1
    return 2 * bisect_right(_LENGTH_GRADES, length) + (0 < parent_grade < len(_HIT_GRADES))


class LearnedOrder(Order[Key]):
    """Keeps one queue of runs for each kind, and evicts from whichever end of a queue is worth least.

    That is usually an oldest run. It is a newest one when blocks return late and the pool
    cannot keep them all for so long, as in a loop. Whenever LRU would clearly have done
    better, this order is LRU for one turnover of the pool while it learns afresh, and
    for twice as long after each relapse.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._history_limit = history_limit(capacity)
        self._model = ReuseModel(capacity, _PRIOR_ODDS)
        self._shadow = ShadowLRU(capacity)
        self._branches = Branches()
        self._hits_in_use: dict[Key, int] = {}
        self._run_of: dict[Key, Run[Key]] = {}
        self._queues: list[OrderedDict[Run[Key], None]] = [OrderedDict() for _ in _PRIOR_ODDS]
        self._runs_with_evicted: OrderedDict[Run[Key], None] = OrderedDict()
        self._serial = itertools.count()
        self._num_idle = 0
        self._num_new_lru_misses = 0
        self._lru_until = self._lru_spell = 0
        # Decoding evicts one block at a time, so the choice of a run is kept until the next release.
        self._victim: Run[Key] | None = None

    def __len__(self) -> int:
        return self._num_idle

    def __contains__(self, key: Key) -> bool:
        run = self._run_of.get(key)
        return key in self._hits_in_use if run is None else run.is_idle(key)

    def is_in_use(self, key: Key) -> bool:
        return key in self._hits_in_use

    def use(self, keys: Sequence[Key]) -> list[Key]:
        in_use = self._hits_in_use
        num_not_missed = len(in_use)
        returned: list[Key] = []
        for run, group in itertools.groupby(keys, self._run_of.get):
            if run is None:
                for key in group:
                    in_use[key] = in_use.get(key, -1) + 1
                continue
            hits_by_key = dict.fromkeys(group, run.hits + 1)
            in_use.update(hits_by_key)
            taken = list(hits_by_key)
            if taken[0] == run.keys[0]:
                self._branches.attach(run, taken[-1])
            evicted, num_idle, num_in_lru = self._take(run, taken, returned=True)
            returned += evicted
            num_not_missed += num_in_lru
            if self._shadow.pulls_ahead(num_idle, num_in_lru):
                self._fall_back_to_lru()
        self._num_new_lru_misses += len(in_use) - num_not_missed
        return returned

    def release(self, keys: Sequence[Key]) -> None:
        self._model.advance(self._num_new_lru_misses)
        self._num_new_lru_misses = 0
        self._victim = None

        chain = [key for key in reversed(keys) if key in self._hits_in_use]
        if len(set(chain)) < len(chain):
            chain = list(dict.fromkeys(chain))
        parts = list(_split_by_grade(map(self._hits_in_use.pop, chain)))
        end = len(chain)
        for index in reversed(range(len(parts))):
            grade, hits, length = parts[index]
            kind = _kind(grade, length, parts[index - 1][0] if index else 0)
            run = Run(chain[end - length : end], hits, kind, self._model.now, next(self._serial), length, length)
            end -= length
            if end:
                self._branches.attach(run, chain[end - 1])
            self._run_of.update(zip(run.keys, itertools.repeat(run)))
            self._queues[kind][run] = None
            self._model.watch(kind, length)
            self._shadow.add(run)
        self._num_idle += len(chain)
        self._shadow.shrink_to(self._num_idle)

    def evict(self, count: int) -> list[Key]:
        victims: list[Key] = []
        while len(victims) < count:
            if self._victim is None or not self._victim.num_idle:
                self._victim = self._least_worth()
            run, keys = self._branches.free_end(self._victim, count - len(victims))
            victims += keys
            run.num_idle -= len(keys)
            self._runs_with_evicted[run] = None
            if not run.num_idle:
                del self._queues[run.kind][run]
                self._branches.detach(run)
        self._num_idle -= count
        while len(self._run_of) - self._num_idle > self._history_limit:
            self._forget(self._runs_with_evicted.popitem(last=False)[0])
        return victims

    def discard(self, keys: Iterable[Key]) -> None:
        for run, group in itertools.groupby(keys, self._run_of.get):
            if run is None:
                for key in group:
                    self._hits_in_use.pop(key, None)
            else:
                self._take(run, list(dict.fromkeys(group)), returned=False)

    def _fall_back_to_lru(self) -> None:
        now = self._model.now
        if now >= self._lru_until:
            self._model.doubt()
            if now < self._lru_until + 2 * self._lru_spell:
                self._lru_spell = min(2 * self._lru_spell, _MAX_LRU_TURNOVERS * self._capacity)
            else:
                self._lru_spell = self._capacity
        self._lru_until = now + self._lru_spell

    def _least_worth(self) -> Run[Key]:
        oldest = sorted((next(iter(queue)) for queue in self._queues if queue), key=attrgetter("serial"))
        victim = lru_choice = oldest[0]
        model = self._model
        if model.now < self._lru_until:
            return lru_choice
        least = math.inf
        for old in oldest:
            new = next(reversed(self._queues[old.kind]))
            scale = _MARGIN if old is lru_choice else 1
            if (worth := scale * model.worth[old.kind][model.age_bin(old.released_at)]) < least:
                least, victim = worth, old
            if (worth := scale * model.worth_if_newest[new.kind][model.age_bin(new.released_at)]) < least:
                least, victim = worth, new
        return victim

    def _take(self, run: Run[Key], keys: list[Key], *, returned: bool) -> tuple[list[Key], int, int]:
        evicted, num_idle, num_in_lru = run.remove(keys)
        for key in keys:
            del self._run_of[key]
        self._num_idle -= num_idle
        self._model.end_watch(run.kind, run.released_at, len(keys), returned=returned)
        if num_in_lru:
            self._shadow.removed(run, num_in_lru)
        if not run.num_idle:
            self._queues[run.kind].pop(run, None)
            self._branches.detach(run)
        if len(run.keys) == run.num_idle:
            self._runs_with_evicted.pop(run, None)
        return evicted, num_idle, num_in_lru

    def _forget(self, run: Run[Key]) -> None:
        self._model.end_watch(run.kind, run.released_at, len(run.keys) - run.num_idle, returned=False)
        for key in run.keys[run.num_idle :]:
            del self._run_of[key]
        del run.keys[run.num_idle :]


def _split_by_grade(hits_by_block: Iterable[int]) -> Iterator[tuple[int, int, int]]:
    """The grade, the hits of the first block and the length of each stretch of blocks with one grade."""
    stretches = ((hits, len(list(same))) for hits, same in itertools.groupby(hits_by_block))
    for grade, group in itertools.groupby(stretches, lambda stretch: bisect_right(_HIT_GRADES, stretch[0])):
        hits, lengths = zip(*group, strict=True)
        yield grade, hits[0], sum(lengths)
