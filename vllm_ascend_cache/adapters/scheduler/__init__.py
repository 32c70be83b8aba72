"""The block manager: admission, retention and their metrics, added to the scheduler that vllm-ascend chose."""

from __future__ import annotations

import logging
import os
from typing import TYPE_CHECKING

from vllm_ascend_cache import settings
from vllm_ascend_cache.common import cache_use
from vllm_ascend_cache.eviction import request_priority

if TYPE_CHECKING:
    from pathlib import Path

    from vllm import PoolingParams, SamplingParams
    from vllm.config import VllmConfig
    from vllm.v1.request import Request

logger = logging.getLogger("vllm.ascend_cache")


def configure(vllm_config: VllmConfig, has_tiers: bool = False) -> tuple[list[str], list[str]]:
    """Install the block manager in a finished configuration. Returns phrases for what is active, and what is idle."""
    from vllm_ascend_cache.adapters import compat, metrics, weights
    from vllm_ascend_cache.adapters.scheduler import selection

    metrics.export(vllm_config)
    weights.share_versions(vllm_config)
    if obstacle := selection.install(vllm_config.scheduler_config, has_tiers):
        return [], [f"decode reserve, retention, block metrics and keys for LoRA contents ({obstacle})"]

    if vllm_config.model_config.is_hybrid:
        compat.cache_every_state(vllm_config.cache_config)
    options = settings.current()
    active: list[str] = []
    idle: list[str] = []
    if is_prefill_instance(vllm_config):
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


def check_request(params: SamplingParams | PoolingParams) -> None:
    """Raise ValueError, naming the option, for a bad cache option."""
    from vllm import SamplingParams

    if isinstance(params, SamplingParams):
        request_priority.parse(params.extra_args)
        cache_use.parse(params.extra_args)


def cache_use_of(request: Request) -> cache_use.CacheUse:
    return cache_use.of(request.sampling_params and request.sampling_params.extra_args)


def priority_of(request: Request, options: settings.Settings) -> tuple[int, float]:
    """Its priority and for how many seconds, within the operator's limits."""
    params = request.sampling_params
    try:
        return request_priority.parse(params and params.extra_args).limited_to(options.max_priority, options.max_ttl)
    except ValueError as error:
        # Only a client that bypasses vLLM's input processor gets this far.
        logger.warning("Request %r gets no cache priority: %s", request.request_id, error)
        return 0, 0


def is_prefill_instance(vllm_config: VllmConfig) -> bool:
    return vllm_config.kv_transfer_config is not None and vllm_config.kv_transfer_config.kv_role == "kv_producer"


def _check_trace_file(path: Path) -> None:
    """Catch the usual mistakes now: the engine opens the file only after the model has loaded."""
    if os.path.isdir(path) or not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
        raise settings.SettingError(
            f"{settings.variable('trace_file')}={str(path)!r} is not allowed: use a file in a writable directory."
        )
