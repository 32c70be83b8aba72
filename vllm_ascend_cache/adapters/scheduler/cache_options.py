"""What `cache_store` and `cache_from` do on the device, and the report of where a request hit."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from typing_extensions import override
from vllm.v1.metrics.stats import PrefillStats
from vllm.v1.request import Request

from vllm_ascend_cache import settings
from vllm_ascend_cache.adapters import scheduler
from vllm_ascend_cache.request_options import DEVICE
from vllm_ascend_cache.upstream import compat, patches

if TYPE_CHECKING:
    from vllm_ascend_cache.adapters.scheduler.block_manager import BlockManagerMixin as _Scheduler
else:
    _Scheduler = object

_REPORT = "ascend_cache_hits"


class CacheOptionsMixin(_Scheduler):
    _intercepts_lookups = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # By request id. vLLM takes them from a request with its first token.
        self._stats_to_report: dict[str, PrefillStats] = {}

    @override
    def add_request(self, request: Request) -> None:
        if request.request_id not in self.requests:
            use = scheduler.options_of(request, settings.current())
            if not use.stores:
                self.invalidator.never_cache(request)
            if use.nearest:
                self._stats_to_report[request.request_id] = request.prefill_stats
            if use.skips(DEVICE) and not self._intercepts_lookups:
                self._intercept_lookups()
        super().add_request(request)

    def hits_in_tiers(self, request: Request) -> dict[str, int]:
        """In tokens, for each tier that there is."""
        return {}

    @override
    def _connector_finished(self, request: Request) -> tuple[bool, dict[str, Any] | None]:
        if (stats := self._stats_to_report.pop(request.request_id, None)) is None:
            return super()._connector_finished(request)
        hits = {DEVICE: stats.num_local_cached_tokens} | self.hits_in_tiers(request)
        holds_blocks, params = super()._connector_finished(request)
        return holds_blocks, (params or {}) | {_REPORT: hits}

    def _intercept_lookups(self) -> None:
        self._intercepts_lookups, manager = True, self.kv_cache_manager
        for name in compat.device_lookups():
            patches.replace(manager, name, partial(_unless_skipped, getattr(manager, name)))


def _unless_skipped(look_up: Callable[..., object], request: Request, *args: Any) -> object:
    """After a preemption, a request takes its own blocks from wherever they are."""
    if request.num_preemptions or not scheduler.options_of(request, settings.current()).skips(DEVICE):
        return look_up(request, *args)
    with patches.overridden(request, *compat.field_that_skips_caches()):
        return look_up(request, *args)
