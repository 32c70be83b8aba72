"""The default order: recency, extended by hits and reuse intervals as far as the traffic shows them to be worth."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence, Sized

from vllm_ascend_cache.eviction.learned import turn
from vllm_ascend_cache.eviction.learned.kinds import PRIOR_ODDS, kind_left_behind, kind_of
from vllm_ascend_cache.eviction.learned.reuse import ReuseModel
from vllm_ascend_cache.eviction.learned.run import Branches, History, Run
from vllm_ascend_cache.eviction.learned.shadow_lru import ShadowLRU
from vllm_ascend_cache.eviction.order import Key, Order, Turn, history_limit

# Worth is an estimate, so we evict from the row that LRU would unless another is worth less than this share of it.
_MARGIN = 0.8
_MAX_LRU_TURNOVERS = 16
_VICTIMS_IN_MEAN = 64


class LearnedOrder(Order[Key]):
    """Keeps one queue of runs for each row of the life table, and evicts from whichever end of a queue is worth least.

    That is usually an oldest run. It is a newest one when blocks return late and the pool
    cannot keep them all for so long, as in a loop. Whenever LRU would clearly have done
    better, this order is LRU for one turnover of the pool while it learns afresh, and
    for twice as long after each relapse.
    """

    def __init__(self, capacity: int, followers: Mapping[Key, Sized]) -> None:
        """`followers` is the policy's own table of the states that ride on each key."""
        self._followers = followers
        self._history_limit = history_limit(capacity)
        self._model = ReuseModel(capacity, PRIOR_ODDS)
        # In a small pool, long enough for the ranks to be worked out from a whole epoch of the new traffic.
        self._turnover = max(capacity, 2 * self._model.epoch_length)
        self._shadow = ShadowLRU(capacity)
        self._branches = Branches()
        self._in_use: dict[Key, History] = {}
        self._run_of: dict[Key, Run[Key]] = {}
        # The runs that have idle keys, the oldest first: all of them, and by row.
        self._idle_runs: OrderedDict[Run[Key], None] = OrderedDict()
        self._queues: dict[int, OrderedDict[Run[Key], None]] = {}
        self._runs_with_evicted: OrderedDict[Run[Key], None] = OrderedDict()
        self._num_idle = 0
        self._num_new_lru_misses = 0
        # Spells of LRU are timed in plain misses, since the model's clock lags when the traffic changes.
        self._num_lru_misses = self._lru_until = self._lru_spell = 0
        # Decoding evicts one block at a time, so the choice of a run is kept until the next release.
        self._victim: Run[Key] | None = None
        # A running mean.
        self._worth_of_victims = 0.0
        self._last_evicted_from: Run[Key] | None = None

    def __len__(self) -> int:
        return self._num_idle

    def tables(self) -> Iterable[dict]:
        return self._run_of, self._in_use

    def __contains__(self, key: Key) -> bool:
        run = self._run_of.get(key)
        return key in self._in_use if run is None else run.is_idle(key)

    def is_in_use(self, key: Key) -> bool:
        return key in self._in_use

    def has_seen(self, key: Key) -> bool:
        return key in self._run_of or key in self._in_use

    def would_go_at_once(self, key: Key) -> bool:
        """Only an answer's kind is known before its release."""
        history, model = self._in_use.get(key), self._model
        if history is None or history.hits or not history.is_answer:
            return False
        rows = (model.row_of(kind_of(history, 1, parent_hits), None) for parent_hits in (0, 1))
        return all(model.worth(row, model.now) < self._worth_of_victims / 2 for row in rows)

    def use(self, keys: Sequence[Key], is_answer: bool) -> list[Key]:
        in_use = self._in_use
        num_not_missed = len(in_use)
        returned: list[Key] = []
        for run, group in itertools.groupby(keys, self._run_of.get):
            if run is None:
                for history, same in itertools.groupby(group, in_use.get):
                    new = History(is_answer=is_answer) if history is None else history.after_hit(0, is_answer)
                    in_use.update(dict.fromkeys(same, new))
                continue
            histories = dict.fromkeys(group, run.history.after_hit(self._model.now - run.released_at, is_answer, run))
            in_use.update(histories)
            taken = list(histories)
            if taken[0] == run.keys[0]:
                self._branches.attach(run, taken[-1])
            evicted, num_idle, num_in_lru = self._take(run, taken, returned=True)
            returned += evicted
            num_not_missed += num_in_lru
            if self._shadow.pulls_ahead(num_idle, num_in_lru):
                self._fall_back_to_lru()
        self._num_new_lru_misses += len(in_use) - num_not_missed
        return returned

    def release(self, keys: Sequence[Key]) -> Turn[Key] | None:
        self._model.advance(self._num_new_lru_misses)
        self._num_lru_misses += self._num_new_lru_misses
        self._num_new_lru_misses = 0
        self._victim = self._without_state(self._last_evicted_from)

        chain = list(filter(self._in_use.__contains__, reversed(keys)))
        if len(set(chain)) < len(chain):
            chain = list(dict.fromkeys(chain))
        stretches = turn.split(map(self._in_use.pop, chain))
        later: Run[Key] | None = None
        for index in reversed(range(len(stretches))):
            for run in turn.left_behind(stretches[index]):
                self._leave_behind(run)
            later = self._add_run(chain, stretches[index], stretches[index - 1].history.hits if index else 0, later)
        self._num_idle += len(chain)
        self._shadow.shrink_to(self._num_idle)
        own = next((stretch for stretch in stretches if stretch.is_next_turn), None)
        if own is None or not self._followers:
            return None
        return Turn(chain[own.start : own.stop - own.num_new], chain[own.stop - own.num_new : own.stop])

    def evict(self, count: int) -> list[Key]:
        victims: list[Key] = []
        while len(victims) < count:
            if self._victim is None or not self._victim.num_idle:
                self._victim = self._least_worth()
            run, keys = self._branches.free_end(self._victim, count - len(victims))
            victims += keys
            run.num_idle -= len(keys)
            self._runs_with_evicted[run] = None
            self._last_evicted_from = run
            if not run.num_idle:
                self._retire(run)
        self._num_idle -= count
        while len(self._run_of) - self._num_idle > self._history_limit:
            self._forget(self._runs_with_evicted.popitem(last=False)[0])
        return victims

    def discard(self, keys: Iterable[Key]) -> None:
        for run, group in itertools.groupby(keys, self._run_of.get):
            if run is None:
                for key in group:
                    self._in_use.pop(key, None)
            else:
                self._take(run, list(dict.fromkeys(group)), returned=False)

    def _add_run(self, chain: list[Key], stretch: turn.Stretch, parent_hits: int, later: Run[Key] | None) -> Run[Key]:
        """`later` is the run that comes behind it in `chain`."""
        history, keys = stretch.history._replace(source=None), chain[stretch.start : stretch.stop]
        row = self._model.row_of(kind_of(history, stretch.num_new, parent_hits), history.reuse_interval)
        run = Run(keys, history, row, self._model.now, len(keys), len(keys))
        if not history.is_answer and (later is None or later.history.is_answer):
            run.ends_prompt, run.answer = True, later
        if stretch.start:
            self._branches.attach(run, chain[stretch.start - 1])
        self._run_of.update(zip(keys, itertools.repeat(run)))
        self._idle_runs[run] = None
        self._enqueue(run)
        self._shadow.add(run)
        return run

    def _enqueue(self, run: Run[Key]) -> None:
        self._model.watch(run.row, len(run.keys))
        if run.num_idle:
            self._queues.setdefault(run.row, OrderedDict())[run] = None

    def _dequeue(self, run: Run[Key]) -> None:
        if run in (queue := self._queues.get(run.row, ())):
            del self._queues[run.row][run]
            if not queue:
                del self._queues[run.row]

    def _retire(self, run: Run[Key]) -> None:
        """It has no idle keys left."""
        self._dequeue(run)
        self._idle_runs.pop(run, None)
        self._branches.detach(run)

    def _leave_behind(self, run: Run[Key]) -> None:
        row = self._model.row_of(kind_left_behind(run.history), None)
        if run.row != row:
            self._model.end_watch(run.row, run.released_at, len(run.keys), returned=False)
            self._dequeue(run)
            run.row, run.released_at = row, self._model.now
            self._enqueue(run)

    def _without_state(self, run: Run[Key] | None) -> Run[Key] | None:
        """A hybrid model's run is of no use once its end has gone, with the state there. The rest of it goes next."""
        if run is None or not self._followers or not run.num_idle or self._branches.is_continued(run):
            return None
        return None if run.keys[run.num_idle - 1] in self._followers else run

    def _fall_back_to_lru(self) -> None:
        now = self._num_lru_misses
        if now >= self._lru_until:
            self._model.doubt()
            self._worth_of_victims = 0
            if now < self._lru_until + 2 * self._lru_spell:
                self._lru_spell = min(2 * self._lru_spell, _MAX_LRU_TURNOVERS * self._turnover)
            else:
                self._lru_spell = self._turnover
        self._lru_until = now + self._lru_spell

    def _least_worth(self) -> Run[Key]:
        victim = lru_choice = next(iter(self._idle_runs))
        model = self._model
        if self._num_lru_misses < self._lru_until:
            return lru_choice
        least = _MARGIN * model.worth(victim.row, victim.released_at) * self._density(victim)
        for row, queue in self._queues.items():
            old, new = next(iter(queue)), next(reversed(queue))
            if (worth := model.worth(row, old.released_at) * self._density(old)) < least:
                least, victim = worth, old
            scale = _MARGIN if row == lru_choice.row else 1
            if (worth := scale * model.worth_if_newest(row, new.released_at) * self._density(new)) < least:
                least, victim = worth, new
        self._worth_of_victims += (least - self._worth_of_victims) / _VICTIMS_IN_MEAN
        return victim

    def _density(self, run: Run[Key]) -> float:
        """The share of its room that holds tokens. The state at its end takes the rest."""
        if not self._followers or self._branches.is_continued(run):
            return 1
        return run.num_idle / (run.num_idle + len(self._followers.get(run.keys[run.num_idle - 1], ())))

    def _take(self, run: Run[Key], keys: list[Key], *, returned: bool) -> tuple[list[Key], int, int]:
        evicted, num_idle, num_in_lru = run.remove(keys)
        for key in keys:
            del self._run_of[key]
        self._num_idle -= num_idle
        self._model.end_watch(run.row, run.released_at, len(keys), returned=returned)
        if num_in_lru:
            self._shadow.removed(run, num_in_lru)
        if not run.num_idle:
            self._retire(run)
        if len(run.keys) == run.num_idle:
            self._runs_with_evicted.pop(run, None)
        return evicted, num_idle, num_in_lru

    def _forget(self, run: Run[Key]) -> None:
        self._model.end_watch(run.row, run.released_at, len(run.keys) - run.num_idle, returned=False)
        for key in run.keys[run.num_idle :]:
            del self._run_of[key]
        del run.keys[run.num_idle :]
