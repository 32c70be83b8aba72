"""The scheduler's queue of waiting requests, in the planner's order."""

from collections.abc import Callable, Iterable, Iterator

from typing_extensions import override
from vllm.v1.core.sched.request_queue import RequestQueue
from vllm.v1.request import Request

from vllm_ascend_cache.scheduling.order import Rank, RankedQueue


class RankedRequestQueue(RequestQueue):
    """As in vLLM's queue for priorities, a request has its place whichever end it is added at."""

    def __init__(self, rank_of: Callable[[Request], Rank]) -> None:
        self.ranked = RankedQueue[Request]()
        # While it is, the scheduler takes the queue for empty, and ends its round of admissions.
        self.is_closed = False
        self._rank_of = rank_of

    @override
    def add_request(self, request: Request) -> None:
        self.ranked.put(request, self._rank_of(request))

    @override
    def prepend_request(self, request: Request) -> None:
        self.add_request(request)

    @override
    def prepend_requests(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self.add_request(request)

    @override
    def peek_request(self) -> Request:
        return self.ranked.entries[0][1]

    @override
    def pop_request(self) -> Request:
        request = self.peek_request()
        self.ranked.discard(request)
        return request

    @override
    def remove_request(self, request: Request) -> None:
        self.ranked.discard(request)

    @override
    def remove_requests(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self.ranked.discard(request)

    @override
    def __bool__(self) -> bool:
        return bool(self.ranked.entries) and not self.is_closed

    @override
    def __len__(self) -> int:
        return len(self.ranked.entries)

    @override
    def __iter__(self) -> Iterator[Request]:
        return iter(self.ranked)
