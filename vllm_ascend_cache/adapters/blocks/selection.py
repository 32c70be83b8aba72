"""Chooses the scheduler class: vLLM's or vllm-ascend's own choice, with our mixin."""

from vllm.config import SchedulerConfig


class AscendCacheSchedulerConfig(SchedulerConfig):
    """Adds the mixin at the moment that the engine core asks for the class.

    Naming our class in `scheduler_cls` would not last: vllm-ascend writes that field each
    time a `VllmConfig` is rebuilt, which a worker does while it loads some models. It would
    also switch off vLLM's own choice between the sync and the async scheduler.
    """

    def get_scheduler_cls(self) -> type:
        from vllm_ascend_cache.adapters.blocks.scheduler import with_block_manager

        chosen = super().get_scheduler_cls()
        return with_block_manager(chosen) if _is_upstream(self.scheduler_cls) else chosen


def install(config: SchedulerConfig) -> str | None:
    """Make `config` choose our scheduler, or return the reason why it is left alone."""
    if not _is_upstream(config.scheduler_cls):
        return "not with your own --scheduler-cls"
    if type(config) not in (SchedulerConfig, AscendCacheSchedulerConfig):
        return f"not with {type(config).__name__}"
    # In place, because vllm-ascend already holds references to this object.
    config.__class__ = AscendCacheSchedulerConfig
    return None


def _is_upstream(scheduler_cls: str | type | None) -> bool:
    if scheduler_cls is None:
        return True
    name = scheduler_cls if isinstance(scheduler_cls, str) else scheduler_cls.__module__
    return name.partition(".")[0] in ("vllm", "vllm_ascend")
