"""The copies between the device and the host that some rank has yet to finish."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from vllm.v1.core.kv_cache_utils import KVCacheBlock

from vllm_ascend_cache.adapters.connector.messages import FinishedJobs, StepCopies
from vllm_ascend_cache.kv_offload.worker.copier import Pair


@dataclass
class _Job:
    on_finished: Callable[[], None]
    num_ranks_left: int
    # For a store: each block, with the hash object that it had. vLLM replaces that before it reuses the block.
    sources: Sequence[tuple[KVCacheBlock, object]]


class CopyJobs:
    """A job goes to the workers with the next call of `take`."""

    def __init__(self, num_ranks: int) -> None:
        self._num_ranks = num_ranks
        self._ids = itertools.count()
        self._jobs: dict[int, _Job] = {}
        self._next = StepCopies()

    def __len__(self) -> int:
        return len(self._jobs)

    def load(self, request_id: str, pairs: list[Pair], on_finished: Callable[[], None]) -> None:
        self._next.loads[self._add(on_finished, ())] = request_id, pairs

    def store(self, blocks: Iterable[KVCacheBlock], pairs: list[Pair], on_finished: Callable[[], None]) -> None:
        """The steps that have been taken so far must fill `blocks`, and the prefix cache must hold them."""
        self._next.stores[self._add(on_finished, [(block, block.block_hash) for block in blocks])] = pairs

    def finish_before_next_step(self) -> None:
        """For when a request is about to lose the blocks that a load is filling."""
        self._next.to_finish_first.update(self._jobs)

    def take(self) -> StepCopies:
        """Call once the step has its blocks."""
        copies, self._next = self._next, StepCopies()
        for job_id, job in self._jobs.items():
            if any(block.block_hash is not before for block, before in job.sources):
                copies.to_finish_first.add(job_id)
        return copies

    def finish(self, finished: FinishedJobs) -> None:
        for job_id, num_ranks in finished.num_ranks.items():
            job = self._jobs[job_id]
            job.num_ranks_left -= num_ranks
            if not job.num_ranks_left:
                del self._jobs[job_id]
                job.on_finished()

    def _add(self, on_finished: Callable[[], None], sources: Sequence[tuple[KVCacheBlock, object]]) -> int:
        job_id = next(self._ids)
        self._jobs[job_id] = _Job(on_finished, self._num_ranks, sources)
        return job_id
