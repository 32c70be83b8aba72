"""Finds out which tier can supply each block of one request's prefix."""

from collections.abc import Container, Iterator, Sequence
from itertools import product, starmap

from vllm_ascend_cache.kv_offload.io.runtime import Runtime
from vllm_ascend_cache.kv_offload.layout import Key, SlotLayout, key_of
from vllm_ascend_cache.kv_offload.scheduler.host import HOST, HostBlock, HostTier
from vllm_ascend_cache.kv_offload.scheduler.secondary import SecondaryTier

_SECONDS_PER_HAND_OFF_LOOKUP = 0.02


class PrefixSearch:
    """Its generators yield whenever they wait. It remembers the tiers' answers, so each key is asked for once."""

    def __init__(
        self,
        layout: SlotLayout,
        host: HostTier,
        secondary: Sequence[SecondaryTier],
        timeout: float,
        runtime: Runtime,
        skipped: Container[str] = (),
    ) -> None:
        # Those that this request has not given up on, the nearest first.
        self.tiers = {tier.name: tier for tier in secondary if tier.name not in skipped}
        self._has_failed = False
        self.skips_host = HOST in skipped
        self._layout = layout
        self._host = host
        self._timeout = timeout
        self._now = runtime.now
        self._found: dict[str, set[Key]] = {name: set() for name in self.tiers}
        self._asked: set[Key] = set()

    @property
    def has_lacked_a_tier(self) -> bool:
        """Whether one is down, was late, or has failed a read."""
        return self._has_failed or not all(tier.is_usable for tier in self.tiers.values())

    def longest(self, hashes: Sequence[bytes], max_slots: int) -> list[Key]:
        """The keys of the longest prefix that is known to be there."""
        return self._layout.longest_prefix(hashes, self._can_get, max_slots)

    def num_known(self, hashes: Sequence[bytes]) -> int:
        """How many of these blocks are known to be there, whether or not a state would let a hit reach them."""
        return self._layout.num_attention_blocks(hashes, self._can_get)

    def on_host(self, key: Key) -> HostBlock | None:
        return None if self.skips_host else self._host.get(key)

    def nearest(self, key: Key) -> SecondaryTier | None:
        return next((tier for name, tier in self.tiers.items() if key in self._found[name]), None)

    def unasked(self, hashes: Sequence[bytes], known: Sequence[Key]) -> list[Key]:
        """The keys that could make the prefix `known` longer, and that no secondary tier has been asked for."""
        if not any(tier.is_usable for tier in self.tiers.values()):
            return []
        layout = self._layout
        rest = hashes[layout.num_blocks_in(len(known)) : layout.num_blocks_in(self._host.num_slots)]
        keys = starmap(key_of, product(rest, range(len(layout.group_bytes))))
        return [key for key in keys if key not in self._asked and not self._can_get(key)]

    def look_up(self, keys: Sequence[Key]) -> Iterator[None]:
        lookups = {tier: tier.find(keys) for tier in self.tiers.values() if tier.is_usable}
        deadline = self._now() + self._timeout
        try:
            for tier, lookup in lookups.items():
                while lookup.found is None and self._now() < deadline:
                    yield
                if lookup.found is None:
                    self.give_up_on(tier)
                else:
                    self._found[tier.name].update(lookup.found)
                    tier.found_missing(key for key in keys if key not in self._found[tier.name])
            self._asked.update(keys)
        finally:
            for lookup in lookups.values():
                lookup.is_cancelled = True

    def await_promise(self, hashes: Sequence[bytes], num_promised: int) -> Iterator[None]:
        """Ask again until another instance has published that many blocks, or the timeout has passed."""
        num_promised = min(num_promised, len(hashes), self._layout.num_blocks_in(self._host.num_slots))
        deadline = self._now() + self._timeout
        while self._layout.num_blocks_in(len(known := self.longest(hashes, self._host.num_slots))) < num_promised:
            usable = [tier for tier in self.tiers.values() if tier.is_usable]
            if not usable:
                return
            if self._now() >= deadline:
                usable[-1].metrics.add(timeouts=1)
                self._has_failed = True
                return
            next_lookup = self._now() + (_SECONDS_PER_HAND_OFF_LOOKUP if self._asked else 0)
            while self._now() < next_lookup:
                yield
            self._asked.clear()
            yield from self.look_up(self.unasked(hashes, known))

    def mark_failed(self, block: HostBlock) -> None:
        """Its read has failed."""
        self._has_failed = True
        self._found.get(block.source, set()).discard(block.key)

    def give_up_on(self, tier: SecondaryTier) -> None:
        tier.metrics.add(timeouts=1)
        self._has_failed = True
        del self.tiers[tier.name]

    def _can_get(self, key: Key) -> bool:
        block = self.on_host(key)
        if block is None:
            return self.nearest(key) is not None
        return block.is_ready or block.source == HOST or block.source in self.tiers
