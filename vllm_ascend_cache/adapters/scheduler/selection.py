"""Chooses the scheduler class: ours, over the upstream fixes, over vLLM's or vllm-ascend's own choice."""

from typing_extensions import override
from vllm.config import SchedulerConfig

from vllm_ascend_cache.upstream import patches
from vllm_ascend_cache.upstream_fixes import table


@patches.checked
class AscendCacheSchedulerConfig(SchedulerConfig):
    """Composes it at the moment that the engine core asks for it.

    Naming our class in `scheduler_cls` would not last: vllm-ascend writes that field each
    time a `VllmConfig` is rebuilt, which a worker does while it loads some models. It would
    also switch off vLLM's own choice between the sync and the async scheduler.
    """

    has_tiers = False

    @override
    def get_scheduler_cls(self) -> type:
        from vllm_ascend_cache.adapters.keys import block_hashes
        from vllm_ascend_cache.adapters.scheduler.scheduler import AscendCacheScheduler

        block_hashes.install()
        table.install(table.Place.ENGINE_CORE)
        chosen = super().get_scheduler_cls()
        if not _is_upstream(self.scheduler_cls):
            return chosen
        with_tiers = table.mixins(table.Place.SCHEDULER_WITH_TIERS) if self.has_tiers else ()
        return patches.with_mixins(chosen, AscendCacheScheduler, *with_tiers, *table.mixins(table.Place.SCHEDULER))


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


def _is_upstream(scheduler_cls: str | type | None) -> bool:
    if scheduler_cls is None:
        return True
    name = scheduler_cls if isinstance(scheduler_cls, str) else scheduler_cls.__module__
    return name.partition(".")[0] in ("vllm", "vllm_ascend")
