"""Attaches the announcer to a scheduler that has KV events on. Any other pays nothing for them."""

import logging
from typing import TYPE_CHECKING, Any

from typing_extensions import override

from vllm_ascend_cache.adapters.events.announcer import Announcer
from vllm_ascend_cache.upstream import our_config

if TYPE_CHECKING:
    from vllm_ascend_cache.adapters.scheduler.block_manager import BlockManagerMixin as _Scheduler
else:
    _Scheduler = object

logger = logging.getLogger("vllm.ascend_cache")


class EventsMixin(_Scheduler):
    """Goes before our other mixins, so that it sees all that a reset has done."""

    announcer: Announcer | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        manager = self.kv_cache_manager
        if not (self.enable_kv_cache_events and manager.enable_caching):
            return
        if any(
            one.block_size != manager.block_pool.hash_block_size for one in manager.coordinator.single_type_managers
        ):
            logger.warning("With hashes for parts of blocks, KV events are vLLM's own, which vllm-router may misread.")
            return
        self.announcer = Announcer(self)
        if our_config.has_our_connector(self.vllm_config):
            self.connector.announcer = self.announcer

    @override
    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        try:
            return super().reset_prefix_cache(*args, **kwargs)
        finally:
            # An idle engine takes no step that would show it.
            if self.announcer:
                self.announcer.publish()

    @override
    def shutdown(self) -> None:
        super().shutdown()
        if self.announcer:
            self.announcer.close()
