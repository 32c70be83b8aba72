"""The device keeps an encoder's outputs under their items' identifiers, which say nothing of the weights."""

from typing import TYPE_CHECKING

from typing_extensions import override
from vllm.v1.request import Request

if TYPE_CHECKING:
    from vllm_ascend_cache.adapters.scheduler.block_manager import BlockManagerMixin as _Scheduler
else:
    _Scheduler = object


def rename_items(request: Request, version: str) -> None:
    """Only for a request that holds no encoder output."""
    for item in request.mm_features:
        item.identifier = f"{item.identifier}\0{version}"


def rehash(request: Request) -> None:
    request.block_hashes.clear()
    request.update_block_hashes()


class EncoderKeysMixin(_Scheduler):
    """After a weight change, items get new identifiers. A reset would take outputs from under running requests."""

    _num_reloads = 0

    @override
    def add_request(self, request: Request) -> None:
        if request.mm_features:
            self.check_weights()
            if self._num_reloads:
                rename_items(request, str(self._num_reloads))
                rehash(request)
        super().add_request(request)

    @override
    def weights_changed(self) -> None:
        self._num_reloads += 1
        for request in self.requests.values():
            if not request.num_computed_tokens:
                self.encoder_cache_manager.free(request)
                rename_items(request, str(self._num_reloads))
        super().weights_changed()
