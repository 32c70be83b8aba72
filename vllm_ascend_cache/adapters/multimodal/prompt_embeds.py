"""Makes `prompt_embeds` work in a worker."""

from typing import Any

import torch

from vllm_ascend_cache.upstream import compat, patches
from vllm_ascend_cache.upstream.patches import Function


def install(runner: Any) -> None:
    """For a runner that has loaded its model."""
    if not compat.is_before("0.35"):
        _install_in_v2(runner)
    else:
        from vllm.v1.worker.gpu_input_batch import InputBatch

        patches.wrap(InputBatch, "add_request", _clearing_old_tokens)


def _clearing_old_tokens(add: Function) -> Function:
    """Stock leaves the row's last request there, with its placeholders of -1, for a drafter to read."""

    def add_request(batch: Any, request: Any) -> int:
        row = add(batch, request)
        if request.prompt_embeds is not None:
            prompt = slice(request.num_prompt_tokens)
            batch.token_ids_cpu[row, prompt] *= batch.is_token_ids[row, prompt]
        return row

    return add_request


def _install_in_v2(runner: Any) -> None:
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

    patches.replace(state, "apply", overlay)
