"""The stock samplers, and what they are given."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from rigs.mocks import stands_for

_PROCESSORS = "vllm.v1.sample.logits_processor"
_V1_LINES = ("0.23", "0.30")
_V2 = "vllm_ascend._310p.worker.v2"


@stands_for("vllm")
@dataclass
class SamplingParams:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    allowed_token_ids: Any = None
    min_tokens: int = 0
    all_stop_token_ids: Any = ()
    bad_words_token_ids: Any = None
    logprobs: int | None = None
    logprob_token_ids: Any = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Any = None
    thinking_token_budget: int | None = None
    extra_args: Any = None


@stands_for("vllm.v1.outputs")
class LogprobsTensors(NamedTuple):
    logprob_token_ids: torch.Tensor
    logprobs: torch.Tensor
    selected_token_ranks: torch.Tensor


# The V1 model runner's.


@stands_for("vllm.v1.outputs", *_V1_LINES)
@dataclass
class SamplerOutput:
    sampled_token_ids: torch.Tensor
    logprobs_tensors: LogprobsTensors | None


@stands_for(_PROCESSORS, *_V1_LINES)
@dataclass
class LogitsProcessors:
    argmax_invariant: tuple = ()
    non_argmax_invariant: tuple = ()


for _name in ("LogitsProcessor", "LogitBiasLogitsProcessor", "MinPLogitsProcessor", "MinTokensLogitsProcessor"):
    stands_for(_PROCESSORS, *_V1_LINES)(type(_name, (), {}))


@stands_for("vllm.v1.sample.metadata", *_V1_LINES)
@dataclass
class SamplingMetadata:
    logitsprocs: LogitsProcessors = field(default_factory=LogitsProcessors)


@stands_for("vllm_ascend._310p.sample.sampler", *_V1_LINES)
class AscendSampler310(torch.nn.Module):
    def __init__(self, logprobs_mode):
        super().__init__()

    def forward(self, logits, sampling_metadata):
        raise AssertionError("The stock sampler must not draw.")


# The V2 model runner's.


def _v2_sampler_output():
    @dataclass
    class SamplerOutput:
        sampled_token_ids: torch.Tensor
        logprobs_tensors: LogprobsTensors | None
        num_nans: None
        num_sampled: torch.Tensor
        num_rejected: torch.Tensor
        sampling_mask_tensors: Any = None

    return SamplerOutput


stands_for("vllm.v1.worker.gpu.sample.output", "0.35")(_v2_sampler_output())


@stands_for("vllm.v1.worker.gpu.states", "0.35")
@dataclass
class RequestState:
    max_num_reqs: int
    vocab_size: int
    prompt_len: Any


@stands_for("vllm.v1.worker.gpu.input_batch", "0.35")
@dataclass
class InputBatch:
    idx_mapping_np: np.ndarray
    cu_num_logits_np: np.ndarray
    req_ids: list[str]


@stands_for("vllm_ascend.worker.v2.input_batch", "0.35")
@dataclass
class AscendInputBatch(InputBatch):
    seq_lens_np: Any = None


@stands_for(f"{_V2}.sampler", "0.35")
class Ascend310PSampler:
    def __init__(self, max_num_reqs, device, vocab_size, req_states):
        self.max_num_reqs, self.device, self.req_states = max_num_reqs, device, req_states
        self._source_generators = {}

    def add_request(self, req_idx, sampling_params):
        self._source_generators.pop(req_idx, None)
        if sampling_params.seed is not None:
            self._source_generators[req_idx] = torch.Generator().manual_seed(sampling_params.seed)

    def apply_staged_writes(self):
        pass

    def needs_cpu_token_history(self, idx_mapping_np):
        raise AssertionError("Stock would wait for the tokens of a request with a penalty.")

    def __call__(self, logits, input_batch):
        raise AssertionError("The stock sampler must not draw.")


@stands_for(f"{_V2}.rejection_sampler", "0.35")
class RejectionSampler310V2:
    def __call__(self, logits, input_batch, draft_logits):
        raise AssertionError("The stock sampler must not verify.")
