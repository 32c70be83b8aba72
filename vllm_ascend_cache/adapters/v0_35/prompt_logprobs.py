"""Prompt logprobs without Triton. Stock launches vLLM's Triton kernels for them, which kills the engine on a 310P."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from typing_extensions import override
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample import prompt_logprob
from vllm.v1.worker.gpu.states import RequestState

from vllm_ascend_cache.adapters.lora_logits import adapters_by_token
from vllm_ascend_cache.sampling.logprobs import prompt_logprobs
from vllm_ascend_cache.sampling.selection import pick
from vllm_ascend_cache.sampling.transfer import upload
from vllm_ascend_cache.upstream import patches
from vllm_ascend_cache.upstream.patches import overridden


@patches.checked
class PromptLogprobs(prompt_logprob.PromptLogprobsWorker):
    """vLLM's own bookkeeping, with the three functions that launch kernels swapped for the length of a call."""

    def __init__(
        self, req_states: RequestState, device: torch.device, logprobs_mode: str, lora_model: torch.nn.Module | None
    ) -> None:
        super().__init__(req_states.max_num_reqs, device, logprobs_mode)
        self._req_states, self._lora_model = req_states, lora_model

    @override
    def compute_prompt_logprobs(
        self, logits_fn: Callable[..., torch.Tensor], hidden_states: torch.Tensor, input_batch: InputBatch, *args: Any
    ) -> dict[str, LogprobsTensors]:
        with (
            overridden(prompt_logprob, "get_prompt_logprobs_token_ids", lambda *_: self._next_tokens(input_batch)),
            overridden(prompt_logprob, "compute_topk_scores", _top_scores),
            self._with_adapters(hidden_states),
        ):
            return super().compute_prompt_logprobs(logits_fn, hidden_states, input_batch, *args)

    @override
    def compute_prompt_token_id_logprobs(
        self, logits_fn: Callable[..., torch.Tensor], hidden_states: torch.Tensor, *args: Any
    ) -> dict[str, torch.Tensor]:
        with overridden(prompt_logprob, "compute_token_logprobs", _token_logprobs), self._with_adapters(hidden_states):
            return super().compute_prompt_token_id_logprobs(logits_fn, hidden_states, *args)

    def _with_adapters(self, hidden_states: torch.Tensor) -> AbstractContextManager[None]:
        return adapters_by_token(self._lora_model, hidden_states) if self._lora_model else nullcontext()

    def _next_tokens(self, batch: InputBatch) -> torch.Tensor:
        """For each token of the batch, the one after it. Past the end of a prompt, anything."""
        known = self._req_states.all_token_ids.np
        lengths = batch.num_scheduled_tokens
        offsets = np.repeat(batch.num_computed_tokens_np + 1 - batch.query_start_loc_np[: batch.num_reqs], lengths)
        positions = np.minimum(np.arange(batch.num_tokens) + offsets, known.shape[1] - 1)
        return upload(known[np.repeat(batch.idx_mapping_np, lengths), positions], np.int64, self.device)


def _top_scores(logits: torch.Tensor, count: int, tokens: torch.Tensor, logits_mode: bool) -> LogprobsTensors:
    return LogprobsTensors(*prompt_logprobs(logits, tokens, count, "raw_logits" if logits_mode else "raw_logprobs"))


def _token_logprobs(logits: torch.Tensor, token_ids: torch.Tensor) -> torch.Tensor:
    return pick(logits.log_softmax(1, torch.float32), token_ids)
