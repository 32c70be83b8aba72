"""The block manager: admission, retention and their metrics, added to the scheduler that vllm-ascend chose."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from vllm_ascend_cache import settings
from vllm_ascend_cache.upstream import our_config

if TYPE_CHECKING:
    from pathlib import Path

    from vllm.config import VllmConfig


def configure(vllm_config: VllmConfig, has_tiers: bool = False) -> tuple[list[str], list[str]]:
    """Install the block manager in a finished configuration. Returns phrases for what is active, and what is idle."""
    from vllm_ascend_cache.adapters import metrics
    from vllm_ascend_cache.adapters.scheduler import selection
    from vllm_ascend_cache.upstream import compat

    metrics.export(vllm_config)
    our_config.share_weight_versions(vllm_config)
    if obstacle := selection.install(vllm_config.scheduler_config, has_tiers):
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


def _check_trace_file(path: Path) -> None:
    """Catch the usual mistakes now: the engine opens the file only after the model has loaded."""
    if os.path.isdir(path) or not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
        raise settings.SettingError(
            f"{settings.variable('trace_file')}={str(path)!r} is not allowed: use a file in a writable directory."
        )
