"""How much of a chip's memory the KV cache gets."""

from typing import NamedTuple

from vllm_ascend_cache.common.sizes import gib
from vllm_ascend_cache.settings import SettingError, variable


class Memory(NamedTuple):
    """In bytes, once the weights and the largest step are paid for."""

    # Within --gpu-memory-utilization.
    allowed: int
    free: int
    # For each byte of KV, this much more is needed while a step converts a whole tensor.
    scratch_share: float = 0.0

    def most_kv(self, room: int) -> int:
        return max(0, int(room / (1 + self.scratch_share)))


def as_asked(num_bytes: int, memory: Memory) -> int:
    """As on a GPU, the flag overrides --gpu-memory-utilization."""
    if not 0 < num_bytes <= memory.most_kv(memory.free):
        most = memory.most_kv(memory.free)
        raise SettingError(
            f"--kv-cache-memory-bytes {num_bytes} ({gib(num_bytes)}) does not fit: beside the weights and the largest "
            f"step, this chip has room for {most} ({gib(most)}). Leave some of that for operators' workspace."
        )
    return num_bytes


def all_but(margin: int, memory: Memory) -> int:
    if margin >= memory.allowed:
        raise SettingError(
            f"{variable('kv_margin')} of {gib(margin)} leaves no room for the KV cache: beside the weights and the "
            f"largest step, --gpu-memory-utilization allows {gib(max(0, memory.allowed))}."
        )
    return memory.most_kv(memory.allowed - margin)
