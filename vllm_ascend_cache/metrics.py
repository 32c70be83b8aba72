"""Our Prometheus metrics, and their way from the engine's processes to the one that serves them.

vLLM's own statistics have no field for a plugin. So the front end holds a page of anonymous
shared memory, the engine and its workers write numbers into it, and a scrape reads them. The
page has no name in any file system, so a crash leaves nothing behind. Several API servers read
only the directory that vLLM gives to prometheus_client, so there the numbers are written too.
"""

import logging
import mmap
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from prometheus_client import Metric
from prometheus_client.registry import Collector
from prometheus_client.values import MultiProcessValue

logger = logging.getLogger("vllm.ascend_cache")


class Series(NamedTuple):
    name: str
    kind: Literal["counter", "gauge"]
    help: str
    label: tuple[str, str] | None = None

    @property
    def sample_name(self) -> str:
        return f"{self.name}_total" if self.kind == "counter" else self.name

    def labels(self, model_name: str, engine: int) -> dict[str, str]:
        return {"model_name": model_name, "engine": str(engine), **dict([self.label] if self.label else [])}


class BlockStats(NamedTuple):
    """One value for each of `BLOCK_SERIES`."""

    slots: int
    free: int
    cached: int
    running: int
    reserved: int
    held_by_priority: int
    deferred_for_slots: int
    deferred_for_blocks: int
    deferred_for_reserve: int
    evicted: int
    asked_again: int

    def summary(self, slots_used: int) -> str:
        return (
            f"Slots: {slots_used}/{self.slots}, "
            f"Blocks: {self.running} running, {self.cached} cached, {self.free} free "
            f"({self.reserved} reserved, {self.held_by_priority} held by priority), "
            f"Deferred: {self.deferred_for_slots} for slots, {self.deferred_for_blocks} for blocks, "
            f"{self.deferred_for_reserve} for the reserve, "
            f"Evicted: {self.evicted} ({self.asked_again} asked for again)"
        )


BLOCK_SERIES = (
    Series("vllm:num_request_slots", "gauge", "Number of requests that can run at once."),
    *(
        Series("vllm:kv_cache_blocks", "gauge", "Device blocks by state. They add up to the pool.", ("state", state))
        for state in ("free", "cached", "running")
    ),
    Series("vllm:kv_cache_reserved_blocks", "gauge", "Free or cached blocks promised to started requests."),
    Series("vllm:kv_cache_priority_blocks", "gauge", "Cached or running blocks under a live cache_priority."),
    *(
        Series("vllm:admissions_deferred", "counter", "Requests whose turn came and had to wait.", ("reason", reason))
        for reason in ("slots", "blocks", "reserve")
    ),
    Series("vllm:kv_cache_evictions", "counter", "Cached blocks evicted from the device."),
    Series("vllm:kv_cache_evictions_asked_again", "counter", "Evicted blocks that a later request needed."),
)
INVALID_ROWS = Series("vllm:sampler_invalid_rows", "counter", "Rows of logits that held no token to draw.")

# A page has one row of these for each engine. A cell holds its value plus one, so that 0 means never written.
SERIES = (*BLOCK_SERIES, INVALID_ROWS)
_CELL_BYTES = 8


class PageAddress(NamedTuple):
    path: str
    # Process and descriptor numbers are reused, and mean something else on another host. This is not.
    name: str


class Page:
    """The reading side, in the front end."""

    def __init__(self, model_name: str, num_engines: int) -> None:
        name = f"vllm-ascend-cache-{secrets.token_hex(8)}"
        self._model_name = model_name
        self._size = num_engines * len(SERIES) * _CELL_BYTES
        self._fd = os.memfd_create(name)
        os.fchmod(self._fd, 0o600)
        os.ftruncate(self._fd, self._size)
        self._cells = memoryview(mmap.mmap(self._fd, self._size)).cast("q")
        self.address = PageAddress(f"/proc/{os.getpid()}/fd/{self._fd}", name)

    def read(self) -> Iterator[tuple[Series, dict[str, str], int]]:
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

    def __init__(self, series: Sequence[Series], address: PageAddress | None, model_name: str, engine: int) -> None:
        self._indexes = [engine * len(SERIES) + SERIES.index(one) for one in series]
        self._values: Sequence[int | None] = [None] * len(series)
        self._cells = _open_page(address, max(self._indexes) + 1) if address else None
        self._shared = []
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            # Not Gauge and Counter: they choose their storage on import, which in a forked engine was too early.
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

    def publish(self, values: Sequence[int]) -> None:
        """Set each series to its value. A counter's value is its total."""
        for position, (value, before) in enumerate(zip(values, self._values, strict=True)):
            if value != before:
                if self._cells is not None:
                    self._cells[self._indexes[position]] = value + 1
                if self._shared:
                    self._shared[position].set(value, time.time())
        self._values = values


def _open_page(address: PageAddress, num_cells: int) -> memoryview | None:
    try:
        # O_PATH pins whatever is there without opening it, so the file that is checked is the one that is mapped.
        pinned = os.open(address.path, os.O_PATH)
    except OSError:
        return None
    try:
        path = f"/proc/self/fd/{pinned}"
        if address.name not in os.readlink(path):
            return None
        with open(path, "r+b") as file:
            return memoryview(mmap.mmap(file.fileno(), num_cells * _CELL_BYTES)).cast("q")
    except (OSError, ValueError):
        return None
    finally:
        os.close(pinned)
