"""How numbers get from the engine's processes to the one that serves them.

vLLM's own statistics have no field for a plugin. So the front end holds a page of anonymous
shared memory, the engine and its workers write numbers into it, and a scrape reads them.
Several API servers read only the directory that vLLM gives to prometheus_client, so there the
numbers are written too.
"""

import os
import secrets
import time
from collections.abc import Iterator, Sequence

from prometheus_client import Metric
from prometheus_client.registry import Collector
from prometheus_client.values import MultiProcessValue

from vllm_ascend_cache.common import shared_memory
from vllm_ascend_cache.common.log import logger
from vllm_ascend_cache.metrics.series import SERIES, Series

_CELL_BYTES = 8


class Page:
    """The reading side, in the front end."""

    def __init__(self, model_name: str, num_engines: int) -> None:
        self._model_name = model_name
        self._fd, self.address = shared_memory.create(num_engines * len(SERIES) * _CELL_BYTES)
        self._cells = memoryview(shared_memory.attach(self.address)).cast("d")

    def read(self) -> Iterator[tuple[Series, dict[str, str], float]]:
        for index, cell in enumerate(self._cells):
            if cell:
                engine, column = divmod(index, len(SERIES))
                yield SERIES[column], SERIES[column].labels(self._model_name, engine), cell - 1

    def close(self) -> None:
        os.close(self._fd)


class PageCollector(Collector):
    """Serves this process's pages. Where two have the same labels, the newer one wins, as with vLLM's metrics."""

    def __init__(self) -> None:
        self.pages: list[Page] = []

    def collect(self) -> list[Metric]:
        newest = {
            (series, *labels.values()): (series, labels, value)
            for page in tuple(self.pages)
            for series, labels, value in page.read()
        }
        families: dict[str, Metric] = {}
        for series, labels, value in newest.values():
            family = families.setdefault(series.name, Metric(series.name, series.help, series.kind))
            family.add_sample(series.sample_name, labels, value)
        return list(families.values())


class Publisher:
    """The writing side. Each series of each engine must have only one."""

    def __init__(
        self, series: Sequence[Series], address: shared_memory.Address | None, model_name: str, engine: int
    ) -> None:
        self._indexes = [engine * len(SERIES) + SERIES.index(one) for one in series]
        self._values: Sequence[float | None] = [None] * len(series)
        self._cells = _open_page(address) if address else None
        self._shared = []
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            # Gauge and Counter will not do: they choose their storage on import, too early in a forked engine.
            writer = f"{os.getpid()}-{secrets.token_hex(4)}"
            shared_value = MultiProcessValue(lambda: writer)
            for one in series:
                names, values = zip(*one.labels(model_name, engine).items(), strict=True)
                mode = "mostrecent" if one.kind == "gauge" else ""
                self._shared.append(shared_value(one.kind, one.name, one.sample_name, names, values, one.help, mode))
        elif address and self._cells is None:
            logger.warning(
                "Engine %d cannot reach the front end's memory at %s, so vllm-ascend-cache's metrics will lack it.",
                engine,
                address.path,
            )

    def publish(self, values: Sequence[float]) -> None:
        """Set each series to its value. A counter's value is its total."""
        for position, (value, before) in enumerate(zip(values, self._values, strict=True)):
            if value != before:
                if self._cells is not None:
                    self._cells[self._indexes[position]] = value + 1
                if self._shared:
                    self._shared[position].set(value, time.time())
        self._values = values


def _open_page(address: shared_memory.Address) -> "memoryview[float] | None":
    try:
        return memoryview(shared_memory.attach(address)).cast("d")
    except (OSError, ValueError):
        return None
