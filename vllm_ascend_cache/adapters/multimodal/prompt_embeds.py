"""Makes `prompt_embeds` work in a worker. An embedded position has no token, so no penalty applies to one."""

from typing import Any

import numpy as np
import torch

from vllm_ascend_cache.adapters import compat, patches
from vllm_ascend_cache.adapters.patches import Function


def install(runner: Any) -> None:
    """For a runner that has loaded its model."""
    if not compat.is_before_0_35():
        _install_in_v2(runner)
    else:
        from vllm.v1.worker.gpu_input_batch import InputBatch

        patches.wrap(InputBatch, "add_request", _clearing_old_tokens)
        patches.wrap(InputBatch, "_make_prompt_token_ids_cpu_tensor", _without_embedded_positions)


def _clearing_old_tokens(add: Function) -> Function:
    """Stock leaves the row's last request there, with its placeholders of -1, for a drafter to read."""

    def add_request(batch: Any, request: Any) -> int:
        row = add(batch, request)
        if request.prompt_embeds is not None:
            prompt = slice(request.num_prompt_tokens)
            batch.token_ids_cpu[row, prompt] *= batch.is_token_ids[row, prompt]
        return row

    return add_request


def _without_embedded_positions(make: Function) -> Function:
    def make_prompt_token_ids(batch: Any) -> torch.Tensor:
        token_ids = make(batch)
        num_rows, length = token_ids.shape
        # Penalties take the vocabulary's size for padding.
        return token_ids.masked_fill_(~batch.is_token_ids_tensor[:num_rows, :length], batch.vocab_size)

    return make_prompt_token_ids


def _install_in_v2(runner: Any) -> None:
    from vllm_ascend._310p.worker.v2 import sampler

    state = runner.model_state.prompt_embeds_state
    # By request id, its embeddings and which positions hold tokens after all, if any do. Both are on the device.
    sent = state.gpu_tensors

    def overlay(batch: Any, _: torch.Tensor, inputs_embeds: torch.Tensor) -> None:
        """Stock does this in a Triton kernel."""
        starts = batch.query_start_loc_np.tolist()
        for index, request_id in enumerate(batch.req_ids):
            if request_id in sent:
                embeddings, is_token = sent[request_id]
                first = int(batch.num_computed_tokens_np[index])
                due = slice(first, first + starts[index + 1] - starts[index])
                if num_rows := len(rows := embeddings[due]):
                    target = inputs_embeds[starts[index] : starts[index] + num_rows]
                    target.copy_(rows if is_token is None else torch.where(is_token[due, None].bool(), target, rows))

    def padding_embedded_positions(build: Function) -> Function:
        def build_penalty_token_tensors(**arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
            prompts, outputs = build(**arguments)
            for request_id, (embeddings, is_token) in sent.items():
                slot = runner.req_states.req_id_to_index[request_id]
                if arguments["use_penalty_mask"][slot]:
                    for row in np.flatnonzero(arguments["expanded_idx_mapping_np"] == slot).tolist():
                        prompt = prompts[row, : len(embeddings)]
                        padding = torch.full_like(prompt, arguments["vocab_size"])
                        prompt.copy_(padding if is_token is None else torch.where(is_token.bool(), prompt, padding))
            return prompts, outputs

        return build_penalty_token_tensors

    patches.replace(state, "apply", overlay)
    patches.wrap(sampler, "build_penalty_token_tensors", padding_embedded_positions)
