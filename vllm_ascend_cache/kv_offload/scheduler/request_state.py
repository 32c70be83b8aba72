"""One request's dealings with the tiers."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from operator import attrgetter

from vllm_ascend_cache.kv_events.ledger import Label
from vllm_ascend_cache.kv_offload.hand_off import SeenErasures
from vllm_ascend_cache.kv_offload.layout import Key, Tail, group_of, hash_of, key_of
from vllm_ascend_cache.kv_offload.scheduler.host import HOST, HostBlock
from vllm_ascend_cache.kv_offload.scheduler.manager import TierManager
from vllm_ascend_cache.kv_offload.scheduler.prefetch import PrefixPrefetch
from vllm_ascend_cache.kv_offload.scheduler.prefetch_queue import QueueOrder
from vllm_ascend_cache.kv_offload.scheduler.transient_states import TransientStates
from vllm_ascend_cache.request_options import RequestOptions
from vllm_ascend_cache.storage.erasures import Erasures
from vllm_ascend_cache.storage.tags import UNSALTED

_USUAL = RequestOptions()


class RequestTierState:
    """Each time that the request is about to start, also after a preemption: `begin` and `restore` until that returns
    True, `start_load` if anything is `held`, and `admitted`. Then any number of stores, and at last `finish`.
    """

    def __init__(
        self,
        tiers: TierManager,
        order: QueueOrder,
        options: RequestOptions = _USUAL,
        publishes: bool = False,
    ) -> None:
        """With `publishes`, another instance will go on with the request, and needs all its blocks."""
        self._tiers = tiers
        self._host = tiers.host
        self.order = order
        self._priority, self._ttl = (options.priority, options.ttl) if options.has_priority else (0, 0.0)
        self._publishes = publishes
        self._stores = options.stores
        # Whether the tiers are to have its blocks even if the device has them all.
        self._needs_tiers = publishes or options.has_priority
        self._skipped = set(filter(options.skips, tiers.names))
        # The tokens that each tier gave it before it first ran.
        self.hits = dict.fromkeys(tiers.names, 0)
        # The same for its load in flight.
        self.loaded_tokens: dict[str, int] = {}
        self._has_been_admitted = False
        # The generation in which its KV is being computed. None while that KV is not to be trusted.
        self._generation: int | None = None
        self._prefetch: PrefixPrefetch | None = None
        self._is_disabled = self._must_compute = False
        self._num_queried = 0
        self._on_device: Sequence[bytes] = ()
        self._not_to_store: Collection[bytes] = ()
        self._used: dict[Key, HostBlock] = {}
        self._storing: dict[Key, HostBlock] = {}
        self._loading_tail: list[HostBlock] = []
        self._has_moved_blocks = False
        self._is_finished = False
        # For what it stores. Set it before `begin`.
        self.tag = UNSALTED
        # Of the last reset before it came.
        self.reset_time = max(tiers.scope.reset_time, tiers.erasures.reset_time(tiers.scope.namespace))
        # Those of all the request's blocks. Set it before `finish`.
        self.final_hashes: Sequence[bytes] = ()
        # Gives those of the blocks that end after its prompt.
        self.answer_hashes: Callable[[], Sequence[bytes]] = tuple
        # With KV events on: describes one of its blocks.
        self.label_of: Callable[[Key], Label | None] | None = None
        self.transient_states = TransientStates(tiers.layout)
        # For a hybrid model: how far the last restore found its attention blocks, from the start of the prompt.
        self.num_known_blocks = 0

    @property
    def held(self) -> dict[Key, HostBlock]:
        return self._prefetch.held if self._prefetch else {}

    @property
    def has_lacked_a_tier(self) -> bool:
        """Between `restore` and `admitted`."""
        return self._must_compute or (self._prefetch is not None and self._prefetch.has_lacked_a_tier)

    @property
    def seen_erasures(self) -> SeenErasures:
        return SeenErasures(self.tag.erased_at, self.reset_time)

    def is_erased_by(self, erasures: Erasures) -> bool:
        """Whether it came before an erasure of its salt or of its model."""
        return erasures.covers(self.tag) or self.reset_time < self._tiers.erased_at

    @property
    def is_copying(self) -> bool:
        """To or from the device."""
        return bool(self._storing or self._loading_tail) or (self._prefetch is not None and self._prefetch.is_loading)

    @property
    def is_waiting(self) -> bool:
        """While it is, `restore` could only return False. Takes constant time."""
        return self.is_copying or (self._prefetch is not None and self._prefetch.is_pending)

    @property
    def is_over(self) -> bool:
        return self._is_finished and not self.is_copying

    def begin(self, on_device: Sequence[bytes], is_full_hit: bool) -> None:
        """`on_device` are the hashes of the blocks that the device has hit."""
        if self._is_disabled:
            return
        if not self._is_current:
            self._end_prefetch()
            self._generation, self._on_device = self._tiers.generation, ()
        # The device serves it alone, and no tier is to do any work for it.
        self._not_to_store = set(on_device) if is_full_hit and not self._needs_tiers else ()
        if on_device[-1:] != self._on_device[-1:]:
            self._on_device = on_device
            self._use(list(filter(None, map(self._host.get, self._tiers.layout.keys_of(on_device)))))

    def reorder(self, order: QueueOrder) -> None:
        self.order = order
        if self._prefetch:
            self._tiers.prefetches.queue.reorder(self._prefetch, order)

    def disable(self) -> None:
        """Its hashes do not name its KV, so it restores and stores nothing more."""
        self._is_disabled, self._generation = True, None
        self._end_prefetch()

    def compute_instead(self) -> None:
        """Restore nothing, until it has been admitted."""
        self._must_compute, self.hits = True, dict.fromkeys(self.hits, 0)
        self._end_prefetch()

    def restore(self, hashes: Sequence[bytes], num_promised: int = 0) -> bool:
        """Whether `held` is final. `hashes` are of the blocks that the device lacks."""
        if not self._is_current or not hashes or self._must_compute:
            self._end_prefetch()
            return True
        if self._prefetch is None:
            self._prefetch = PrefixPrefetch(self._tiers.prefetches, self.order, self._use, self._skipped)
        prefetch = self._prefetch
        if len(hashes) != len(prefetch.hashes) or hashes[0] != prefetch.hashes[0]:
            self._num_queried = len(hashes) * self._tiers.layout.block_size
            prefetch.start(hashes, num_promised)
        self.num_known_blocks = len(self._on_device) + prefetch.num_known
        return not prefetch.is_pending

    def first_on_host(self, tails: Iterable[Tail]) -> Tail | None:
        """After `restore`. A tail is pinned only by `start_load`, which must follow in the same step."""
        if not self._is_current or self._must_compute or HOST in self._skipped:
            return None
        return next((tail for tail in tails if all(block and block.is_ready for block in self._blocks_of(tail))), None)

    def start_load(self, tail: Tail | None = None) -> dict[Key, int]:
        """The slots of what is held, and of the tail that follows it."""
        layout, blocks = self._tiers.layout, list(self.held.values())
        if self._prefetch:
            self._prefetch.is_loading = self._has_moved_blocks = True
        sources = Counter(block.source for block in blocks if group_of(block.key) == layout.attention_groups[0])
        self.loaded_tokens = {name: count * layout.block_size for name, count in sources.items()}
        for block in blocks:
            block.source = HOST
        if tail:
            self._loading_tail = list(filter(None, self._blocks_of(tail)))
            self._host.pin(self._loading_tail)
            self._use(self._loading_tail)
            self._num_queried = tail.num_tokens + (self._num_queried if self._prefetch else 0)
            self.loaded_tokens[HOST] = self.loaded_tokens.get(HOST, 0) + tail.num_tokens
            blocks = [block for block in blocks if group_of(block.key) not in layout.state_groups] + self._loading_tail
        return {block.key: block.slot for block in blocks}

    def admitted(self) -> None:
        if self._prefetch or self._loading_tail:
            self._tiers.count(self._num_queried, self.loaded_tokens)
            self._tiers.report_usage()
            self.hits |= {} if self._has_been_admitted else self.loaded_tokens
        self._must_compute, self._has_been_admitted, self._skipped = False, True, set()
        self._end_prefetch()

    def finish_load(self) -> None:
        if self._prefetch:
            self._prefetch.is_loading = False
        self._host.unpin(self._loading_tail)
        self._loading_tail, self.loaded_tokens = [], {}
        self._end_prefetch()
        self._release_if_over()

    def start_store(self, keys: Collection[Key], tail_of: Key | None = None) -> dict[Key, int]:
        """Slots for those of the offered keys that the host lacks and has room for, in the order of the offer.

        With `tail_of`, the keys are those of a tail after that block.
        """
        if not (self._is_current and self._stores) or (tail_of and tail_of not in self._used):
            return {}
        keys = [key for key in keys if hash_of(key) not in self._not_to_store]
        # First, so that they are not evicted to make room for the blocks that come after them.
        present = filter(None, map(self._host.get, keys))
        self._use_offered([block for block in present if tail_of or not self.transient_states.includes(block.key)])
        new = [key for key in keys if self._host.get(key) is None and key not in self._storing]
        if not new:
            return {}
        num_slots = self._host.make_room(len(new), displace=bool(self._tiers.secondary))
        added = [self._host.add(key, HOST) for key in new[:num_slots]]
        self._use_offered(added)
        self._storing.update((block.key, block) for block in added)
        if tail_of:
            for block in added:
                block.tail_of = tail_of
        else:
            self.transient_states.add(added)
            self._has_moved_blocks |= bool(added)
        self._tiers.metrics.add(dropped_blocks=len(new) - len(added))
        self._tiers.report_usage()
        return {block.key: block.slot for block in added}

    def finish_store(self, keys: Collection[Key]) -> None:
        done = set(keys)
        blocks = [self._storing.pop(key) for key in list(self._storing) if key in done]
        for block in blocks:
            self._host.filled(block, self._is_current)
        self._host.unpin(blocks)
        to_write = self.transient_states.to_write(one for one in blocks if self._host.holds(one) and not one.tail_of)
        self._tiers.write([block.key for block in to_write], is_new=True, tag=self.tag)
        if overtaken := [
            one for one in self.transient_states.take_overtaken(self._storing) if self._used.get(one.key) is one
        ]:
            self._host.release([self._used.pop(block.key) for block in overtaken], 0, 0)
        self._release_if_over()

    def num_published(self, hashes: Sequence[bytes]) -> int:
        """How many of these blocks another instance will be able to restore, if all goes well."""
        if not self._is_current or not any(tier.is_usable for tier in self._tiers.secondary):
            return 0
        layout = self._tiers.layout
        keys = layout.longest_prefix(hashes, self._used.__contains__, layout.num_slots_for(len(hashes)))
        return layout.num_blocks_in(len(keys))

    def finish(self) -> None:
        """Its copies in flight still end as usual."""
        self._is_finished = True
        self._end_prefetch()
        self._release_if_over()

    @property
    def _is_current(self) -> bool:
        return self._generation == self._tiers.generation

    def _blocks_of(self, tail: Tail) -> Iterable[HostBlock | None]:
        return map(self._host.get, self._tiers.layout.keys_of([tail.end_hash]))

    def _use_offered(self, blocks: Sequence[HostBlock]) -> None:
        answer = set(self.answer_hashes()) if blocks else ()
        self._use([block for block in blocks if hash_of(block.key) not in answer])
        self._use([block for block in blocks if hash_of(block.key) in answer], is_answer=True)

    def _use(self, blocks: Sequence[HostBlock], is_answer: bool = False) -> None:
        new = [block for block in blocks if self._used.get(block.key) is not block]
        if new:
            self._used.update((block.key, block) for block in new)
            self._host.use(new, is_answer)
        for block in new:
            block.tag = self.tag
            if self.label_of:
                block.label = block.label or self.label_of(block.key)
        for block in filter(attrgetter("is_transient"), new):
            # It has turned out to be of use, so the secondary tiers are to get it too.
            block.is_transient, self._has_moved_blocks = False, True

    def _end_prefetch(self) -> None:
        """A load keeps its pins until it ends."""
        if self._prefetch and not self._prefetch.is_loading:
            self._prefetch.close()
            self._prefetch = None

    def _release_if_over(self) -> None:
        if not self.is_over or not self._used:
            return
        resumable = self.final_hashes if self._publishes else self.answer_hashes()
        self.transient_states.keep_latest(self._used.values(), resumable)
        position = {block_hash: index for index, block_hash in enumerate(self.final_hashes)}
        keys = sorted(self._used, key=lambda key: position.get(hash_of(key), len(position)))
        self._host.release([self._used[key] for key in keys], self._priority, self._ttl)
        if self._tiers.secondary and self._is_current and (self._has_moved_blocks or self._needs_tiers):
            attention = self._tiers.layout.attention_groups
            groups = range(len(self._tiers.layout.group_bytes))
            chain = (key_of(block_hash, group) for block_hash in position for group in groups)
            kept = {key for key, block in self._used.items() if not block.is_transient}
            keys = [key for key in chain if group_of(key) in attention or key in kept]
            self._tiers.write(keys, is_new=False, tag=self.tag, priority=(self._priority, self._ttl))
        self._used = {}
