"""A token with no adapter has the index -1, which LoRA operators before 0.35 take for the last adapter's."""

from typing import Any

import torch
from vllm.lora.ops import torch_ops
from vllm.lora.ops.torch_ops import lora_ops

from vllm_ascend_cache.upstream import patches


def keep_base_model_tokens_apart() -> None:
    """Call before the model loads. Every other operator calls these, or works on what they return."""
    for module in (lora_ops, torch_ops):
        for name in ("bgmv_shrink", "bgmv_expand"):
            patches.wrap(module, name, _adding_nothing_to_base_tokens)


def _adding_nothing_to_base_tokens(operator: patches.Function) -> patches.Function:
    def masked(
        inputs: torch.Tensor, weights: torch.Tensor, output: torch.Tensor, indices: torch.Tensor, *args: Any, **kw: Any
    ) -> None:
        operator(inputs.masked_fill(indices.unsqueeze(1) < 0, 0), weights, output, indices, *args, **kw)

    return masked
