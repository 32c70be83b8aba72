"""Host noise as a pure function of a request's seed and an output position.

Users rely on this stream: any change to it changes the text that a seed gives.
"""

from collections.abc import Sequence

import numpy as np
import torch

from vllm_ascend_cache.sampling.rows import Row


class _Stream:
    """Philox4x64-10, keyed by all 64 bits of a seed. Each position owns a stretch of its counter.

    A `torch.Generator` on the CPU would keep 32 bits of the seed, and cannot jump.
    """

    def __init__(self, source: torch.Generator) -> None:
        self.source = source
        self._philox = np.random.Philox(key=source.initial_seed())
        self._start = self._philox.state

    def words(self, position: int, count: int) -> np.ndarray:
        self._start["state"]["counter"][1] = position
        self._philox.state = self._start
        return self._philox.random_raw((count + 1) // 2).astype("<u8", copy=False).view("<u4")[:count]


class GeneratorCache:
    """A CPU generator for each request, keyed by the identity of the request's device generator.

    An entry holds its device generator, so that no later one can have the same `id()`; torch 2.10 allows no weak
    reference to it. An entry has no memory of earlier draws, so losing one costs only the time to rebuild it.
    """

    def __init__(self) -> None:
        self._streams: dict[int, _Stream] = {}

    def __len__(self) -> int:
        return len(self._streams)

    def discard(self, generator: torch.Generator | None) -> None:
        """Call when the generator's request leaves the worker."""
        self._streams.pop(id(generator), None)

    def exponentials(self, rows: Sequence[Row], count: int) -> np.ndarray:
        """[rows, count] standard exponential variates, all within [1e-10, 23]."""
        words = np.zeros((len(rows), count), np.uint32)
        for index, row in enumerate(rows):
            if row.generator is not None and row.position >= 0:
                words[index] = self._stream(row.generator).words(row.position, count)
        # This uses float64, since an unlikely token wins only on a tiny variate, from a uniform close to 1.
        uniforms = words + 0.5
        uniforms *= 2.0**-32
        return np.negative(np.log(uniforms, out=uniforms), out=uniforms)

    def _stream(self, generator: torch.Generator) -> _Stream:
        stream = self._streams.get(id(generator))
        if stream is None:
            stream = self._streams[id(generator)] = _Stream(generator)
        return stream
