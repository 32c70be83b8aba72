"""Chooses the scheduler class: ours, over the upstream fixes, over vLLM's or vllm-ascend's own choice."""

import os
from pathlib import Path

from typing_extensions import override
from vllm.config import SchedulerConfig, VllmConfig

from vllm_ascend_cache import settings
from vllm_ascend_cache.adapters import metrics
from vllm_ascend_cache.upstream import compat, our_config, patches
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


def configure(vllm_config: VllmConfig) -> tuple[list[str], list[str]]:
    """Install the block manager in a finished configuration. Returns phrases for what is active, and what is idle."""
    metrics.export(vllm_config)
    our_config.share_weight_versions(vllm_config)
    if obstacle := _install(vllm_config.scheduler_config, our_config.has_our_connector(vllm_config)):
        return [], [f"decode reserve, retention, block metrics and keys for LoRA contents ({obstacle})"]

    if vllm_config.model_config.is_hybrid:
        compat.cache_every_state(vllm_config.cache_config)
    options = settings.current()
    active: list[str] = []
    idle: list[str] = []
    if our_config.is_prefill_instance(vllm_config):
        idle.append("decode reserve (not on a prefill instance)")
    elif options.decode_reserve == 0:
        idle.append(f"decode reserve (needs {settings.variable('decode_reserve')} above 0)")
    elif options.decode_reserve is None and not vllm_config.scheduler_config.scheduler_reserve_full_isl:
        idle.append("decode reserve (needs --scheduler-reserve-full-isl)")
    else:
        active.append("decode reserve")

    caching = [f"retention ({options.retention_policy})"]
    if options.trace_file:
        _check_trace_file(options.trace_file)
        caching.append("trace recording")
    if vllm_config.cache_config.enable_prefix_caching:
        active += caching
    else:
        idle += [f"{feature.partition(' (')[0]} (needs --enable-prefix-caching)" for feature in caching]
    return active, idle


def _install(config: SchedulerConfig, has_tiers: bool) -> str | None:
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


def _check_trace_file(path: Path) -> None:
    """Catch the usual mistakes now: the engine opens the file only after the model has loaded."""
    if os.path.isdir(path) or not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
        raise settings.SettingError(
            f"{settings.variable('trace_file')}={str(path)!r} is not allowed: use a file in a writable directory."
        )
