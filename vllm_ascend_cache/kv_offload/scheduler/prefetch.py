"""Gathers in the host tier the longest prefix of one request that the tiers hold between them."""

from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from operator import attrgetter

from vllm_ascend_cache.kv_offload.io.runtime import Runtime
from vllm_ascend_cache.kv_offload.layout import Key, SlotLayout
from vllm_ascend_cache.kv_offload.scheduler.host import HostBlock, HostTier
from vllm_ascend_cache.kv_offload.scheduler.prefetch_queue import PrefetchQueue, QueueOrder
from vllm_ascend_cache.kv_offload.scheduler.prefix_search import PrefixSearch
from vllm_ascend_cache.kv_offload.scheduler.secondary import SecondaryTier

# A tier's timeout grows by this much for each token that it delivers. A 310P takes about as long to compute one.
_SECONDS_PER_TOKEN = 1e-3
# How long to wait for slots that only copies hold, before restoring a shorter prefix. They are soon free.
_SECONDS_FOR_COPIES = 0.5
# What the device and the host hold can change during each lookup. After this many, the prefetch takes what it knows.
_MAX_LOOKUPS = 8


class Prefetches:
    """What the prefetches of one engine share."""

    def __init__(
        self, layout: SlotLayout, host: HostTier, secondary: Sequence[SecondaryTier], timeout: float, runtime: Runtime
    ) -> None:
        self.layout, self.host, self.secondary, self.timeout, self.runtime = layout, host, secondary, timeout, runtime
        self.queue = PrefetchQueue(host)
        # An ordered set.
        self.pending: dict[PrefixPrefetch, None] = {}
        # By the first hash that they restore.
        self._leaders: dict[bytes, PrefixPrefetch] = {}
        self._led_from: dict[PrefixPrefetch, bytes] = {}

    def advance(self) -> None:
        for prefetch in sorted(self.pending, key=attrgetter("order")):
            prefetch.advance()

    def choose_leader(self, prefetch: "PrefixPrefetch") -> "PrefixPrefetch | None":
        """An earlier prefetch of at least half of the same blocks. If there is none, this one leads from now on."""
        hashes = prefetch.hashes
        leader = self._leaders.get(hashes[0])
        if leader is None:
            self._leaders[hashes[0]], self._led_from[prefetch] = prefetch, hashes[0]
            return None
        # A hash covers all the blocks before it.
        middle = slice(len(hashes) // 2, len(hashes) // 2 + 1)
        return leader if leader.order < prefetch.order and leader.hashes[middle] == hashes[middle] else None

    def forget_leader(self, prefetch: "PrefixPrefetch") -> None:
        if prefetch in self._led_from:
            del self._leaders[self._led_from.pop(prefetch)]


class PrefixPrefetch:
    """It runs a little in each call of `advance`. A call takes constant time unless something has changed for it."""

    def __init__(
        self,
        tiers: Prefetches,
        order: QueueOrder,
        use: Callable[[Sequence[HostBlock]], None],
        skipped: Collection[str],
    ) -> None:
        """`use` is told of the blocks that are taken. `skipped` names the tiers that are not to be asked."""
        self.order = order
        # Of the blocks that the device lacks.
        self.hashes: Sequence[bytes] = ()
        # Pinned. Once the prefetch is no longer pending, they are ready to load.
        self.held: dict[Key, HostBlock] = {}
        # For a hybrid model: how many of `hashes` the tiers had the attention blocks of.
        self.num_known = 0
        self.is_pending = self.is_loading = False
        self._tiers = tiers
        self._use = use
        self._search = PrefixSearch(tiers.layout, tiers.host, tiers.secondary, tiers.timeout, tiers.runtime, skipped)
        self._steps: Generator[None, None, None] | None = None
        self._has_started = False
        # A follower only waits for its leader to bring their common prefix to the device.
        self._leader: PrefixPrefetch | None = None
        self._followers: dict[PrefixPrefetch, None] = {}
        self._num_lookups = 0
        self._num_promised = 0

    @property
    def has_lacked_a_tier(self) -> bool:
        return self._search.has_lacked_a_tier

    def start(self, hashes: Sequence[bytes], num_promised: int) -> None:
        """Start, or start again because the device's hit has changed.

        Another instance has promised to publish the first `num_promised` blocks, which are worth waiting for.
        """
        self._halt()
        self._let_go()
        self.hashes, self.num_known, leader = hashes, 0, None
        if not self._has_started:
            self._has_started, self._num_promised = True, num_promised
            leader = self._tiers.choose_leader(self)
        if leader and (leader.is_pending or leader.held):
            self.is_pending, self._leader, leader._followers[self] = True, leader, None
        else:
            self._begin_steps()
            self.advance()

    def advance(self) -> None:
        if self._steps is not None and next(self._steps, True):
            self._halt()
            if not self.held:
                self._dismiss_followers()

    def give_way(self) -> None:
        if not self.is_pending and not self.is_loading:
            self._let_go()
            self._begin_steps()

    def close(self) -> None:
        """Let go of everything. Reads that nobody else waits for are cancelled."""
        self._halt()
        self._let_go()
        self._tiers.forget_leader(self)
        self._dismiss_followers()

    def _begin_steps(self) -> None:
        self._steps, self.is_pending = self._run(), True
        self._tiers.pending[self] = None

    def _halt(self) -> None:
        if self._steps is not None:
            self._steps.close()
            del self._tiers.pending[self]
        if self._leader:
            del self._leader._followers[self]
        self._steps, self._leader, self.is_pending = None, None, False

    def _dismiss_followers(self) -> None:
        """Each must be started again, since the device's hit has probably grown."""
        for follower in self._followers:
            follower.is_pending, follower.hashes, follower._leader = False, (), None
        self._followers = {}

    def _run(self) -> Generator[None, None, None]:
        search, host = self._search, self._tiers.host
        if self._num_promised:
            num_promised, self._num_promised = self._num_promised, 0
            yield from search.await_promise(self.hashes, num_promised)
        # Each round but the last uses up a lookup, or rules out a block or a tier. So this ends.
        while True:
            keys = search.longest(self.hashes, host.num_slots)
            if unasked := self._unasked(keys):
                self._num_lookups += 1
                yield from search.look_up(unasked)
                continue
            if self._tiers.layout.state_groups:
                self.num_known = search.num_known(self.hashes)
            if not keys:
                return
            if (yield from self._take(keys)):
                yield from self._await_blocks()
                if all(block.is_ready for block in self.held.values()):
                    return
                for block in self.held.values():
                    if not host.keeps(block):
                        search.mark_failed(block)
                self._let_go()

    def _unasked(self, keys: Sequence[Key]) -> list[Key]:
        return self._search.unasked(self.hashes, keys) if self._num_lookups < _MAX_LOOKUPS else []

    def _take(self, keys: list[Key]) -> Generator[None, None, bool]:
        """Wait in the queue, and pin all the slots at once. False if the host has meanwhile lost part of the prefix."""
        queue, host, now = self._tiers.queue, self._tiers.host, self._tiers.runtime.now
        queue.join(self)
        try:
            if queue.is_head(self) and self._hold(keys):
                return True
            room, deadline = None, now() + _SECONDS_FOR_COPIES
            while True:
                yield
                if queue.num_pinned or not queue.is_head(self):
                    deadline = now() + _SECONDS_FOR_COPIES
                if not queue.is_head(self):
                    continue
                is_late = now() > deadline
                if is_late or room != (queue.num_pinned, host.num_unpinned_slots):
                    room = queue.num_pinned, host.num_unpinned_slots
                    keys = self._search.longest(self.hashes, host.num_slots)
                    if self._unasked(keys):
                        return False
                    if self._hold(self._search.longest(self.hashes, host.num_unpinned_slots) if is_late else keys):
                        return True
                queue.clear_the_way_for(self)
        finally:
            queue.leave(self)

    def _hold(self, keys: Sequence[Key]) -> bool:
        queue, host, search = self._tiers.queue, self._tiers.host, self._search
        present = list(filter(None, map(search.on_host, keys)))
        missing = {key: tier for key in keys if search.on_host(key) is None and (tier := search.nearest(key))}
        num_to_pin = len(missing) + sum(not block.pins for block in present)
        if not queue.allows(present, len(missing)) or num_to_pin > host.num_unpinned_slots:
            return False
        # These first, so that none is evicted to make room for the others.
        host.pin(present)
        self._use(present)
        if host.make_room(len(missing), displace=True) < len(missing):
            # A victim was being written to a secondary tier.
            host.unpin(present)
            return False
        added = [host.add(key, tier.name, search.skips_host) for key, tier in missing.items()]
        self._use(() if search.skips_host else added)
        self.held = {block.key: block for block in (*present, *added)}
        queue.hold(self, (*present, *added))
        for block in added:
            missing[block.key].read(block)
        return True

    def _await_blocks(self) -> Iterator[None]:
        """A copy from the device always ends. A tier gets its timeout, and more for as long as it delivers."""
        tiers, search = self._tiers, self._search
        seconds_per_read = tiers.layout.block_size * _SECONDS_PER_TOKEN
        deadlines = {tier: (tiers.runtime.now() + tiers.timeout, tier.num_reads) for tier in search.tiers.values()}
        for block in self.held.values():
            while not block.is_ready and tiers.host.keeps(block):
                now = tiers.runtime.now()
                for tier, (deadline, num_reads) in deadlines.items():
                    deadline += (tier.num_reads - num_reads) * seconds_per_read
                    deadlines[tier] = min(deadline, now + tiers.timeout), tier.num_reads
                    if tier.name == block.source and (now > deadline or not tier.is_usable):
                        search.give_up_on(tier)
                        return
                yield

    def _let_go(self) -> None:
        self._tiers.queue.release(self)
        self.held = {}
