"""One engine's tiers, as its scheduler sees them."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from vllm_ascend_cache.common.log import logger
from vllm_ascend_cache.eviction import RetentionPolicy
from vllm_ascend_cache.kv_events.ledger import Ledger, StorageClaims
from vllm_ascend_cache.kv_offload.io.health import TierHealth
from vllm_ascend_cache.kv_offload.io.link import Completion, Scope, StorageLink
from vllm_ascend_cache.kv_offload.io.runtime import Runtime
from vllm_ascend_cache.kv_offload.layout import Key, SlotLayout
from vllm_ascend_cache.kv_offload.region import Region
from vllm_ascend_cache.kv_offload.scheduler.flush import Flush
from vllm_ascend_cache.kv_offload.scheduler.host import HOST, HostTier
from vllm_ascend_cache.kv_offload.scheduler.prefetch import Prefetches
from vllm_ascend_cache.kv_offload.scheduler.secondary import SecondaryTier
from vllm_ascend_cache.kv_offload.tier_specs import TierSpec
from vllm_ascend_cache.metrics.group import MetricGroup, PublisherFor
from vllm_ascend_cache.metrics.series import COPY_METRICS, TIER_METRICS_OF, tier_series
from vllm_ascend_cache.storage.erasures import Erasures
from vllm_ascend_cache.storage.format import NAMESPACE_BYTES
from vllm_ascend_cache.storage.known_erasures import POLL_SECONDS, KnownErasures
from vllm_ascend_cache.storage.tags import Tag

# By then, every other engine whose storage answers has seen a reset.
_SECONDS_FOR_OTHER_ENGINES = 2 * POLL_SECONDS
# At shutdown, for the tiers to take the last erasures.
_SECONDS_FOR_ERASURES = 1


class TierManager:
    """Call `poll` at the start of each step. Each request reaches the tiers through a `RequestTierState`."""

    def __init__(
        self,
        regions: Sequence[Region],
        specs: Sequence[TierSpec],
        namespace: bytes,
        policy: RetentionPolicy[Key],
        timeout: float,
        publisher_for: PublisherFor,
        runtime: Runtime,
        ledger: Ledger | None = None,
        model_names: Sequence[str] = (),
    ) -> None:
        """`regions` has one for each rank, and `specs` the nearest tier first. `ledger` is for KV events."""
        self.layout: SlotLayout = regions[0].layout
        self.scope = Scope(namespace)
        # Counts invalidations. When it has grown, the caller must empty the device's cache before its next lookup.
        self.generation = 0
        self.erasures = KnownErasures([spec.name for spec in specs], runtime.now)
        # Of the last reset that came from a tier: another engine's, or an erasure of the model.
        self.erased_at = 0
        self._ledger = ledger
        self.timeout = timeout
        self.runtime = runtime
        self.host = HostTier(self.layout, regions[0].num_slots, policy, ledger.host if ledger else None)
        self._completions: SimpleQueue[Completion] = runtime.new_queue()
        self._slot_bytes = self.layout.slot_bytes * len(regions)
        names = [name for name in TIER_METRICS_OF[HOST] if name not in COPY_METRICS]
        self.metrics = MetricGroup(partial(tier_series, HOST), names, publisher_for)
        self.metrics.set(capacity_bytes=self.host.num_slots * self._slot_bytes)

        self.secondary: list[SecondaryTier] = []
        for name, storage, capacity, write_rate in specs:
            metrics = MetricGroup(partial(tier_series, name), TIER_METRICS_OF[name], publisher_for)
            metrics.set(up=1, **({"capacity_bytes": capacity} if capacity else {}))
            health = TierHealth(name, metrics, timeout, runtime)
            link = StorageLink(name, storage, regions, health, metrics, runtime, self._completions.put, self.erasures)
            claims = StorageClaims(ledger.storage) if ledger else None
            self.secondary.append(SecondaryTier(link, self.host, self.scope, [*model_names], write_rate, claims))
        self.prefetches = Prefetches(self.layout, self.host, self.secondary, timeout, runtime)
        self.flush = Flush(self.host, self.secondary, runtime)
        self._is_closed = False
        # The first requests must not lose their blocks to the news of a reset that is long past.
        # The tiers start in turn, because a store's record is judged by what the disk remembers of it.
        for tier in self.secondary:
            tier.start()
            self._wait_until(partial(getattr, tier, "has_started"), timeout)
        self._follow_resets()

    @property
    def names(self) -> list[str]:
        return [HOST, *(tier.name for tier in self.secondary)]

    @property
    def is_writing(self) -> bool:
        return any(tier.is_writing for tier in self.secondary)

    @property
    def has_missed_a_reset(self) -> bool:
        """The next `poll` follows it."""
        return self.erasures.reset_time(self.scope.namespace) > self.scope.reset_time

    def poll(self) -> None:
        """Take the I/O threads' completions, and let each prefetch go on."""
        while not self._completions.empty():
            self._completions.get()()
        self._follow_resets()
        self.host.reclaim()
        for tier in self.secondary:
            tier.health.report()
        self.prefetches.advance()

    def write(self, keys: Sequence[Key], is_new: bool, tag: Tag | None, priority: tuple[int, float] = (0, 0)) -> None:
        for tier in self.secondary if keys else ():
            tier.write(keys, is_new, tag, priority)

    def count(self, num_queried: int, hits: dict[str, int]) -> None:
        """In tokens. A tier is asked for what the nearer ones lacked."""
        for name, metrics in [(HOST, self.metrics), *((tier.name, tier.metrics) for tier in self.secondary)]:
            metrics.add(queries=num_queried, hits=hits.get(name, 0))
            num_queried -= hits.get(name, 0)

    def report_usage(self) -> None:
        self.metrics.set(used_bytes=len(self.host) * self._slot_bytes)

    def erase(self, erasures: Erasures) -> Iterator[None]:
        """Forget the erased tenants' blocks. It yields after each small piece of that work."""
        yield from self.host.erase(erasures)
        self.report_usage()
        for tier in self.secondary:
            yield from tier.erase(erasures)

    def reset(self) -> bool:
        """Drop this model's entries from every tier, for every engine. False if a tier has not confirmed it in time."""
        self._follow_resets()
        reset_time = max(round(self.runtime.unix_time() * 1000), self.scope.reset_time + 1)
        self._invalidate(Scope(self.scope.namespace, reset_time))
        for tier in self.secondary:
            tier.reset(self.scope)
        is_done = self._wait_until(lambda: not any(tier.num_pending_resets for tier in self.secondary), self.timeout)
        if is_done and self.secondary:
            self._wait_until(lambda: False, _SECONDS_FOR_OTHER_ENGINES)
        self._follow_resets()
        return is_done

    def weights_changed(self) -> None:
        """The new weights have no files to fingerprint, so what is stored from now on serves this engine alone."""
        namespace, self.erased_at = secrets.token_bytes(NAMESPACE_BYTES), 0
        self._invalidate(Scope(namespace, self.erasures.reset_time(namespace)))
        for tier in self.secondary:
            tier.follow(self.scope)

    def close(self) -> None:
        """Write what is queued, in the time that `flush` has left. A second call does nothing."""
        if self._is_closed:
            return
        self._is_closed = True
        self.flush.begin()
        for tier in self.secondary:
            tier.close()
        self._wait_until(lambda: all(tier.has_written for tier in self.secondary), self.flush.seconds_to_wait)
        self.flush.report()
        seconds = min(_SECONDS_FOR_ERASURES, self.flush.seconds_left)
        self._wait_until(lambda: all(tier.has_swept for tier in self.secondary), seconds)
        for tier in self.secondary:
            tier.abandon()

    def _follow_resets(self) -> None:
        if not self.has_missed_a_reset:
            return
        self.erased_at = self.erasures.reset_time(self.scope.namespace)
        if len(self.host):
            logger.info("An engine that shares a KV tier has reset it. This one empties its own caches too.")
        self._invalidate(Scope(self.scope.namespace, self.erased_at))
        for tier in self.secondary:
            tier.follow(self.scope)

    def _invalidate(self, scope: Scope) -> None:
        self.scope = scope
        self.generation += 1
        for prefetch in list(self.prefetches.pending):
            prefetch.close()
        self.host.clear()
        if self._ledger:
            self._ledger.forget(self._ledger.host, self._ledger.storage)
        self.report_usage()

    def _wait_until(self, is_done: Callable[[], bool], seconds: float) -> bool:
        deadline = self.runtime.now() + seconds
        while not is_done() and (seconds_left := deadline - self.runtime.now()) > 0:
            with suppress(Empty):
                self._completions.get(timeout=seconds_left)()
        return is_done()
