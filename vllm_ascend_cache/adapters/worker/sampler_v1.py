"""The 310P sampler of release lines 0.23 and 0.30, over our core."""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from itertools import islice

import torch
from typing_extensions import override
from vllm.v1.outputs import LogprobsTensors, SamplerOutput
from vllm.v1.sample.logits_processor import (
    LogitBiasLogitsProcessor,
    LogitsProcessor,
    MinPLogitsProcessor,
    MinTokensLogitsProcessor,
)
from vllm.v1.sample.metadata import SamplingMetadata
from vllm_ascend._310p.sample.sampler import AscendSampler310

from vllm_ascend_cache.adapters.worker.sampling import Sampling, rows_of
from vllm_ascend_cache.sampling.core import Processor, SamplerCore
from vllm_ascend_cache.sampling.drafts import verify
from vllm_ascend_cache.sampling.logprobs import Logprobs
from vllm_ascend_cache.upstream import patches


@patches.checked
class Sampler(AscendSampler310):
    """Of stock's steps it keeps only a user's own logits processors. It also verifies drafts."""

    def __init__(self, core: SamplerCore) -> None:
        super().__init__(core.logprobs_mode)
        self.core = core

    @override
    def forward(
        self,
        logits: torch.Tensor,
        sampling_metadata: SamplingMetadata,
        requests: Sequence[Sampling],
        drafts: torch.Tensor | None = None,
        outputs: Sequence[Sequence[int]] = (),
        inputs: Callable[[], torch.Tensor] | None = None,
    ) -> SamplerOutput:
        """`outputs` has each request's tokens so far, and `inputs()` the token that each row was fed."""
        draft_counts = [request.num_drafts for request in requests]

        @cache
        def drafts_by_request() -> list[list[int]]:
            # With async scheduling, only the device knows the drafts.
            tokens = iter(() if drafts is None else drafts.tolist())
            return [list(islice(tokens, count)) for count in draft_counts]

        tokens, logprobs = self.core.sample(
            logits,
            rows_of(requests, outputs.__getitem__, lambda index: drafts_by_request()[index]),
            _users_own(sampling_metadata.logitsprocs.non_argmax_invariant),
            _users_own(sampling_metadata.logitsprocs.argmax_invariant),
            inputs,
        )
        if drafts is None:
            return SamplerOutput(tokens.unsqueeze(1), logprobs and LogprobsTensors(*logprobs))

        verdict = verify(tokens, drafts, draft_counts, max(draft_counts) + 1)
        # The runner wants a row of logprobs for every column, and drops those of the placeholders.
        by_column = logprobs and Logprobs._make(part.index_select(0, verdict.rows.flatten()) for part in logprobs)
        return SamplerOutput(verdict.tokens, by_column and LogprobsTensors(*by_column))


def _users_own(processors: Sequence[LogitsProcessor]) -> Processor | None:
    """All but those that the core replaces. A user's subclasses of these stay."""
    replaced = (LogitBiasLogitsProcessor, MinPLogitsProcessor, MinTokensLogitsProcessor)
    own = [processor for processor in processors if type(processor) not in replaced]
    return partial(reduce, lambda logits, processor: processor.apply(logits), own) if own else None
