"""The stock 310P model runner, with our samplers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.worker.gpu import model_runner
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm_ascend._310p.worker.v2.input_batch import Ascend310PInputBatch
from vllm_ascend._310p.worker.v2.model_runner import NPUModelRunner310V2

from vllm_ascend_cache.adapters.multimodal.encoder import EncodingRunner
from vllm_ascend_cache.adapters.v0_35.sampler import DraftVerifier, Sampler
from vllm_ascend_cache.adapters.worker.sampling import core_for, note_prompts, seed_new_requests, seeds_for
from vllm_ascend_cache.upstream import patches
from vllm_ascend_cache.upstream.our_config import hiding_our_connector
from vllm_ascend_cache.upstream_fixes import table


@patches.checked
class ModelRunner(EncodingRunner, NPUModelRunner310V2):
    # The 310P's sampler does not extend vLLM's either.
    sampler: Sampler  # type: ignore[assignment]

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.core = core_for(vllm_config)
        self.seeds = seeds_for(vllm_config)
        self.prompts: dict[str, Sequence[int]] = {}

    @staticmethod
    @override
    def _validate_config(vllm_config: VllmConfig) -> None:
        # Stock refuses every connector here.
        with hiding_our_connector(vllm_config):
            NPUModelRunner310V2._validate_config(vllm_config)

    @override
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        # Stock would build a user's logits processors only to drop them.
        with patches.overridden(model_runner, "build_custom_logits_processors", lambda *_: []):
            super().load_model(*args, **kwargs)
        if self.host_encoder_cache and (on_device := self.encoder_cache) is not None:
            through_the_host = partial(
                self.host_encoder_cache.run,
                features_of=on_device.mm_features.__getitem__,
                on_device=on_device.encoder_outputs,
                encode=self.model_state.execute_mm_encoder,
            )
            patches.replace(self.model_state, "execute_mm_encoder", through_the_host)
        if not self.is_pooling_model:
            self.sampler = Sampler(self.core, self.req_states, self.device)
            self.sampler.prompts = self.prompts
            if self.speculative_config is not None:
                self.rejection_sampler = DraftVerifier(self.sampler, self.speculative_config, self.device)
        table.install(table.Place.LOADED_MODEL, self)

    @override
    def _dummy_sampler_run(self, hidden_states: torch.Tensor) -> None:
        super()._dummy_sampler_run(hidden_states)
        self.core.invalid_rows.discard()
        # vLLM leaves its made-up requests in their slots.
        for slot in range(len(hidden_states)):
            self.sampler.remove_request(slot)

    @override
    def finish_requests(self, scheduler_output: SchedulerOutput) -> None:
        """The first thing in every step."""
        seed_new_requests(scheduler_output, self.seeds)
        note_prompts(scheduler_output, self.prompts)
        if self.host_encoder_cache:
            self.host_encoder_cache.follow_erasures(scheduler_output)
        super().finish_requests(scheduler_output)
        if scheduler_output.finished_req_ids:
            self.core.invalid_rows.flush()  # Stock has just waited for the device.

    @override
    def sample(  # type: ignore[override]
        self, hidden_states: torch.Tensor, input_batch: Ascend310PInputBatch, grammar_output: GrammarOutput | None
    ) -> tuple[SamplerOutput, torch.Tensor, torch.Tensor]:
        """Stock would send a byte for each token of every row."""
        self.sampler.grammar_masks = {}
        if grammar_output and (ids := grammar_output.structured_output_request_ids):
            # Each request has room for the most drafts.
            self.sampler.grammar_masks = dict(zip(ids, np.split(grammar_output.grammar_bitmask, len(ids)), strict=True))
        return super().sample(hidden_states, input_batch, None)

    @override
    def _remove_request(self, req_id: str) -> bool:
        if not self.is_pooling_model and req_id in self.req_states.req_id_to_index:
            self.sampler.remove_request(self.req_states.req_id_to_index[req_id])
        return super()._remove_request(req_id)
