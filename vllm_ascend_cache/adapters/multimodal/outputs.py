"""The scheduler's part in the encoder caches: an output goes with its private request, or with its erased owner."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from vllm_ascend_cache import settings
from vllm_ascend_cache.adapters.keys import salts
from vllm_ascend_cache.adapters.multimodal import ERASURES_OF_STEP, erasable_storages, plan_of
from vllm_ascend_cache.kv_offload import tier_specs
from vllm_ascend_cache.multimodal.output_names import OutputName
from vllm_ascend_cache.storage.erasure_watch import ErasureWatch
from vllm_ascend_cache.storage.erasures import Erasures
from vllm_ascend_cache.storage.tags import Tag, tenant_of
from vllm_ascend_cache.upstream import compat, encoder_outputs, our_config

if TYPE_CHECKING:
    from vllm.distributed.ec_transfer.ec_events import ECCacheEvent

    from vllm_ascend_cache.adapters.connector.connector import AscendCacheConnector


class EncoderOutputs:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, config = scheduler, scheduler.vllm_config
        self._plan = plan = plan_of(config)
        # API servers pass on to a disk tier or a store what the processor cache's directory records.
        self._follows_tiers = our_config.has_our_connector(config) and bool(tier_specs.names(settings.current()))
        storages = erasable_storages(plan) if plan and not self._follows_tiers else {}
        self.watch = ErasureWatch(storages)
        if storages:
            from vllm_ascend_cache.adapters.connector import waking

            waking.install()
            self.watch.wait(settings.current().tier_timeout)
        self._followed = Erasures()
        self._has_news_for_workers = False
        # By request id: its tag, and whether it may store.
        self._requests: dict[str, tuple[Tag, bool]] = {}

    @property
    def has_work(self) -> bool:
        """Whether it needs a step even with no request."""
        return (latest := self._latest()) is not self._followed and latest.erases_anything

    def add(self, request: Request, stores: bool) -> int:
        """Call while its `cache_salt` is still the client's. Returns the time at which that was last erased, or 0.

        An engine with no KV tier below the host has no other way to learn of an erasure.
        """
        tag = self._latest().tag_for(tenant_of(request.cache_salt))
        self._requests[request.request_id] = tag, stores
        self.add_input(request)
        return tag.erased_at

    def add_input(self, request: Request) -> None:
        """More input for a streamed request has the salt and the options of the first."""
        if first := self._requests.get(request.request_id):
            salts.give_media_to(request, *first)

    def before_step(self) -> None:
        if self.has_work:
            self._followed, self._has_news_for_workers = self._latest(), True
            if manager := self._manager():
                self._evict_unwanted(manager, manager.freeable)

    def after_step(self, step: SchedulerOutput) -> None:
        if self._plan and self._has_news_for_workers:
            setattr(step, ERASURES_OF_STEP, self._followed)
            self._has_news_for_workers = False
        if self._plan and not compat.is_before("0.35") and step.encoder_cache_events:
            step.encoder_cache_events = list(filter(_make_public, step.encoder_cache_events))

    def remove(self, request: Request) -> None:
        """It has ended, and holds no output."""
        del self._requests[request.request_id]
        if request.mm_features and (manager := self._manager()):
            self._evict_unwanted(manager, (item.identifier for item in request.mm_features))

    def close(self) -> None:
        self.watch.close()

    def _latest(self) -> Erasures:
        if self._follows_tiers:
            return cast("AscendCacheConnector", self._scheduler.connector).side.tiers.erasures.latest
        return self.watch.known.latest

    def _manager(self) -> EncoderCacheManager | None:
        """An encoder-decoder model's keeps nothing, and the front end refuses what a user's own could not forget."""
        manager = self._scheduler.encoder_cache_manager
        return manager if type(manager) is EncoderCacheManager else None

    def _evict_unwanted(self, manager: EncoderCacheManager, identifiers: Iterable[str]) -> None:
        names = {identifier: OutputName.parse(identifier) for identifier in identifiers}
        unwanted = [one for one, name in names.items() if name.nonce or name.owner.is_erased(self._followed)]
        encoder_outputs.evict(manager, unwanted)


def _make_public(event: "ECCacheEvent") -> bool:
    """Leave in it only outputs that any request may hit, under vLLM's names. Returns whether it still says anything."""
    from vllm.distributed.ec_transfer.ec_events import ECRemoved, ECStored

    if not isinstance(event, ECStored | ECRemoved):
        return True
    names = map(OutputName.parse, event.mm_hashes)
    event.mm_hashes = [name.key for name in names if not (name.owner.has_salt or name.nonce)]
    return bool(event.mm_hashes)
