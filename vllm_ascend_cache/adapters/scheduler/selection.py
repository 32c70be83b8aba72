"""Chooses the scheduler class: vLLM's or vllm-ascend's own choice, with our mixin."""

from typing_extensions import override
from vllm.config import SchedulerConfig

from vllm_ascend_cache.upstream import compat, patches


@patches.checked
class AscendCacheSchedulerConfig(SchedulerConfig):
    """Adds the mixin at the moment that the engine core asks for the class.

    Naming our class in `scheduler_cls` would not last: vllm-ascend writes that field each
    time a `VllmConfig` is rebuilt, which a worker does while it loads some models. It would
    also switch off vLLM's own choice between the sync and the async scheduler.
    """

    has_tiers = False

    @override
    def get_scheduler_cls(self) -> type:
        from vllm_ascend_cache.adapters.scheduler import block_hashes
        from vllm_ascend_cache.upstream_fixes import table

        block_hashes.install()
        table.install(table.Place.ENGINE_CORE)
        chosen = super().get_scheduler_cls()
        return patches.with_mixins(chosen, *_mixins(self.has_tiers)) if _is_upstream(self.scheduler_cls) else chosen


class TieredSchedulerConfig(AscendCacheSchedulerConfig):
    # Not a field, since vLLM refuses to copy a configuration that has an attribute which it does not know.
    has_tiers = True


def install(config: SchedulerConfig, has_tiers: bool) -> str | None:
    """Make `config` choose our scheduler, or return the reason why it is left alone."""
    if type(config) is not SchedulerConfig and not isinstance(config, AscendCacheSchedulerConfig):
        return f"not with {type(config).__name__}"
    patches.recast(config, TieredSchedulerConfig if has_tiers else AscendCacheSchedulerConfig)
    return None if _is_upstream(config.scheduler_cls) else "not with your own --scheduler-cls"


def is_installed(config: SchedulerConfig) -> bool:
    return isinstance(config, AscendCacheSchedulerConfig) and _is_upstream(config.scheduler_cls)


def _mixins(has_tiers: bool) -> tuple[type, ...]:
    from vllm_ascend_cache.adapters.connector.scheduler_mixin import TieredScheduler
    from vllm_ascend_cache.adapters.events.scheduler_mixin import EventsMixin
    from vllm_ascend_cache.adapters.scheduler.block_manager import BlockManagerMixin
    from vllm_ascend_cache.adapters.scheduler.cache_options import CacheOptionsMixin
    from vllm_ascend_cache.adapters.scheduler.checkpoints import CheckpointsMixin
    from vllm_ascend_cache.adapters.scheduler.encoder_keys import EncoderKeysMixin
    from vllm_ascend_cache.adapters.scheduler.lora import LoRAKeysMixin
    from vllm_ascend_cache.adapters.scheduler.oversized import OversizedRequestsMixin
    from vllm_ascend_cache.adapters.scheduler.parking import OldParkingMixin, ParkingMixin
    from vllm_ascend_cache.adapters.v0_23.restores import RestoreFixesBefore030, RestoreFixesBefore035
    from vllm_ascend_cache.adapters.v0_23.scheduler import FixesBefore030, FixesBefore035
    from vllm_ascend_cache.adapters.v0_30.scheduler import DraftPaddingFix, StandaloneFix

    is_0_23, is_before_0_35 = compat.is_before("0.30"), compat.is_before("0.35")
    mixins = {
        EventsMixin: True,
        TieredScheduler: has_tiers,
        CacheOptionsMixin: True,
        CheckpointsMixin: True,
        RestoreFixesBefore030: has_tiers and is_0_23,
        RestoreFixesBefore035: has_tiers and is_before_0_35,
        StandaloneFix: has_tiers and is_before_0_35 and not is_0_23,
        LoRAKeysMixin: True,
        EncoderKeysMixin: True,
        OldParkingMixin if is_before_0_35 else ParkingMixin: True,
        FixesBefore030 if is_0_23 else DraftPaddingFix: True,
        FixesBefore035: is_before_0_35,
        OversizedRequestsMixin: True,
        BlockManagerMixin: True,
    }
    return tuple(mixin for mixin, applies in mixins.items() if applies)


def _is_upstream(scheduler_cls: str | type | None) -> bool:
    if scheduler_cls is None:
        return True
    name = scheduler_cls if isinstance(scheduler_cls, str) else scheduler_cls.__module__
    return name.partition(".")[0] in ("vllm", "vllm_ascend")
