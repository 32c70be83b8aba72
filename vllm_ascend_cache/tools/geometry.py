"""A KV cache of Qwen3-8B's shape, for checks and timings with no model."""

from importlib import import_module

import torch

from vllm_ascend_cache.kv_offload.layout import SlotLayout
from vllm_ascend_cache.kv_offload.worker.copier import FRACTAL_NZ, KVTensors

LAYERS, HEADS, HEAD_SIZE, BLOCK_SIZE = 36, 8, 128, 128
_LANE_BYTES = HEADS * HEAD_SIZE * BLOCK_SIZE * 2
BLOCK_BYTES = 2 * LAYERS * _LANE_BYTES
LAYOUT = SlotLayout(BLOCK_SIZE, _LANE_BYTES, (BLOCK_BYTES,))


def attention(device: torch.device, num_blocks: int, layers: int = LAYERS) -> list[torch.Tensor]:
    """Allocated as vllm-ascend does."""
    shape = (num_blocks, HEADS * HEAD_SIZE // 16, BLOCK_SIZE, 16)
    allocate = import_module("torch_npu").empty_with_format
    return [allocate(size=shape, dtype=torch.float16, device=device, acl_format=FRACTAL_NZ) for _ in range(2 * layers)]


def hybrid(device: torch.device, num_blocks: int) -> KVTensors:
    """Two layers of attention, and a recurrent layer's two states in one buffer."""
    sizes = (3 * 4096, 16 * 128 * 128)
    buffer = torch.zeros(2 * num_blocks * sum(sizes), dtype=torch.int8, device=device)
    parts = buffer.split([2 * num_blocks * size for size in sizes])
    return KVTensors(
        [attention(device, num_blocks, 2), [one.view(torch.float16).view(num_blocks, -1) for one in parts]], num_blocks
    )
