"""The stock 310P model runner, telling our sampler where each row stands, and with two MTP faults mended."""

from typing import Any

import torch
from vllm.sampling_params import SamplingType
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import SamplerOutput
from vllm.v1.spec_decode.metadata import SpecDecodeMetadata
from vllm_ascend._310p.model_runner_310p import NPUModelRunner310

from vllm_ascend_cache.adapters.overrides import overridden
from vllm_ascend_cache.adapters.sampling import Sampling, core_for, seed_new_requests, seeds_for
from vllm_ascend_cache.adapters.v0_23.sampler import Sampler


class ModelRunner(NPUModelRunner310):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sampler = Sampler(core_for(self.vllm_config))
        self.seeds = seeds_for(self.vllm_config)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self.ascend_config.enable_reduce_sample and not self.is_pooling_model:
            # Grammars, penalties and logprobs all index the whole vocabulary. The drafter keeps its shards.
            model = self.get_model()
            model.compute_logits = overridden(self.ascend_config, "enable_reduce_sample", False)(model.compute_logits)

    def initialize_kv_cache(self, kv_cache_config: KVCacheConfig) -> None:
        super().initialize_kv_cache(kv_cache_config)
        drafter: Any = getattr(self, "drafter", None)
        if hasattr(drafter, "kernel_block_size"):
            # Stock assumes 128 tokens. Heads of 256 have 64, so every draft but the first went to the wrong KV slot.
            drafter.kernel_block_size = self.input_batch.block_table[drafter.kv_cache_gid].block_size

    def _update_states(self, scheduler_output: SchedulerOutput) -> Any:
        core = self.sampler.core
        for request_id in scheduler_output.finished_req_ids & self.requests.keys():
            core.generators.discard(self.requests[request_id].generator)
        seed_new_requests(scheduler_output, self.seeds)
        deferred = super()._update_states(scheduler_output)
        if scheduler_output.finished_req_ids:
            core.invalid_rows.flush()  # Stock has just waited for the device.
        return deferred

    def _update_streaming_request(self, req_id: str, new_req_data: NewRequestData) -> Any:
        """More input for a running request brings options of its own, but stock keeps the first generator."""
        request = super()._update_streaming_request(req_id, new_req_data)
        self.sampler.core.generators.discard(request.generator)
        request.generator = None
        if (params := request.sampling_params) and params.sampling_type == SamplingType.RANDOM_SEED:
            request.generator = torch.Generator(device=self.device).manual_seed(params.seed)
        return request

    def _prepare_inputs(self, *args: Any, **kwargs: Any) -> Any:
        if self.use_async_scheduling and self.num_accepted_tokens_event is not None:
            # With async scheduling the last step's counts of accepted drafts land in one buffer, and stock reads
            # another. A hybrid model would then go on from the wrong recurrent state.
            self.num_accepted_tokens_event.synchronize()
            batch = self.input_batch
            batch.num_accepted_tokens_cpu[:] = self.num_accepted_tokens.np if batch.prev_req_id_to_index else 1
        return super()._prepare_inputs(*args, **kwargs)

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
