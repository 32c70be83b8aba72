"""The 310P sampler and draft verifier of release line 0.35, over our core."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from typing_extensions import override
from vllm import SamplingParams
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm_ascend._310p.worker.v2.rejection_sampler import RejectionSampler310V2
from vllm_ascend._310p.worker.v2.sampler import Ascend310PSampler

from vllm_ascend_cache.adapters.worker.sampling import Sampling, rows_of
from vllm_ascend_cache.sampling.core import SamplerCore
from vllm_ascend_cache.sampling.drafts import PLACEHOLDER, verify
from vllm_ascend_cache.sampling.logprobs import Logprobs
from vllm_ascend_cache.sampling.rows import Options, reads_output
from vllm_ascend_cache.sampling.transfer import upload
from vllm_ascend_cache.upstream import patches

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.states import RequestState
    from vllm_ascend._310p.worker.v2.input_batch import Ascend310PInputBatch

    from vllm_ascend_cache.upstream_fixes.worker.ignored_processors import Processors

# Warm-up batches use slots that no request was added to.
_NO_REQUEST = Options(temperature=0)


@patches.checked
class Sampler(Ascend310PSampler):
    """Keeps stock's buffers, which the drafter reads."""

    def __init__(self, core: SamplerCore, req_states: "RequestState", device: torch.device) -> None:
        super().__init__(req_states.max_num_reqs, device, req_states.vocab_size, req_states)
        self.core = core
        # The runner fills these, by request id.
        self.prompts: dict[str, Sequence[int]] = {}
        self.grammar_masks: dict[str, np.ndarray] = {}
        # The upstream fixes set these, for a user's own processors and for `return_sampling_mask`.
        self.processors: Processors | None = None
        self.masks_of: Callable[[torch.Tensor, list[int]], object] | None = None
        self._params: dict[int, Options] = {}
        self._ones = torch.ones(self.max_num_reqs, dtype=torch.int32, device=device)
        self._zeros = torch.zeros_like(self._ones)

    @override
    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> None:
        self.remove_request(req_idx)
        super().add_request(req_idx, sampling_params)
        self._params[req_idx] = cast(Options, sampling_params)
        if self.processors:
            self.processors.add_request(req_idx, sampling_params)

    @override
    def apply_staged_writes(self) -> None:
        super().apply_staged_writes()
        if self.processors:
            self.processors.apply_staged_writes()

    def remove_request(self, req_idx: int) -> None:
        self._params.pop(req_idx, None)
        self.core.generators.discard(self._source_generators.pop(req_idx, None))
        self.core.forget(req_idx)

    @override
    def needs_cpu_token_history(self, idx_mapping_np: np.ndarray) -> bool:
        """The runner then waits for each step's tokens. Penalties do without."""
        if self.processors and self.processors.act_on(idx_mapping_np):
            return True
        return any(reads_output(self._params.get(slot, _NO_REQUEST)) for slot in idx_mapping_np.tolist())

    @override
    def __call__(self, logits: torch.Tensor, input_batch: "Ascend310PInputBatch") -> SamplerOutput:
        tokens, logprobs, masks = self.sample_rows(logits, input_batch)
        return SamplerOutput(
            sampled_token_ids=tokens.unsqueeze(1),
            logprobs_tensors=logprobs and LogprobsTensors(*logprobs),
            num_nans=None,
            num_sampled=self._ones[: len(tokens)],
            num_rejected=self._zeros[: len(tokens)],
            sampling_mask_tensors=masks,
        )

    def sample_rows(
        self, logits: torch.Tensor, batch: "Ascend310PInputBatch"
    ) -> tuple[torch.Tensor, Logprobs | None, Any]:
        """One token for each row, drafts' rows included, with any logprobs and sampling masks."""
        states = self.req_states
        assert states is not None
        slots = batch.idx_mapping_np.tolist()
        starts = batch.cu_num_logits_np.tolist()
        # Not `prefill_len`: after a preemption that includes the output so far.
        positions = (batch.seq_lens_np[: len(slots)] - states.prompt_len.np[slots]).tolist()
        requests = [
            Sampling(
                self._params.get(slot, _NO_REQUEST),
                self._source_generators.get(slot),
                position,
                end - start - 1,
                slot,
                self.prompts.get(request_id, ()),
                self.grammar_masks.get(request_id),
            )
            for request_id, slot, position, start, end in zip(
                batch.req_ids, slots, positions, starts, starts[1:], strict=False
            )
        ]

        @cache
        def inputs() -> torch.Tensor:
            return batch.input_ids.index_select(0, batch.logits_indices)

        @cache
        def inputs_on_host() -> list[int]:
            return inputs().tolist()

        def output_of(index: int) -> Sequence[int]:
            slot = slots[index]
            return states.all_token_ids.np[slot, states.prompt_len.np[slot] : states.total_len.np[slot]]

        rows = rows_of(requests, output_of, lambda index: inputs_on_host()[starts[index] + 1 : starts[index + 1]])
        process = None
        if self.processors and self.processors.act_on(batch.idx_mapping_np):
            process = self.processors.for_step(batch, inputs())
        kept: list[torch.Tensor] = []
        report_kept = kept.append if self.masks_of else None
        tokens, logprobs = self.core.sample(logits, rows, inputs=inputs, after_masks=process, report_kept=report_kept)
        return tokens, logprobs, self.masks_of(kept[0], starts) if self.masks_of else None


@patches.checked
class DraftVerifier(RejectionSampler310V2):
    # Stock's verifier also narrows the types of its sampler and its batch.
    sampler: Sampler  # type: ignore[assignment]

    @override
    def __call__(  # type: ignore[override]
        self, logits: torch.Tensor, input_batch: "Ascend310PInputBatch", draft_logits: object
    ) -> SamplerOutput:
        count = input_batch.num_reqs
        starts = input_batch.cu_num_logits_np[: count + 1]
        drawn, logprobs, masks = self.sampler.sample_rows(logits, input_batch)

        # A request's first row was fed its last token, and each of the others a draft.
        assert input_batch.logits_indices_np is not None
        where = upload(np.delete(input_batch.logits_indices_np, starts[:-1]), np.int64, self.device)
        drafts = input_batch.input_ids.index_select(0, where)
        tokens = verify(drawn, drafts, (np.diff(starts) - 1).tolist(), self.num_speculative_steps + 1).tokens

        # A request in the middle of its prompt neither samples nor rejects anything.
        samples = input_batch.seq_lens_np[:count] >= input_batch.prefill_len_np[:count]
        num_rows = upload(np.diff(starts) * samples, np.int32, self.device)
        num_sampled = torch.minimum((tokens != PLACEHOLDER).float().sum(1).int(), num_rows)
        num_rejected = num_rows - num_sampled

        # The runner's bookkeeping reads these on the host, after `synchronize_cpu` has unpacked them.
        packed = torch.cat((tokens.flatten(), num_sampled, num_rejected))
        self._packed_cpu[: len(packed)].copy_(packed, non_blocking=True)
        self._copy_event.record()
        self._copy_pending, self._pending_num_reqs = True, count
        return SamplerOutput(
            sampled_token_ids=tokens,
            logprobs_tensors=logprobs and LogprobsTensors(*logprobs)._replace(cu_num_generated_tokens=starts.tolist()),
            num_nans=None,
            num_sampled=num_sampled,
            num_rejected=num_rejected,
            sampling_mask_tensors=masks,
        )
