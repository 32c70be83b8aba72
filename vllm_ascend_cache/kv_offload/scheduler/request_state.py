"""One request's dealings with the tiers."""

from collections import Counter
from collections.abc import Collection, Sequence

from vllm_ascend_cache.kv_offload.layout import Key, group_of, hash_of, key_of
from vllm_ascend_cache.kv_offload.scheduler.host import HOST, HostBlock
from vllm_ascend_cache.kv_offload.scheduler.manager import TierManager
from vllm_ascend_cache.kv_offload.scheduler.prefetch import PrefixPrefetch, longest_prefix


class RequestTierState:
    """Call from the scheduler's thread only.

    Each time that the request is about to start, also after a preemption: `begin`, `restore` until it returns
    True, `start_load` if anything is `held`, and `admitted`. Then any number of stores, and at last `finish`.
    """

    def __init__(self, tiers: TierManager, priority: int = 0, ttl: float = 0, publishes: bool = False) -> None:
        """With `publishes`, another instance will go on with the request, and needs all its blocks."""
        self._tiers = tiers
        self._host = tiers.host
        self._priority, self._ttl = priority, ttl
        self._publishes = publishes
        # The host's generation in which its KV is being computed. None while that KV is not to be trusted.
        self._generation: int | None = None
        self._restore: PrefixPrefetch | None = None
        self._num_queried = 0
        self._not_to_store: Collection[bytes] = ()
        self._used: dict[Key, HostBlock] = {}
        self._loading: dict[Key, HostBlock] = {}
        self._storing: dict[Key, HostBlock] = {}
        self._loaded_from: dict[Key, str] = {}
        self._has_moved_blocks = False
        self._is_finished = False
        # Those of all the request's blocks. Set it before `finish`.
        self.final_hashes: Sequence[bytes] = ()

    @property
    def held(self) -> dict[Key, HostBlock]:
        return self._restore.held if self._restore else {}

    @property
    def is_over(self) -> bool:
        return self._is_finished and not self._loading and not self._storing

    @property
    def is_storing(self) -> bool:
        return bool(self._storing)

    def begin(self, on_device: Sequence[bytes], is_full_hit: bool) -> None:
        """`on_device` are the hashes of the blocks that the device has hit."""
        if self._generation != self._host.generation:
            self.disable()
            self._generation = None if self._tiers.is_suspended else self._host.generation
        if self._is_current:
            # The device serves it alone, and no tier is to do any work for it.
            self._not_to_store = set(on_device) if is_full_hit and not self._publishes else ()
            with self._host.lock:
                self._use(list(filter(None, map(self._host.get, self._keys(on_device)))))

    def disable(self) -> None:
        """Restore and store nothing, until the next `begin`."""
        self._generation = None
        self._end_restore()

    def restore(self, hashes: Sequence[bytes], num_promised: int = 0) -> bool:
        """Whether `held` is final. See `PrefixPrefetch.advance`."""
        if not self._is_current or not hashes:
            self._end_restore()
            return True
        tiers = self._tiers
        if self._restore is None:
            self._restore = PrefixPrefetch(
                tiers.layout, self._host, tiers.lower, tiers.namespace, self._use, tiers.holders
            )
        self._num_queried = len(hashes) * tiers.layout.block_size
        return self._restore.advance(hashes, num_promised)

    def source_of(self, key: Key) -> str:
        return self.held[key].source if key in self.held else self._loaded_from[key]

    def start_load(self, keys: Collection[Key]) -> list[int]:
        """The slots of these held keys."""
        self._loading = {key: self.held[key] for key in keys}
        self._host.pin(self._loading.values())
        self._tiers.holders.add(self)
        self._loaded_from = {key: entry.source for key, entry in self._loading.items()}
        for entry in self._loading.values():
            entry.source = HOST
        self._has_moved_blocks = True
        return [entry.slot for entry in self._loading.values()]

    def admitted(self) -> None:
        if self._restore:
            layout, group = self._tiers.layout, self._tiers.layout.attention_groups[0]
            blocks = Counter(self._loaded_from[key] for key in self._loading if group_of(key) == group)
            self._tiers.count(self._num_queried, {name: count * layout.block_size for name, count in blocks.items()})
            self._tiers.report_usage()
        self._end_restore()

    def finish_load(self) -> None:
        self._host.unpin(self._loading.values())
        self._loading = {}
        self._tiers.holders.discard(self)
        self._release_if_over()

    def start_store(self, keys: Collection[Key]) -> dict[Key, int]:
        """Slots for those of the offered keys that the host lacks and has room for, in the order of the offer."""
        keys = [key for key in keys if hash_of(key) not in self._not_to_store] if self._is_current else []
        if not keys:
            return {}
        with self._host.lock:
            # First, so that they are not evicted to make room for the blocks that come after them.
            self._use(list(filter(None, map(self._host.get, keys))))
            new = {key: HOST for key in keys if self._host.get(key) is None and key not in self._storing}
            added = self._host.add(new, displace=bool(self._tiers.lower))
            self._use(added)
        self._storing.update((entry.key, entry) for entry in added)
        self._has_moved_blocks |= bool(added)
        if new:
            self._tiers.metrics.add(dropped_blocks=len(new) - len(added))
            self._tiers.report_usage()
        return {entry.key: entry.slot for entry in added}

    def finish_store(self, keys: Collection[Key], success: bool = True) -> None:
        done = set(keys)
        entries = [self._storing.pop(key) for key in list(self._storing) if key in done]
        for entry in entries:
            self._host.filled(entry, success and self._is_current)
        self._tiers.write([entry.key for entry in entries if self._host.holds(entry)], is_new=True)
        self._release_if_over()

    def num_published(self, hashes: Sequence[bytes]) -> int:
        """How many of these blocks another instance will be able to restore, if all goes well."""
        if not self._is_current or not any(tier.is_usable for tier in self._tiers.lower):
            return 0
        layout = self._tiers.layout
        keys = longest_prefix(layout, hashes, self._used.__contains__, layout.num_slots_for(len(hashes)))
        return layout.num_blocks_in(len(keys))

    def finish(self) -> None:
        """Its transfers in flight still end as usual."""
        self._is_finished = True
        self._end_restore()
        self._release_if_over()

    @property
    def _is_current(self) -> bool:
        return self._generation == self._host.generation

    def _keys(self, hashes: Sequence[bytes]) -> list[Key]:
        """Those that restore exactly these blocks."""
        layout = self._tiers.layout
        return longest_prefix(layout, hashes, lambda key: True, layout.num_slots_for(len(hashes)))

    def _use(self, entries: Sequence[HostBlock]) -> None:
        new = [entry for entry in entries if self._used.get(entry.key) is not entry]
        if new:
            self._used.update((entry.key, entry) for entry in new)
            self._host.use(new)

    def _end_restore(self) -> None:
        if self._restore:
            self._restore.cancel()
        self._restore = None

    def _release_if_over(self) -> None:
        if not self.is_over or not self._used:
            return
        position = {block_hash: index for index, block_hash in enumerate(self.final_hashes)}
        keys = sorted(self._used, key=lambda key: position.get(hash_of(key), len(position)))
        self._host.release([self._used[key] for key in keys], self._priority, self._ttl)
        if self._is_current and (self._has_moved_blocks or self._publishes):
            attention = self._tiers.layout.attention_groups
            groups = range(len(self._tiers.layout.group_bytes))
            chain = (key_of(block_hash, group) for block_hash in position for group in groups)
            self._tiers.write([key for key in chain if group_of(key) in attention or key in self._used], is_new=False)
        self._used = {}
