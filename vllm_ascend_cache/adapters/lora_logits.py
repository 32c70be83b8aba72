"""Prompt logprobs with LoRA. Stock knows the adapters of the sampled rows only, and reads past them for a prompt's."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from vllm.lora.layers import LogitsProcessorWithLoRA
from vllm.lora.punica_wrapper import PunicaWrapperBase

from vllm_ascend_cache.upstream.patches import Function, overridden


@contextmanager
def adapters_by_token(model: torch.nn.Module, hidden_states: torch.Tensor) -> Iterator[None]:
    """Meanwhile, the logits of any slice of the step's `hidden_states` are those of each token's own adapter."""
    with ExitStack() as stack:
        for punica in _logits_wrappers(model):
            stack.enter_context(overridden(punica, "add_lora_logits", _by_token(punica, hidden_states)))
        yield


@cache
def _logits_wrappers(model: torch.nn.Module) -> set[PunicaWrapperBase]:
    return {layer.punica_wrapper for layer in model.modules() if isinstance(layer, LogitsProcessorWithLoRA)}


def _by_token(punica: PunicaWrapperBase, hidden_states: torch.Tensor) -> Function:
    add = punica.add_lora_logits

    def add_lora_logits(logits: torch.Tensor, part: torch.Tensor, *args: Any, **kwargs: Any) -> object:
        first = (part.storage_offset() - hidden_states.storage_offset()) // hidden_states.stride(0)
        with overridden(punica, "_sampler_indices", punica.token_lora_indices[first : first + len(part)]):
            return add(logits, part, *args, **kwargs)

    return add_lora_logits
