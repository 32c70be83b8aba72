"""How much of its prompt a waiting request would hit. This decides only its place in the queue, and pins nothing."""

from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, cast

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from vllm_ascend_cache.adapters.scheduler.cache_options import CacheOptions
from vllm_ascend_cache.kv_offload.scheduler.manager import TierManager
from vllm_ascend_cache.kv_offload.scheduler.prefix_search import PrefixSearch
from vllm_ascend_cache.request_options import DEVICE
from vllm_ascend_cache.upstream import compat, our_config

if TYPE_CHECKING:
    from vllm_ascend_cache.adapters.connector.connector import AscendCacheConnector
    from vllm_ascend_cache.adapters.connector.scheduler_side import SchedulerSide

# They share a thread with the lookups of the requests whose turn has come.
_MOST_EARLY_LOOKUPS = 4


class ExpectedHits:
    """A disk or a store is asked when a request's turn comes. For a request that has to wait, it is asked early too."""

    def __init__(self, scheduler: Scheduler, options: CacheOptions) -> None:
        self._scheduler, self._options = scheduler, options
        self._has_tiers = our_config.has_our_connector(scheduler.vllm_config)
        # An ordered set.
        self._unasked: dict[Request, None] = {}
        self._lookups: dict[Request, Generator[None, None, int]] = {}
        # Up to which token a disk or a store has the prompt.
        self._found: dict[Request, int] = {}

    def of(self, request: Request) -> int:
        """In tokens. Takes time for each block that hits."""
        num_tokens = self._on_device(request)
        if search := self._search(request):
            num_tokens = self._in_tiers(search, request, num_tokens)
        return max(num_tokens, self._found.get(request, 0))

    def ask_early(self, request: Request) -> None:
        if self._has_tiers and self._tiers.secondary:
            self._unasked[request] = None

    def stop_asking(self, request: Request) -> None:
        self._unasked.pop(request, None)
        if lookup := self._lookups.pop(request, None):
            lookup.close()

    def forget(self, request: Request) -> None:
        self.stop_asking(request)
        self._found.pop(request, None)

    def advance_lookups(self) -> list[Request]:
        """Returns the requests for which something has been found."""
        if not self._has_tiers:
            return []
        for _ in range(min(len(self._unasked), _MOST_EARLY_LOOKUPS - len(self._lookups))):
            # The newest first, since it has the most to gain.
            request, _ = self._unasked.popitem()
            self._lookups[request] = self._look_up(request)
        found = []
        for request, lookup in list(self._lookups.items()):
            try:
                next(lookup)
            except StopIteration as end:
                del self._lookups[request]
                if end.value:
                    self._found[request] = end.value
                    found.append(request)
        return found

    @property
    def _side(self) -> "SchedulerSide":
        return cast("AscendCacheConnector", self._scheduler.connector).side

    @property
    def _tiers(self) -> TierManager:
        return self._side.tiers

    def _on_device(self, request: Request) -> int:
        manager = self._scheduler.kv_cache_manager
        if not manager.enable_caching or (self._options.of(request).skips(DEVICE) and not request.num_preemptions):
            return 0
        return manager.coordinator.find_longest_cache_hit(request.block_hashes, compat.longest_hit(request))[1]

    def _search(self, request: Request) -> PrefixSearch | None:
        if not self._has_tiers or compat.skips_external_kv(request):
            return None
        tiers = self._tiers
        skipped = set(filter(self._options.of(request).skips, tiers.names))
        return PrefixSearch(tiers.layout, tiers.host, tiers.secondary, tiers.timeout, tiers.runtime, skipped)

    def _hashes_after(self, request: Request, num_tokens: int) -> Sequence[bytes]:
        blocks = self._side.whole_blocks
        return blocks.hashes(request)[num_tokens // blocks.size : (request.num_tokens - 1) // blocks.size]

    def _in_tiers(self, search: PrefixSearch, request: Request, num_on_device: int) -> int:
        """Up to which token the device and the tiers have the prompt between them, as far as `search` knows."""
        layout = self._tiers.layout
        keys = search.longest(self._hashes_after(request, num_on_device), self._tiers.host.num_slots)
        num_blocks = num_on_device // layout.block_size + layout.num_blocks_in(len(keys))
        return max(num_on_device, num_blocks * layout.block_size)

    def _look_up(self, request: Request) -> Generator[None, None, int]:
        if (search := self._search(request)) is None:
            return 0
        num_on_device = self._on_device(request)
        hashes = self._hashes_after(request, num_on_device)
        if not (keys := search.unasked(hashes, search.longest(hashes, self._tiers.host.num_slots))):
            return 0
        before = self._in_tiers(search, request, num_on_device)
        yield from search.look_up(keys)
        after = self._in_tiers(search, request, num_on_device)
        return after if after > before else 0
