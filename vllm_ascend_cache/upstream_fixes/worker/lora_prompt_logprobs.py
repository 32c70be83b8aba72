"""With LoRA, prompt logprobs are wrong or end the engine.

Stock knows the adapters of the sampled rows only, and reads past them.

Lines: all.
Report: https://github.com/vllm-project/vllm/issues/51594
"""

from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

import torch
from vllm.lora.layers import LogitsProcessorWithLoRA
from vllm.lora.punica_wrapper import PunicaWrapperBase

from vllm_ascend_cache.upstream import patches
from vllm_ascend_cache.upstream.patches import Function, overridden

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


def install_in_v1(runner: "GPUModelRunner") -> None:
    if runner.lora_config:
        patches.wrap(runner, "_get_prompt_logprobs_dict", _with_adapters_by_token(runner.get_model(), 0))


def install_in_v2(runner: "GPUModelRunner") -> None:
    if runner.lora_config and not runner.is_pooling_model:
        for name in ("compute_prompt_logprobs", "compute_prompt_token_id_logprobs"):
            patches.wrap(runner.prompt_logprobs_worker, name, _with_adapters_by_token(runner.get_model(), 1))


def _with_adapters_by_token(model: torch.nn.Module, position: int) -> Function:
    """For a function that takes the step's hidden states at `position`, and computes logits for slices of them."""
    wrappers = {layer.punica_wrapper for layer in model.modules() if isinstance(layer, LogitsProcessorWithLoRA)}

    def call(function: Function, *args: torch.Tensor) -> object:
        with ExitStack() as stack:
            for punica in wrappers:
                stack.enter_context(overridden(punica, "add_lora_logits", _by_token(punica, args[position])))
            return function(*args)

    return lambda function: partial(call, function)


def _by_token(punica: PunicaWrapperBase, hidden_states: torch.Tensor) -> Function:
    add: Function = punica.add_lora_logits

    def add_lora_logits(logits: torch.Tensor, part: torch.Tensor, *args: object, **kwargs: object) -> object:
        first = (part.storage_offset() - hidden_states.storage_offset()) // hidden_states.stride(0)
        with overridden(punica, "_sampler_indices", punica.token_lora_indices[first : first + len(part)]):
            return add(logits, part, *args, **kwargs)

    return add_lora_logits
