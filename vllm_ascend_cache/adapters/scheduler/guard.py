"""Goes over a user's own scheduler. It leaves the order, admission and eviction alone, and keeps every hit right."""

from typing import Any

from typing_extensions import override
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from vllm_ascend_cache import settings
from vllm_ascend_cache.adapters.keys.request_keys import RequestKeys
from vllm_ascend_cache.adapters.multimodal.outputs import EncoderOutputs
from vllm_ascend_cache.adapters.scheduler.cache_options import CacheOptions
from vllm_ascend_cache.adapters.scheduler.gate import AdmissionGate
from vllm_ascend_cache.adapters.scheduler.invalidation import Invalidator
from vllm_ascend_cache.adapters.scheduler.restores import NoRestores
from vllm_ascend_cache.common.log import logger
from vllm_ascend_cache.upstream import compat, patches
from vllm_ascend_cache.upstream.mixins import SchedulerMixin
from vllm_ascend_cache.upstream_fixes import table


class SchedulerGuard(SchedulerMixin):
    """The part of `AscendCacheScheduler` that the promises need: `cache_store`, adapters' keys and new weights."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        table.install(table.Place.BUILT_SCHEDULER, self)
        manager = self.kv_cache_manager
        self.invalidator = Invalidator(manager, None)
        self.cache_options = CacheOptions(manager, settings.current())
        self.encoder_outputs = EncoderOutputs(self)
        self.keys = RequestKeys(self.vllm_config, lambda request: None, self._stop_caching)
        # The upstream fixes ask these two. Without a reserve, the gate only notes who found no room.
        self.admission_gate = AdmissionGate(self, 0, lambda request: None)
        self.restores = NoRestores()
        if self.vllm_config.lora_config:
            patches.around(manager, "allocate_slots", self._once_its_adapter_is_hashed)

    @override
    def add_request(self, request: Request) -> None:
        self._follow_weights()
        self.keys.name_media(request)
        # Otherwise it is more input for a streamed request.
        if request.request_id not in self.requests:
            stores = self.cache_options.add(request).stores
            self.keys.add(request, self.encoder_outputs.add(request, stores))
            if not stores:
                self.invalidator.never_cache(request)
        else:
            self.encoder_outputs.add_input(request)
        super().add_request(request)

    @override
    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        self._follow_weights()
        self.keys.lora.refresh()
        self.encoder_outputs.before_step()
        self.admission_gate.before_step()
        step = super().schedule(*args, **kwargs)
        self.encoder_outputs.after_step(step)
        return step

    @override
    def has_requests(self) -> bool:
        return super().has_requests() or self.encoder_outputs.has_work

    @override
    def shutdown(self) -> None:
        self.keys.lora.close()
        self.encoder_outputs.close()
        super().shutdown()

    @override
    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super()._preempt_request(request, *args, **kwargs)
        self.invalidator.blocks_freed(request)

    @override
    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self.keys.lora.remove(request)
        freed = super()._free_request(request, *args, **kwargs)
        self.cache_options.remove(request)
        self.encoder_outputs.remove(request)
        self.invalidator.blocks_freed(request)
        return freed

    @override
    def _connector_finished(self, request: Request) -> tuple[bool, dict[str, Any] | None]:
        report = self.cache_options.report(request, None)
        holds_blocks, params = super()._connector_finished(request)
        return holds_blocks, (params or {}) | report if report else params

    def _once_its_adapter_is_hashed(self, allocate: patches.Function, request: Request, *args: Any, **kw: Any) -> Any:
        """A user's loop may know nothing of blocked requests, but it cannot start one that gets no blocks."""
        return None if self.keys.lora.is_hashing(request) else allocate(request, *args, **kw)

    def _follow_weights(self) -> None:
        if not self.keys.has_new_weights:
            return
        logger.info("The weights have changed, so the prefix cache is emptied.")
        unstarted = [request for request in self.requests.values() if not request.num_computed_tokens]
        for request in unstarted:
            self.encoder_cache_manager.free(request)
        self.keys.follow_new_weights(unstarted)
        self.invalidator.invalidate(self.requests.values())

    def _stop_caching(self, request: Request) -> None:
        compat.stop_reading_prefix_cache(request)
        self.invalidator.never_cache(request)
