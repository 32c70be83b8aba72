"""What the fixes of rotary embeddings share."""

from collections.abc import Callable

from torch import nn
from vllm.model_executor.custom_op import CustomOp
from vllm_ascend._310p.ops.rotary_embedding import AscendRotaryEmbedding310
from vllm_ascend.ops import rotary_embedding as stock

from vllm_ascend_cache.upstream import patches


def reads_the_shared_table(layer: nn.Module) -> bool:
    """For these sizes, stock ignores a layer's own table. It uses rows of one that the runner looks up in each step."""
    if not isinstance(layer, AscendRotaryEmbedding310):
        return False
    return bool(layer.head_size == layer.rotary_dim == 128 or layer.head_size > layer.rotary_dim == 64)


def has_a_shared_table() -> bool:
    """A vision model has none, unless it has M-RoPE, which keeps another."""
    return stock._cos is not None


def replace_forward(layer: CustomOp, forward: Callable[..., object]) -> None:
    """A layer that runs vLLM's plain PyTorch is right, and is left so."""
    if layer._forward_method != layer.forward_native:
        patches.replace(layer, "_forward_method", forward)
