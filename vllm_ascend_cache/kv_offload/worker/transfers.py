"""When a worker copies: stores on a thread of their own, and loads between steps."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from math import inf
from typing import NamedTuple

import torch

from vllm_ascend_cache.kv_offload.region import Region
from vllm_ascend_cache.kv_offload.worker.copier import Copier, Copy, KVTensors, Pair

# About one decode step, which is how long a restore delays each step of the other requests.
LOAD_SECONDS_PER_STEP = 0.05


class Finished(NamedTuple):
    job: int
    is_store: bool
    num_bytes: int
    seconds: float


@dataclass
class _Load:
    copies: Iterator[Copy]
    num_bytes: int
    seconds: float = 0.0


class Transfers:
    """Call from the worker's own thread only.

    A load never runs beside an operator: one that writes a slice of a FRACTAL_NZ tensor rewrites all of it, and
    would undo the load. A store can, since such a rewrite leaves the other blocks' bytes as they were.
    """

    def __init__(self, tensors: KVTensors, region: Region) -> None:
        self._npu = import_module("torch_npu").npu
        self._copier = Copier(tensors, region)
        self._group_bytes = region.layout.group_bytes
        device: torch.device = tensors.groups[0][0].device
        # A thread has no ACL context until it has set a device.
        self._thread = ThreadPoolExecutor(1, "kv-store", self._npu.set_device, (device,))
        self._stores: dict[int, Future[Finished]] = {}
        self._loads: dict[int, _Load] = {}
        self._loaded: list[Finished] = []

    def store(self, job: int, pairs: Sequence[Pair]) -> None:
        """The operators that fill the blocks must have been launched on the current stream, or have finished."""
        computed = self._npu.Event()
        computed.record()
        self._stores[job] = self._thread.submit(self._store, job, pairs, computed.synchronize)

    def load(self, job: int, pairs: Sequence[Pair]) -> None:
        self._loads[job] = _Load(self._copier.plan(pairs), self._size(pairs))

    def advance_loads(self, seconds: float = LOAD_SECONDS_PER_STEP) -> None:
        """The shortest first, so that a long restore does not hold up short ones."""
        if not self._loads:
            return
        self._npu.synchronize()
        deadline = time.perf_counter() + seconds
        for job, load in sorted(self._loads.items(), key=lambda item: item[1].num_bytes):
            started = time.perf_counter()
            for copy in load.copies:
                self._copier.to_device((copy,))
                if (now := time.perf_counter()) > deadline:
                    load.seconds += now - started
                    return
            self._loaded.append(Finished(job, False, load.num_bytes, load.seconds + time.perf_counter() - started))
            del self._loads[job]

    def wait(self, jobs: Collection[int]) -> None:
        for job in self._stores.keys() & jobs:
            self._stores[job].result()
        if self._loads.keys() & jobs:
            self.advance_loads(inf)

    def take_finished(self) -> list[Finished]:
        """Raises CopyError if the device failed a copy."""
        finished, self._loaded = self._loaded, []
        return finished + [self._stores.pop(job).result() for job, one in list(self._stores.items()) if one.done()]

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _store(self, job: int, pairs: Sequence[Pair], wait_until_computed: Callable[[], None]) -> Finished:
        wait_until_computed()
        started = time.perf_counter()
        self._copier.to_host(self._copier.plan(pairs))
        return Finished(job, True, self._size(pairs), time.perf_counter() - started)

    def _size(self, pairs: Sequence[Pair]) -> int:
        return sum(self._group_bytes[pair.group] for pair in pairs)
