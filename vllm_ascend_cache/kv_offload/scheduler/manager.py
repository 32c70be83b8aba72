"""One engine's tiers, as its scheduler sees them."""

import secrets
import time
from collections.abc import Sequence
from functools import partial

from vllm_ascend_cache.eviction import RetentionPolicy
from vllm_ascend_cache.kv_offload.layout import Key, SlotLayout
from vllm_ascend_cache.kv_offload.region import Region
from vllm_ascend_cache.kv_offload.scheduler.host import HOST, HostTier
from vllm_ascend_cache.kv_offload.scheduler.secondary import SecondaryTier
from vllm_ascend_cache.kv_offload.scheduler.write_back import Job, Writer
from vllm_ascend_cache.kv_offload.tier_specs import TierSpec
from vllm_ascend_cache.metrics.group import MetricGroup, PublisherFor
from vllm_ascend_cache.metrics.series import TIER_METRICS_OF, tier_series
from vllm_ascend_cache.storage.format import NAMESPACE_BYTES

# The host's metrics that the first rank's worker reports, since it does the copying.
COPY_METRICS = ("read_bytes", "read_seconds", "written_bytes", "write_seconds")
# vLLM has a deadline of its own, which is often shorter.
_SHUTDOWN_SECONDS = 60


class TierManager:
    """Call from the scheduler's thread only. Each request reaches it through a `RequestTierState`."""

    def __init__(
        self,
        regions: Sequence[Region],
        backings: Sequence[TierSpec],
        namespace: bytes,
        policy: RetentionPolicy[Key],
        timeout: float,
        publisher_for: PublisherFor,
    ) -> None:
        """`regions` has one for each rank, and `backings` the nearest first."""
        self.layout: SlotLayout = regions[0].layout
        self.namespace = namespace
        self.host = HostTier(self.layout, regions[0].num_slots, policy)
        self.holders: set[object] = set()
        # From an invalidation until the device has been emptied too, or its old blocks would be stored again.
        self.is_suspended = False
        self._slot_bytes = self.layout.slot_bytes * len(regions)
        self._timeout = timeout
        names = [name for name in TIER_METRICS_OF[HOST] if name not in COPY_METRICS]
        self.metrics = MetricGroup(partial(tier_series, HOST), names, publisher_for)
        self.metrics.set(capacity_bytes=self.host.num_slots * self._slot_bytes)

        self.lower: list[SecondaryTier] = []
        self._writers: list[Writer] = []
        for name, store, capacity, write_rate in backings:
            metrics = MetricGroup(partial(tier_series, name), TIER_METRICS_OF[name], publisher_for)
            metrics.set(up=1, **({"capacity_bytes": capacity} if capacity else {}))
            self.lower.append(SecondaryTier(name, store, self.host, regions, metrics, timeout))
            self._writers.append(Writer(self.lower[-1], write_rate))

    @property
    def is_writing(self) -> bool:
        return not all(writer.is_idle for writer in self._writers)

    def write(self, keys: Sequence[Key], is_new: bool) -> None:
        for writer in self._writers if keys else ():
            writer.submit(Job(self.namespace, self.host.generation, keys, is_new))

    def count(self, num_queried: int, hits: dict[str, int]) -> None:
        """In tokens. A tier is asked for what the nearer ones lacked."""
        for name, metrics in [(HOST, self.metrics), *((tier.name, tier.metrics) for tier in self.lower)]:
            metrics.add(queries=num_queried, hits=hits.get(name, 0))
            num_queried -= hits.get(name, 0)

    def report_usage(self) -> None:
        self.metrics.set(used_bytes=len(self.host) * self._slot_bytes)

    def reset(self) -> bool:
        """Drop this model's entries from every tier. False if one has not confirmed it within the timeout."""
        self._invalidate()
        for writer in self._writers:
            writer.reset(self.namespace)
        deadline = time.monotonic() + self._timeout
        while any(tier.pending_resets for tier in self.lower):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.002)
        return True

    def weights_changed(self) -> None:
        """No file vouches for the new weights, so what is stored from now on serves this engine alone."""
        self._invalidate()
        self.namespace = secrets.token_bytes(NAMESPACE_BYTES)

    def close(self) -> None:
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        for writer in self._writers:
            writer.tier.close()
            writer.begin_closing()
        for writer in self._writers:
            writer.join(max(0, deadline - time.monotonic()))

    def _invalidate(self) -> None:
        self.is_suspended = True
        self.host.clear()
        self.report_usage()
