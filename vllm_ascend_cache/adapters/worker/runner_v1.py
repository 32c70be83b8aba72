"""The stock 310P model runner, telling our sampler where each row stands."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from typing_extensions import override
from vllm.sequence import IntermediateTensors
from vllm.v1.core.sched.output import GrammarOutput, NewRequestData, SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput, SamplerOutput
from vllm.v1.spec_decode.metadata import SpecDecodeMetadata
from vllm.v1.worker.gpu_input_batch import CachedRequestState
from vllm_ascend._310p.model_runner_310p import NPUModelRunner310
from vllm_ascend._310p.npu_input_batch import NPUInputBatch310

from vllm_ascend_cache.adapters.multimodal.encoder import EncodingRunner, Scheduled
from vllm_ascend_cache.adapters.worker.prompt_logprobs_v1 import in_chunks
from vllm_ascend_cache.adapters.worker.sampler_v1 import Sampler
from vllm_ascend_cache.adapters.worker.sampling import Sampling, core_for, note_prompts, seed_new_requests, seeds_for
from vllm_ascend_cache.sampling.transfer import upload
from vllm_ascend_cache.upstream import patches
from vllm_ascend_cache.upstream.our_config import hiding_our_connector
from vllm_ascend_cache.upstream.patches import overridden
from vllm_ascend_cache.upstream_fixes import table

_BASES = (EncodingRunner, *table.mixins(table.Place.RUNNER_V1), NPUModelRunner310)


@patches.checked
class ModelRunner(*_BASES):  # type: ignore[misc]
    def __init__(self, *args: object, **kwargs: object) -> None:
        # With penalties, stock would send every prompt to the device, and wait for the last step's tokens.
        patches.replace(NPUInputBatch310, "no_penalties", True)
        super().__init__(*args, **kwargs)
        self.sampler = Sampler(core_for(self.vllm_config))
        self.seeds = seeds_for(self.vllm_config)
        self.prompts: dict[str, Sequence[int]] = {}
        self._grammar_masks: dict[str, np.ndarray] = {}
        self._processors_read_outputs = self.input_batch.logitsprocs_need_output_token_ids

    @override
    def load_model(self, *args: object, **kwargs: object) -> None:
        super().load_model(*args, **kwargs)
        table.install(table.Place.LOADED_MODEL, self)

    @override
    def initialize_kv_cache_tensors(self, *args: object, **kwargs: object) -> dict[str, torch.Tensor]:
        # Stock refuses every connector here.
        with hiding_our_connector(self.vllm_config):
            return super().initialize_kv_cache_tensors(*args, **kwargs)

    @override
    def execute_model(self, *args: object, **kwargs: object) -> ModelRunnerOutput | IntermediateTensors | None:
        if self.num_accepted_tokens_event is not None:
            # The last step's recurrent states are finished on another stream, and a tier's store may begin first.
            self.num_accepted_tokens_event.synchronize()
        return super().execute_model(*args, **kwargs)

    @override
    def _execute_mm_encoder(self, scheduler_output: SchedulerOutput) -> list[torch.Tensor]:
        def encode(inputs: Scheduled) -> list[torch.Tensor]:
            with overridden(scheduler_output, "scheduled_encoder_inputs", inputs):
                return stock(scheduler_output)

        stock, inputs = super()._execute_mm_encoder, scheduler_output.scheduled_encoder_inputs
        if not (inputs and self.host_encoder_cache):
            return stock(scheduler_output)
        return self.host_encoder_cache.run(
            inputs, lambda id_: self.requests[id_].mm_features, self.encoder_cache, encode
        )

    @override
    def _update_states(self, scheduler_output: SchedulerOutput) -> Callable[[], None] | None:
        core, step = self.sampler.core, scheduler_output
        for request_id in step.finished_req_ids & self.requests.keys():
            core.generators.discard(self.requests[request_id].generator)
        # 0.23 does not report what a forced reset preempts, until it resumes.
        for request_id in step.finished_req_ids.union(
            step.preempted_req_ids or (),
            step.scheduled_cached_reqs.resumed_req_ids,  # type: ignore[attr-defined]
        ):
            core.forget(request_id)
        seed_new_requests(step, self.seeds)
        note_prompts(step, self.prompts)
        if self.host_encoder_cache:
            self.host_encoder_cache.follow_erasures(step)
        # Stock then keeps the outputs up to date, as it does for bad words.
        self.input_batch.logitsprocs_need_output_token_ids = self._processors_read_outputs or any(
            request.sampling_params and request.sampling_params.thinking_token_budget is not None
            for request in (*step.scheduled_new_reqs, *map(self.requests.get, step.scheduled_cached_reqs.req_ids))
        )
        deferred = super()._update_states(scheduler_output)
        if scheduler_output.finished_req_ids:
            core.invalid_rows.flush()  # Stock has just waited for the device.
        return deferred

    @override
    def _update_streaming_request(self, req_id: str, new_req_data: NewRequestData) -> CachedRequestState:
        """More input for a running request brings options of its own."""
        self.sampler.core.generators.discard(self.requests[req_id].generator)
        self.sampler.core.forget(req_id)
        return super()._update_streaming_request(req_id, new_req_data)

    @override
    def sample_tokens(self, grammar_output: GrammarOutput | None) -> object:
        """Stock would take the logits to the host and back, to mask them there."""
        masks = {}
        if grammar_output and self.execute_model_state:
            drafts = self.execute_model_state.scheduler_output.scheduled_spec_decode_tokens
            ids = grammar_output.structured_output_request_ids
            ends = np.cumsum([1 + len(drafts.get(request_id, ())) for request_id in ids])
            masks = dict(zip(ids, np.split(grammar_output.grammar_bitmask, ends), strict=False))
        self._grammar_masks = masks
        return super().sample_tokens(None)

    @override
    def _get_prompt_logprobs_dict(self, *args: object, **kwargs: object) -> object:
        if not self.num_prompt_logprobs:
            return {}
        with in_chunks(self.model, self.sampler, self.model_config.logprobs_mode):
            return super()._get_prompt_logprobs_dict(*args, **kwargs)

    @override
    def _sample(self, logits: torch.Tensor, spec_decode_metadata: SpecDecodeMetadata | None) -> SamplerOutput:
        batch = self.input_batch
        batch.update_async_output_token_ids()
        count = batch.num_reqs
        # The positions that the model was given. `optimistic_seq_lens_cpu` drifts under async speculation.
        ends = self.query_start_loc.np[1 : count + 1]
        positions = (self._positions_np_buf[ends - 1] + 1 - batch.num_prompt_tokens[:count]).tolist()
        draft_counts = spec_decode_metadata.num_draft_tokens if spec_decode_metadata else [0] * count
        states = [self.requests[request_id] for request_id in batch.req_ids]
        requests = [
            Sampling(
                state.sampling_params,
                state.generator,
                position,
                num_drafts,
                state.req_id,
                self.prompts.get(state.req_id, ()),
                self._grammar_masks.get(state.req_id),
            )
            for state, position, num_drafts in zip(states, positions, draft_counts, strict=True)
        ]

        def inputs() -> torch.Tensor:
            where = [at for end, back in zip(ends, draft_counts, strict=True) for at in range(end - 1 - back, end)]
            return self.input_ids.gpu.index_select(0, upload(where, np.int32, self.device))

        drafts = spec_decode_metadata.draft_token_ids if spec_decode_metadata else None
        outputs = [state.output_token_ids for state in states]
        # `lmhead_tensor_parallel_size` pads the rows.
        logits = logits[: count + sum(draft_counts)]
        return self.sampler(logits, batch.sampling_metadata, requests, drafts, outputs, inputs)
