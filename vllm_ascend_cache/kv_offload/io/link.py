"""What the I/O threads of one tier share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm_ascend_cache.kv_offload.io.health import TierHealth
from vllm_ascend_cache.kv_offload.io.lease import Lease
from vllm_ascend_cache.kv_offload.io.runtime import Runtime
from vllm_ascend_cache.kv_offload.layout import group_of
from vllm_ascend_cache.kv_offload.region import Region
from vllm_ascend_cache.metrics.group import MetricGroup
from vllm_ascend_cache.storage.base import StorageBackend
from vllm_ascend_cache.storage.epochs import reset_time_of
from vllm_ascend_cache.storage.known_erasures import KnownErasures

# An I/O thread posts it, and the scheduler's thread calls it.
Completion = Callable[[], None]


class Scope(NamedTuple):
    """The entries that a job may read and write. Every job carries the scope in which its KV was computed."""

    namespace: bytes
    # Of the last external reset that the engine knows of, by any engine. 0 for none.
    reset_time: int = 0

    def matches(self, epoch: bytes) -> bool:
        """False if the engine, or the storage, has missed a reset."""
        return reset_time_of(epoch) == self.reset_time


@dataclass(frozen=True)
class StorageLink:
    name: str
    storage: StorageBackend
    regions: Sequence[Region]
    health: TierHealth
    metrics: MetricGroup
    runtime: Runtime
    post: Callable[[Completion], None]
    erasures: KnownErasures

    def payload(self, lease: Lease) -> list[memoryview]:
        return [view for region in self.regions for view in region.views(lease.slot, group_of(lease.key))]
