"""Tells a batch, whose sender waits for all of it, from users who each wait for their own answer."""

from statistics import fmean

from vllm.sampling_params import RequestOutputKind
from vllm.v1.request import Request

_FEWEST_REQUESTS = 32


class Batches:
    """A batch is many requests that come between two steps, and whose answers are not streamed."""

    def __init__(self) -> None:
        # For each request of a batch, the mean length of that batch's prompts.
        self.mean_lengths: dict[Request, int] = {}
        # An ordered set.
        self._new: dict[Request, None] = {}

    def __contains__(self, request: Request) -> bool:
        return request in self.mean_lengths

    def add(self, request: Request) -> None:
        if not (request.sampling_params and request.sampling_params.output_kind is RequestOutputKind.DELTA):
            self._new[request] = None

    def take_new(self) -> list[Request]:
        """Call before each step. Returns the batch that has come since the last, if one has."""
        new, self._new = list(self._new), {}
        if len(new) < _FEWEST_REQUESTS:
            return []
        self.mean_lengths.update(dict.fromkeys(new, int(fmean(request.num_tokens for request in new))))
        return new

    def remove(self, request: Request) -> None:
        self.mean_lengths.pop(request, None)
        self._new.pop(request, None)
