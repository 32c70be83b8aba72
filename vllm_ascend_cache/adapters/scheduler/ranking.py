"""Each request's rank, kept up to date as the caches change. A step's cost does not grow with the waiting requests."""

from collections.abc import Callable, Iterable
from itertools import islice

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from vllm_ascend_cache.adapters.scheduler.batches import Batches
from vllm_ascend_cache.adapters.scheduler.expected_hits import ExpectedHits
from vllm_ascend_cache.adapters.scheduler.ranked_queue import RankedRequestQueue
from vllm_ascend_cache.adapters.scheduler.restores import NoRestores
from vllm_ascend_cache.scheduling.order import PrefillOrder, Rank, Ticket
from vllm_ascend_cache.upstream import compat

_MOST_LOOKUPS_IN_A_STEP = 8
# How far down the queue a step looks.
LOOKAHEAD = 64


class Ranking:
    """A request is looked up when it comes, when another computes the block that it lacks first, and in its turn."""

    def __init__(self, scheduler: Scheduler, hits: ExpectedHits, restores: NoRestores, by_arrival: bool) -> None:
        self.order = PrefillOrder(by_arrival)
        self.tickets: dict[Request, Ticket] = {}
        self.batches = Batches()
        self.queue = RankedRequestQueue(self.rank_of)
        compat.replace_waiting_queue(scheduler, self.queue)
        self.waiting = self.queue.ranked
        self._hits, self._restores, self._by_arrival = hits, restores, by_arrival
        self._has_priorities = scheduler.scheduler_config.policy == "priority"
        self._block_size = scheduler.kv_cache_manager.block_pool.hash_block_size
        self._num_hit_tokens: dict[Request, int] = {}
        # The hash of the first block that each waiting request lacks, and the other way round.
        self._lacked_by: dict[Request, bytes] = {}
        self._lacking: dict[bytes, dict[Request, None]] = {}
        # An ordered set, as are the values above.
        self._outdated: dict[Request, None] = {}

    def add(self, request: Request) -> None:
        """Call before it is queued."""
        self.tickets[request] = self.order.ticket(request.priority if self._has_priorities else 0)
        self.batches.add(request)
        self.look_up(request)

    def renew(self, request: Request) -> None:
        """Each part of a streamed input has a deadline of its own."""
        if request in self.tickets:
            self.tickets[request] = self.order.ticket(self.tickets[request].priority)

    def remove(self, request: Request) -> None:
        self.started(request)
        self.batches.remove(request)
        del self.tickets[request], self._num_hit_tokens[request]

    def start_of(self, request: Request) -> int:
        """The first token that it has to compute."""
        return request.num_computed_tokens or self._num_hit_tokens[request]

    def rank_of(self, request: Request) -> Rank:
        num_uncached_tokens = request.num_tokens - self.start_of(request)
        if mean_length := self.batches.mean_lengths.get(request):
            # If a batch's longest prompts all came last, few would fit the pool at once, and steps would be half empty.
            num_uncached_tokens = num_uncached_tokens * mean_length // request.num_tokens
        return self.order.rank(self.tickets[request], num_uncached_tokens, request.num_preemptions)

    def look_up(self, request: Request) -> None:
        self._stop_watching(request)
        self._num_hit_tokens[request] = num_hit_tokens = self._hits.of(request)
        for block_hash in request.block_hashes[num_hit_tokens // self._block_size :][:1]:
            self._lacked_by[request] = block_hash
            self._lacking.setdefault(block_hash, {})[request] = None
        self._move(request)

    def ask_early(self, request: Request) -> None:
        if not self._by_arrival:
            self._hits.ask_early(request)

    def outdate(self, request: Request) -> None:
        self._outdated[request] = None

    def refresh(self) -> None:
        for request in self.batches.take_new():
            self._move(request)
        for _ in range(min(len(self._outdated), _MOST_LOOKUPS_IN_A_STEP)):
            self.look_up(self._outdated.popitem()[0])

    def check_the_head(self, can_start: Callable[[Request], bool]) -> None:
        """What the next request to start was going to hit may have been evicted."""
        checked = None
        for _ in range(_MOST_LOOKUPS_IN_A_STEP):
            head = next(filter(can_start, islice(self.waiting, LOOKAHEAD)), None)
            if head is None or head is checked:
                return
            self.look_up(checked := head)

    def after_step(self, reached: Iterable[Request]) -> None:
        """vLLM has come to these waiting requests, and has asked the tiers about them."""
        for request in reached:
            self._hits.stop_asking(request)
        self._outdated.update(dict.fromkeys(self._hits.advance_lookups()))

    def started(self, request: Request) -> None:
        """It holds blocks."""
        self._stop_watching(request)
        self._hits.forget(request)

    def computed(self, request: Request, start: int, end: int) -> None:
        hashes = request.block_hashes[start // self._block_size : end // self._block_size]
        for block_hash in filter(self._lacking.__contains__, hashes):
            self._outdated.update(self._lacking.pop(block_hash))

    def leader_of(self, request: Request, prefills: Iterable[Request]) -> Request | None:
        """A running prefill that is yet to compute half of what this request lacks. Both would, if it overtook."""
        if self._by_arrival or request.num_computed_tokens:
            return None
        middle = (self.start_of(request) + request.num_tokens) // 2 // self._block_size
        end = (middle + 1) * self._block_size
        if end > compat.longest_hit(request) or not (wanted := request.block_hashes[middle : middle + 1]):
            return None
        unfinished = (one for one in prefills if 0 < one.num_computed_tokens < end)
        return next((one for one in unfinished if one.block_hashes[middle : middle + 1] == wanted), None)

    def _move(self, request: Request) -> None:
        rank = self.rank_of(request)
        if request in self.waiting:
            self.waiting.put(request, rank)
        if in_tiers := self._restores.state_of(request):
            in_tiers.reorder(rank)

    def _stop_watching(self, request: Request) -> None:
        self._outdated.pop(request, None)
        block_hash = self._lacked_by.pop(request, b"")
        if requests := self._lacking.get(block_hash):
            requests.pop(request, None)
            if not requests:
                del self._lacking[block_hash]
