"""What an action takes of the device's memory."""

from collections.abc import Callable
from importlib import import_module

import torch

from vllm_ascend_cache.scheduling.kv_budget import Use


def measure(action: Callable[[], object]) -> Use:
    """What the action returns stands for what an engine would keep."""
    npu = import_module("torch_npu").npu
    npu.synchronize()
    npu.empty_cache()
    npu.reset_peak_memory_stats()
    allocated, reserved, free = npu.memory_allocated(), npu.memory_reserved(), npu.mem_get_info()[0]
    with torch.inference_mode():
        result = action()
    npu.synchronize()
    # Kernels and the vendor's libraries take memory that PyTorch does not see, and do not give it back.
    outside = max(0, free - npu.mem_get_info()[0] - (npu.memory_reserved() - reserved))
    use = Use(npu.max_memory_reserved() - reserved, max(0, npu.memory_allocated() - allocated) + outside)
    del result
    npu.empty_cache()
    return use
