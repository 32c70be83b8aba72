"""How long a 310P would take for a step and for a restore. This is a model: nothing here was measured on a card."""

from dataclasses import dataclass, replace

from rigs.simulation.worker import LateTransfers
from vllm_ascend_cache.kv_offload.worker import copier
from vllm_ascend_cache.kv_offload.worker.transfers import LOAD_SECONDS_PER_STEP

STEP_SECONDS = 0.055
EMPTY_STEP_SECONDS = 0.001
MEMORY_BYTES_PER_SECOND = 204e9
COPY_BYTES_PER_SECOND = 10 * 2**30
COPY_CALL_SECONDS = 15e-6
MOST_BLOCKS_IN_A_COPY = 64


@dataclass(frozen=True)
class Chip:
    layout: str
    block_size: int
    num_blocks: int
    longest_prompt: int
    num_ranks: int
    # Of all ranks together.
    kv_bytes_per_token: int
    num_kv_tensors: int
    token_seconds: float
    # For one prompt token and one token of its context.
    attention_seconds: float

    @property
    def block_bytes(self) -> int:
        return self.block_size * self.kv_bytes_per_token

    @property
    def block_copy_seconds(self) -> float:
        """Within the device. Each is read and written in the attention tensors, and in as many of states."""
        seconds = 2 * self.block_bytes / self.num_ranks / MEMORY_BYTES_PER_SECOND
        return 2 * (seconds + self.num_kv_tensors * COPY_CALL_SECONDS)

    def with_pool(self, factor: float) -> "Chip":
        return replace(self, num_blocks=int(self.num_blocks * self.block_size * factor) // self.block_size)

    def prefill_seconds(self, start: int, end: int) -> float:
        return (end - start) * (self.token_seconds + self.attention_seconds * (start + end) / 2)

    def read_seconds(self, num_tokens: float) -> float:
        """A step reads the KV of each of its requests once."""
        return num_tokens * self.kv_bytes_per_token / self.num_ranks / MEMORY_BYTES_PER_SECOND

    def decode_seconds(self, num_tokens: int) -> float:
        return self.token_seconds + self.read_seconds(num_tokens)

    def load_seconds(self, pairs: list[copier.Pair]) -> float:
        num_calls = self.num_kv_tensors * len(list(copier._runs(pairs, MOST_BLOCKS_IN_A_COPY)))
        return len(pairs) * self.block_bytes / self.num_ranks / COPY_BYTES_PER_SECOND + num_calls * COPY_CALL_SECONDS


CHIPS = {
    # Qwen3-8B on one chip, with 11 GiB of KV. It computes a prompt of 8K at 1,200 tokens/s, and one of 45K at 750.
    "dense": Chip("dense", 128, 640, 65_536, 1, 147_456, 72, token_seconds=0.72e-3, attention_seconds=2.7e-8),
    # Qwen3.5-27B on four chips, with 20 GiB. It computes a short prompt at 590 tokens/s, and one of 100K at 450.
    "hybrid": Chip("hybrid", 1024, 320, 200_000, 4, 65_536, 32, token_seconds=1.69e-3, attention_seconds=1.04e-8),
}


class TimedTransfers(LateTransfers):
    """As in a worker, loads get a fixed time in each step, the shortest first. Stores run beside the steps."""

    def __init__(self, chip: Chip, *args) -> None:
        super().__init__(*args)
        # The time that loads have added to the current step.
        self.seconds = 0.0
        self._chip = chip
        self._seconds_left: dict[int, float] = {}

    def load(self, job, pairs) -> None:
        super().load(job, pairs)
        self._seconds_left[job] = self._chip.load_seconds(pairs)

    def advance_loads(self) -> None:
        left = self._seconds_left
        for job in sorted(left, key=left.__getitem__):
            share = max(0.0, min(left[job], LOAD_SECONDS_PER_STEP - self.seconds))
            left[job] -= share
            self.seconds += share
        self.wait([job for job in self.jobs if left.get(job, 0.0) <= 1e-9])

    def wait(self, jobs) -> None:
        for job in jobs:
            self.seconds += self._seconds_left.pop(job, 0.0)
        super().wait(jobs)
