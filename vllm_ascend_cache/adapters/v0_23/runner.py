"""The stock 310P model runner, telling our sampler where each row stands."""

from collections.abc import Callable
from typing import Any

import torch
from typing_extensions import override
from vllm.sampling_params import SamplingType
from vllm.sequence import IntermediateTensors
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput, SamplerOutput
from vllm.v1.spec_decode.metadata import SpecDecodeMetadata
from vllm.v1.worker.gpu_input_batch import CachedRequestState
from vllm_ascend._310p.model_runner_310p import NPUModelRunner310

from vllm_ascend_cache.adapters import patches
from vllm_ascend_cache.adapters.connector.arguments import hiding_ours
from vllm_ascend_cache.adapters.multimodal.encoder import EncodingRunner, Scheduled
from vllm_ascend_cache.adapters.patches import overridden
from vllm_ascend_cache.adapters.sampling import Sampling, core_for, seed_new_requests, seeds_for
from vllm_ascend_cache.adapters.v0_23.lora import keep_base_model_tokens_apart
from vllm_ascend_cache.adapters.v0_23.mtp import DrafterFixes
from vllm_ascend_cache.adapters.v0_23.sampler import Sampler
from vllm_ascend_cache.adapters.weights import WatchedRunner


@patches.checked
class ModelRunner(EncodingRunner, WatchedRunner, DrafterFixes, NPUModelRunner310):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sampler = Sampler(core_for(self.vllm_config))
        self.seeds = seeds_for(self.vllm_config)

    @override
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        if self.lora_config:
            keep_base_model_tokens_apart()
        super().load_model(*args, **kwargs)

    @override
    def initialize_kv_cache_tensors(self, *args: Any, **kwargs: Any) -> dict[str, torch.Tensor]:
        # Stock refuses every connector here.
        with hiding_ours(self.vllm_config):
            return super().initialize_kv_cache_tensors(*args, **kwargs)

    @override
    def execute_model(self, *args: Any, **kwargs: Any) -> ModelRunnerOutput | IntermediateTensors | None:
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
        core = self.sampler.core
        for request_id in scheduler_output.finished_req_ids & self.requests.keys():
            core.generators.discard(self.requests[request_id].generator)
        seed_new_requests(scheduler_output, self.seeds)
        deferred = super()._update_states(scheduler_output)
        if scheduler_output.finished_req_ids:
            core.invalid_rows.flush()  # Stock has just waited for the device.
        return deferred

    @override
    def _update_streaming_request(self, req_id: str, new_req_data: NewRequestData) -> CachedRequestState:
        """More input for a running request brings options of its own, but stock keeps the first generator."""
        request = super()._update_streaming_request(req_id, new_req_data)
        self.sampler.core.generators.discard(request.generator)
        request.generator = None
        if (params := request.sampling_params) and params.sampling_type == SamplingType.RANDOM_SEED:
            request.generator = torch.Generator(device=self.device).manual_seed(params.seed)
        return request

    @override
    def _sample(self, logits: torch.Tensor, spec_decode_metadata: SpecDecodeMetadata | None) -> SamplerOutput:
        batch = self.input_batch
        batch.update_async_output_token_ids()
        count = batch.num_reqs
        # The positions that the model was given. `optimistic_seq_lens_cpu` drifts under async speculation.
        lengths = self._positions_np_buf[self.query_start_loc.np[1 : count + 1] - 1] + 1
        positions = (lengths - batch.num_prompt_tokens[:count]).tolist()
        draft_counts = spec_decode_metadata.num_draft_tokens if spec_decode_metadata else [0] * count
        states = [self.requests[request_id] for request_id in batch.req_ids]
        requests = [
            Sampling(state.sampling_params, state.generator, position, num_drafts)
            for state, position, num_drafts in zip(states, positions, draft_counts, strict=True)
        ]
        drafts = spec_decode_metadata.draft_token_ids if spec_decode_metadata else None
        # `lmhead_tensor_parallel_size` pads the rows.
        return self.sampler(logits[: count + sum(draft_counts)], batch.sampling_metadata, requests, drafts)
