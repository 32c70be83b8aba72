"""How much of a chip's memory the KV cache gets. All figures are bytes."""

from typing import NamedTuple

from vllm_ascend_cache.common.sizes import gib
from vllm_ascend_cache.settings import SettingError, variable

LEAST_MARGIN = 2 << 30


class Use(NamedTuple):
    """What one part of a step takes."""

    peak: int
    # From then on, inside PyTorch and outside it.
    kept: int


class Step(NamedTuple):
    """The worst step. The first three follow each other, so they use the same memory."""

    forward: int
    sampler: int = 0
    prompt_logprobs: int = 0
    kept: int = 0
    graphs: int = 0

    @property
    def total(self) -> int:
        return max(self.forward, self.sampler, self.prompt_logprobs) + self.kept + self.graphs


class Memory(NamedTuple):
    """Once the weights are paid for."""

    # Within --gpu-memory-utilization.
    allowed: int
    free: int
    # For each byte of KV, this much more is needed while a step converts a whole tensor.
    scratch_share: float = 0.0

    def most_kv(self, room: int, num_conversions: int = 1) -> int:
        return max(0, int(room / (1 + num_conversions * self.scratch_share)))


def by_default(memory: Memory, step: Step) -> int:
    """The margin is the worst step again, its conversion included, and at least `LEAST_MARGIN`."""
    return min(
        memory.most_kv(memory.allowed - 2 * step.total, num_conversions=2),
        memory.most_kv(memory.allowed - step.total - LEAST_MARGIN),
    )


def as_asked(num_bytes: int, memory: Memory, step: Step) -> int:
    """As on a GPU, the flag overrides --gpu-memory-utilization, and need not leave room for prompt logprobs."""
    most = memory.most_kv(memory.free - step._replace(prompt_logprobs=0).total)
    if not 0 < num_bytes <= most:
        raise SettingError(
            f"--kv-cache-memory-bytes {num_bytes} ({gib(num_bytes)}) does not fit: beside the weights and the largest "
            f"step, this chip has room for {most} ({gib(most)}). Leave some of that as a margin."
        )
    return num_bytes


def all_but(margin: int, memory: Memory, step: Step) -> int:
    room = memory.allowed - step.total
    if margin >= room:
        raise SettingError(
            f"{variable('kv_margin')} of {gib(margin)} leaves no room for the KV cache: beside the weights and the "
            f"largest step, --gpu-memory-utilization allows {gib(max(0, room))}."
        )
    return memory.most_kv(room - margin)
