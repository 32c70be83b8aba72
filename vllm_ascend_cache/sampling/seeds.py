"""Seeds for the requests that come without one."""

import hashlib

from vllm_ascend_cache.common.log import logger


def as_int64(seed: int) -> int:
    """The same 64 bits, in the range that vLLM's HTTP API and device buffers accept."""
    return (seed + 2**63) % 2**64 - 2**63


class SeedSource:
    """Numbers the requests as they first reach the worker, which every rank sees in the same order.

    Request ids would not do: they are random, and a script that sets the engine's seed expects the same run twice.
    """

    def __init__(self, engine_seed: int, engine_index: int) -> None:
        self._engine = f"{engine_seed}/{engine_index}"
        self._issued = 0
        self._seeds: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._seeds)

    def seed_for(self, request_id: str) -> int:
        """The same seed until `forget`, so that a preempted request resumes its own stream."""
        if request_id not in self._seeds:
            digest = hashlib.sha256(f"{self._engine}/{self._issued}".encode()).digest()
            self._issued += 1
            self._seeds[request_id] = int.from_bytes(digest[:8], "little", signed=True)
            logger.debug("Request %r was given seed %d.", request_id, self._seeds[request_id])
        return self._seeds[request_id]

    def forget(self, request_id: str) -> None:
        self._seeds.pop(request_id, None)
