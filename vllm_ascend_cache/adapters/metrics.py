"""Ties our metrics to one vLLM configuration."""

import weakref
from collections.abc import Callable, Sequence
from functools import cache

from prometheus_client import REGISTRY
from vllm.config import VllmConfig

from vllm_ascend_cache.common.log import logger
from vllm_ascend_cache.metrics.publishing import Page, PageCollector, Publisher
from vllm_ascend_cache.metrics.series import INVALID_ROWS, Series

# An attribute of the observability config. It is pickled to every process, and is part of no cache's hash.
_ADDRESS = "ascend_cache_metrics_page"


def export(vllm_config: VllmConfig) -> None:
    """Serve, from this process, what the engines started with `vllm_config` publish, for as long as it lives."""
    config = vllm_config.observability_config
    if hasattr(config, _ADDRESS):
        return
    try:
        page = Page(_model_name(vllm_config), vllm_config.parallel_config.data_parallel_size)
    except OSError as error:  # Some sandboxes refuse memfd_create.
        logger.warning("vllm-ascend-cache's metrics are off, for lack of anonymous shared memory: %s", error)
        return
    setattr(config, _ADDRESS, page.address)
    _collector().pages.append(page)
    weakref.finalize(config, _withdraw, page)


def publisher(vllm_config: VllmConfig, series: Sequence[Series]) -> Publisher:
    address = getattr(vllm_config.observability_config, _ADDRESS, None)
    return Publisher(series, address, _model_name(vllm_config), vllm_config.parallel_config.data_parallel_index)


def invalid_rows_reporter(vllm_config: VllmConfig) -> Callable[[int], None]:
    """A function that adds to `vllm:sampler_invalid_rows`. Make one for each engine, in one of its workers."""
    counter = publisher(vllm_config, [INVALID_ROWS])
    total = 0

    def report(num_rows: int) -> None:
        nonlocal total
        total += num_rows
        counter.publish((total,))

    report(0)
    return report


@cache
def _collector() -> PageCollector:
    collector = PageCollector()
    REGISTRY.register(collector)
    return collector


def _withdraw(page: Page) -> None:
    _collector().pages.remove(page)
    page.close()


def _model_name(vllm_config: VllmConfig) -> str:
    return str(vllm_config.model_config.served_model_name)
