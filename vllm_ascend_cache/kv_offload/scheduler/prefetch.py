"""Gathers in the host tier the longest prefix of one request that the tiers hold between them."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import filterfalse, product, starmap

from vllm_ascend_cache.kv_offload.layout import Key, SlotLayout, key_of
from vllm_ascend_cache.kv_offload.scheduler.host import HOST, HostBlock, HostTier
from vllm_ascend_cache.kv_offload.scheduler.secondary import SecondaryTier

# Each token that a tier delivers buys it this much more time. A 310P takes about as long to compute one.
_SECONDS_PER_TOKEN = 1e-3
_SECONDS_PER_HAND_OFF_LOOKUP = 0.02
# How long a restore waits for others to leave the host tier before it makes do with the room that there is.
_SECONDS_FOR_ROOM = 60
# Slots that only a tier's threads hold come free at once, unless its storage hangs.
_SECONDS_FOR_THREADS = 0.5


def longest_prefix(
    layout: SlotLayout, hashes: Sequence[bytes], has: Callable[[Key], bool], max_slots: int
) -> list[Key]:
    """The keys that restore as many as can be of the blocks with these hashes."""
    attention = layout.attention_groups
    length = 0
    for block_hash in hashes[: layout.num_blocks_in(max_slots)]:
        if not all(has(key_of(block_hash, group)) for group in attention):
            break
        length += 1
    while length and not all(has(key_of(hashes[length - 1], group)) for group in layout.state_groups):
        length -= 1
    keys = [key_of(block_hash, group) for block_hash in hashes[:length] for group in attention]
    return keys + [key_of(hashes[length - 1], group) for group in layout.state_groups] if length else []


class PrefixPrefetch:
    """Runs on the scheduler's thread, a little in each call of `advance`, and never blocks it."""

    def __init__(
        self,
        layout: SlotLayout,
        host: HostTier,
        lower: Sequence[SecondaryTier],
        namespace: bytes,
        use: Callable[[Sequence[HostBlock]], None],
        holders: set[object],
    ) -> None:
        """`use` is told of the entries that are taken. `holders` is whatever pins entries for any request."""
        # Pinned. Once `advance` has returned True, they are ready to load.
        self.held: dict[Key, HostBlock] = {}
        self._layout = layout
        self._host = host
        self._lower = list(lower)
        self._namespace = namespace
        self._use = use
        self._holders = holders
        self._found: dict[SecondaryTier, set[Key]] = {}
        self._asked: set[bytes] = set()
        self._hashes: Sequence[bytes] = ()
        self._steps: Generator[None, None, None] | None = None
        self._num_promised = 0
        self._promise_ends: float | None = None

    def advance(self, hashes: Sequence[bytes], num_promised: int = 0) -> bool:
        """`hashes` are of the blocks that the device lacks, and may change from call to call.

        Another instance has promised to publish the first `num_promised`, which are worth waiting for.
        """
        if self._steps is None or hashes != self._hashes:
            self.cancel()
            self._hashes, self._num_promised = hashes, min(num_promised, len(hashes))
            self._steps = self._run()
        return next(self._steps, True) is True

    def cancel(self) -> None:
        """Let go of everything. Reads that have not begun are then skipped."""
        if self._steps is not None:
            self._steps.close()
            self._steps = None
        self._let_go()

    def _run(self) -> Generator[None, None, None]:
        if not self._asked.issuperset(self._hashes):
            yield from self._look_up()
            yield from self._await_promise()
            self._asked.update(self._hashes)
        # Each round that fails rules out a block or a tier, so this ends.
        while True:
            yield from self._take()
            yield from self._await_blocks()
            if all(entry.is_ready for entry in self.held.values()):
                return
            for entry in self.held.values():
                if not entry.is_ready and not self._host.holds(entry):
                    for tier, keys in self._found.items():
                        if tier.name == entry.source:
                            keys.discard(entry.key)
            self._let_go()

    def _longest(self, max_slots: int) -> list[Key]:
        return longest_prefix(self._layout, self._hashes, self._can_get, max_slots)

    def _can_get(self, key: Key) -> bool:
        if (entry := self._host.get(key)) is None:
            return self._nearest(key) is not None
        return entry.is_ready or entry.source == HOST or any(entry.source == tier.name for tier in self._lower)

    def _nearest(self, key: Key) -> SecondaryTier | None:
        return next((tier for tier in self._lower if key in self._found.get(tier, ())), None)

    def _look_up(self) -> Iterator[None]:
        groups = range(len(self._layout.group_bytes))
        known = self._num_blocks(self._longest(self._host.num_slots))
        hashes = self._hashes[known : self._layout.num_blocks_in(self._host.num_slots)]
        keys = list(filterfalse(self._can_get, starmap(key_of, product(hashes, groups))))
        answers = {tier: tier.find(self._namespace, keys) for tier in self._lower if keys and tier.is_usable}
        started = time.monotonic()
        try:
            for tier, answer in answers.items():
                while not answer.done() and time.monotonic() < started + tier.timeout:
                    yield
                if answer.done():
                    self._found.setdefault(tier, set()).update(answer.result())
                else:
                    self._give_up_on(tier)
        finally:
            for answer in answers.values():
                answer.cancel()

    def _await_promise(self) -> Iterator[None]:
        wanted = min(self._num_promised, self._layout.num_blocks_in(self._host.num_slots))
        while wanted and self._num_blocks(self._longest(self._host.num_slots)) < wanted:
            usable = [tier for tier in self._lower if tier.is_usable]
            if not usable:
                return
            now = time.monotonic()
            self._promise_ends = self._promise_ends or now + usable[-1].timeout
            if now >= self._promise_ends:
                usable[-1].metrics.add(timeouts=1)
                return
            while time.monotonic() < now + _SECONDS_PER_HAND_OFF_LOOKUP:
                yield
            yield from self._look_up()

    def _take(self) -> Iterator[None]:
        """All the slots at once, so that two restores cannot each hold what the other needs."""
        host = self._host
        started = last_held = time.monotonic()
        while True:
            if self._holders:
                last_held = time.monotonic()
            deadline = min(started + _SECONDS_FOR_ROOM, last_held + _SECONDS_FOR_THREADS)
            with host.lock:
                keys = self._longest(host.num_slots)
                num_pinned = sum(bool(entry.pins) for entry in filter(None, map(host.get, keys)))
                if len(keys) - num_pinned <= host.num_unpinned_slots:
                    return self._hold(keys)
                if time.monotonic() > deadline:
                    return self._hold(self._longest(host.num_unpinned_slots))
            yield

    def _hold(self, keys: Sequence[Key]) -> None:
        host = self._host
        # These first, so that none is evicted to make room for the others.
        present = list(filter(None, map(host.get, keys)))
        host.pin(present)
        self._use(present)
        tiers = {key: tier for key in keys if host.get(key) is None and (tier := self._nearest(key))}
        added = host.add({key: tier.name for key, tier in tiers.items()}, displace=True)
        host.pin(added)
        self._use(added)
        self.held = {entry.key: entry for entry in (*present, *added)}
        if self.held:
            self._holders.add(self)
        for entry in added:
            tiers[entry.key].read(self._namespace, entry)

    def _await_blocks(self) -> Iterator[None]:
        """A copy from the device always ends. A tier gets its timeout, and more for as long as it delivers."""
        pending = list(self.held.values())
        deadlines = {tier: (time.monotonic() + tier.timeout, tier.num_reads) for tier in self._lower}
        while pending := [entry for entry in pending if not entry.is_ready and self._host.holds(entry)]:
            now, sources = time.monotonic(), {entry.source for entry in pending}
            for tier, (deadline, num_reads) in deadlines.items():
                earned = (tier.num_reads - num_reads) * self._layout.block_size * _SECONDS_PER_TOKEN
                deadlines[tier] = min(deadline + earned, now + tier.timeout), tier.num_reads
                if tier.name in sources and (now > deadline + earned or not tier.is_usable):
                    self._give_up_on(tier)
                    return
            yield

    def _give_up_on(self, tier: SecondaryTier) -> None:
        tier.metrics.add(timeouts=1)
        self._lower.remove(tier)

    def _num_blocks(self, keys: Sequence[Key]) -> int:
        return self._layout.num_blocks_in(len(keys))

    def _let_go(self) -> None:
        self._host.unpin(self.held.values())
        self.held = {}
        self._holders.discard(self)
