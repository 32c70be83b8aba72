"""The one interface through which a pool, a tier or a replay decides what to evict."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import Generic, NamedTuple

from vllm_ascend_cache.common.disposal import dispose
from vllm_ascend_cache.eviction.buckets import PriorityBuckets
from vllm_ascend_cache.eviction.learned.order import LearnedOrder
from vllm_ascend_cache.eviction.order import HitsThenRecency, Key, Order, Turn
from vllm_ascend_cache.eviction.priority import Grants
from vllm_ascend_cache.request_options import MAX_PRIORITY

_ORDERS: dict[str, Callable[[int, Mapping], Order]] = {
    "default": LearnedOrder,
    "lru": partial(HitsThenRecency, max_hits=0),
    "hits": HitsThenRecency,
}
POLICIES = tuple(_ORDERS)

# Idle keys outside the order wait in buckets. This one is emptied before the order, and the others after it.
_OVERDUE = 0
# A turn may rewrite the end of the one before. So a conversation keeps one more state, once that adds this little.
_BLOCKS_PER_FALLBACK_BLOCK = 32


class RetentionStats(NamedTuple):
    # Both counters only grow, also across `clear`.
    num_evictions: int
    # Evicted blocks that came back while they were still remembered.
    num_evicted_asked_again: int
    # Blocks under a live priority now, idle or in use, with their idle followers.
    num_held_by_priority: int


class RetentionPolicy(Generic[Key]):
    """Chooses which cached block to evict: lowest priority first, then by the named policy.

    A key is any hashable that names one block's contents, so that it is the same
    when the block is computed again. Blank blocks have no key and are the caller's.

        unknown --use--> in use --release or follow--> idle --evict--> unknown
                            ^-----------use-------------'

    There are no reference counts: release a key when its last user lets go. A call
    that does not apply to a key's state skips that key. Calls cost time in proportion
    to the keys that they name or return, amortised. Not thread-safe.
    """

    def __init__(self, name: str, capacity: int, *, priority_share: float = 0.5) -> None:
        """`capacity`, in blocks, sizes the history and the priority budget; the caller decides when to evict."""
        if name not in _ORDERS:
            raise ValueError(f"{name!r} is not a retention policy: use one of {', '.join(POLICIES)}.")
        if capacity < 1:
            raise ValueError(f"A cache needs at least one block, not {capacity}.")
        if not 0 <= priority_share <= 1:
            raise ValueError(f"The priority share must be from 0 to 1, not {priority_share}.")
        self._new_order = partial(_ORDERS[name], capacity)
        self._priority_budget = int(priority_share * capacity)
        self._num_evictions = 0
        self._num_asked_again = 0
        self._start_empty()

    def clear(self) -> None:
        """Forget every key, every priority and all history, as when the prefix cache is reset."""
        dispose(*self._order.tables())
        self._start_empty()

    def _start_empty(self) -> None:
        self._grants: Grants[Key] = Grants(self._priority_budget, self._on_priority_change)
        self._aside: PriorityBuckets[Key] = PriorityBuckets()
        self._leader_of: dict[Key, Key] = {}
        self._followers: dict[Key, list[Key]] = {}
        self._order: Order[Key] = self._new_order(self._followers)
        # Idle followers that are in no bucket, because they leave when their idle leader's turn comes.
        self._num_riding = 0
        # Its new state may be freed after its other blocks, so the old ones are demoted only at the next call.
        self._last_turn: Turn[Key] | None = None

    def __len__(self) -> int:
        """The number of idle keys, all of which `evict` can return."""
        return len(self._order) + len(self._aside.bucket_of) + self._num_riding

    def use(self, keys: Sequence[Key], *, is_answer: bool = False) -> None:
        """A request hit these keys, or has just computed them. They cannot be evicted until released.

        Pass each key of a request once, head first, in as many calls as suits.
        A key that another request is using may be passed too.
        `is_answer` is for blocks that end after the request's prompt.
        """
        self._demote_superseded()
        spared: set[Key] = set()
        if self._leader_of:
            for key in keys:
                if key in self._leader_of:
                    self._unfollow(key)
        if self._aside.bucket_of:
            spared = {key for key in keys if self._aside.remove(key)}
        returned = self._order.use(keys, is_answer)
        self._num_asked_again += len(returned) - (len(spared.intersection(returned)) if spared else 0)
        if self._followers:
            self._place_followers(keys)

    def release(self, keys: Sequence[Key]) -> None:
        """These keys, in use until now, become idle.

        Pass one request's keys in one call, tail first, as vLLM frees them.
        """
        if not keys:
            return
        self._demote_superseded()
        self._last_turn = self._order.release(keys)
        if self._followers:
            self._place_followers(keys)

    def follow(self, key: Key, leader: Key) -> None:
        """Make `key` idle with `leader`'s rank and priority, in place of `release`. It needs no earlier `use`.

        This is for a hybrid model's state block, whose leader is the attention block
        that it completes. Followers are evicted just before their leader. While the
        leader is in use they outlast all other keys of their priority. If it is
        unknown, itself a follower, or an answer of no worth, they go first. `use` ends
        the tie, and so does a later turn of the conversation.
        """
        self.discard((key,))
        if leader not in self._leader_of and self._is_known(leader) and not self._order.would_go_at_once(leader):
            self._leader_of[key] = leader
            self._followers.setdefault(leader, []).append(key)
            self._num_riding += 1
            self._place_followers((leader,))
            self._grants.add_weight(leader, 1)
        else:
            self._aside.put(key, _OVERDUE)

    def demote(self, key: Key) -> None:
        """Make `key` idle and among the first to go, in place of `release`. It needs no earlier `use`."""
        self.discard((key,))
        self._aside.put(key, _OVERDUE)

    def has_seen(self, key: Key) -> bool:
        """Whether `key` is in use, idle or remembered as evicted. Not for followers."""
        return self._order.has_seen(key) or key in self._aside.bucket_of

    def prioritize(self, keys: Sequence[Key], priority: int, ttl: float) -> None:
        """For `ttl` seconds, evict these keys only after all those of lower priority.

        Pass a request's whole prefix in one call, head first, as the request ends.
        The keys may be idle or in use; unknown keys and followers are skipped. No
        earlier grant is lowered or shortened. Beyond the priority share, the lowest
        and then the oldest grants end early, tails first.
        """
        if not 0 <= priority <= MAX_PRIORITY:
            raise ValueError(f"A priority must be from 0 to {MAX_PRIORITY}, not {priority}.")
        if priority > 0 and ttl > 0:
            now = monotonic()
            self._grants.expire(now)
            leaders = [key for key in reversed(keys) if key not in self._leader_of and self._is_known(key)]
            self._grants.grant([(key, 1 + len(self._followers.get(key, ()))) for key in leaders], priority, now + ttl)

    def priority_of(self, key: Key) -> int:
        """The priority that `key` has now, a follower's being its leader's; 0 for none."""
        self._grants.expire(monotonic())
        return self._grants.level(self._leader_of.get(key, key))

    def evict(self, count: int) -> list[Key]:
        """Remove and return the `count` least valuable idle keys, or all of them if there are fewer.

        Priority changes the order and never the number.
        """
        count = max(0, min(count, len(self)))
        self._num_evictions += count
        self._demote_superseded()
        if self._grants.num_blocks:
            self._grants.expire(monotonic())
        elif not self._aside.bucket_of and not self._followers:
            return self._order.evict(count)

        victims: list[Key] = []
        while len(victims) < count:
            if self._aside.has(_OVERDUE) or not len(self._order):
                key = self._aside.first()
                victim = self._followers[key][-1] if key in self._followers else key
                self._drop(victim)
                victims.append(victim)
                continue
            # The order ranks prioritised keys like any other, and they are spared only when their
            # turn comes. So a priority never hastens an eviction, and leaves no trace once it ends.
            for key in self._order.evict(min(count - len(victims), len(self._order))):
                level = self._grants.level(key)
                if level or key in self._followers or self._aside.has(_OVERDUE):
                    self._aside.put(key, 2 * level)
                else:
                    victims.append(key)
        return victims

    def discard(self, keys: Iterable[Key]) -> None:
        """The caller dropped these keys, idle or in use. That counts as no eviction, and their followers go next."""
        keys = list(keys)
        self._order.discard(keys)
        for key in keys:
            for follower in tuple(self._followers.get(key, ())):
                self._unfollow(follower)
                self._aside.put(follower, _OVERDUE)
            self._drop(key)

    def stats(self) -> RetentionStats:
        self._grants.expire(monotonic())
        return RetentionStats(self._num_evictions, self._num_asked_again, self._grants.num_blocks)

    def _is_known(self, key: Key) -> bool:
        return key in self._order or key in self._aside.bucket_of

    def _demote_superseded(self) -> None:
        """A conversation goes on from its last state. Those of its earlier turns go first, unless they are pinned."""
        turn, self._last_turn = self._last_turn, None
        if turn is None:
            return
        leaders = list(filter(self._followers.__contains__, turn.earlier))
        if not any(map(self._followers.__contains__, turn.added)):
            del leaders[-1:]
        if leaders and len(turn.earlier) >= _BLOCKS_PER_FALLBACK_BLOCK * len(self._followers[leaders[-1]]):
            del leaders[-1]
        for leader in leaders:
            for key in () if self._grants.level(leader) else tuple(self._followers[leader]):
                self.demote(key)

    def _drop(self, key: Key) -> None:
        if key in self._leader_of:
            self._unfollow(key)
        self._aside.remove(key)
        self._grants.revoke(key)

    def _unfollow(self, key: Key) -> None:
        leader = self._leader_of.pop(key)
        self._followers[leader].remove(key)
        if not self._followers[leader]:
            del self._followers[leader]
        if not self._aside.remove(key):
            self._num_riding -= 1
        self._grants.add_weight(leader, -1)

    def _place_followers(self, leaders: Iterable[Key]) -> None:
        """Keep the followers of a leader in use just above idle keys of its priority. Let the others ride."""
        for leader in filter(self._followers.__contains__, leaders):
            in_use = self._order.is_in_use(leader)
            for key in self._followers[leader]:
                if in_use:
                    self._num_riding -= key not in self._aside.bucket_of
                    self._aside.put(key, 2 * self._grants.level(leader) + 1)
                else:
                    self._num_riding += self._aside.remove(key)

    def _on_priority_change(self, key: Key) -> None:
        if key in self._aside.bucket_of:
            self._aside.put(key, 2 * self._grants.level(key))
        elif key in self._followers:
            self._place_followers((key,))
