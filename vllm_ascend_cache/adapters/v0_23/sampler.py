"""The 310P sampler of release lines 0.23 and 0.30, over our core."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial, reduce
from itertools import islice

import numpy as np
import torch
from typing_extensions import override
from vllm.v1.outputs import LogprobsTensors, SamplerOutput
from vllm.v1.sample.logits_processor import (
    LogitBiasLogitsProcessor,
    LogitsProcessor,
    LogitsProcessors,
    MinPLogitsProcessor,
    MinTokensLogitsProcessor,
)
from vllm.v1.sample.metadata import SamplingMetadata
from vllm_ascend._310p.sample.sampler import AscendSampler310

from vllm_ascend_cache.adapters import patches
from vllm_ascend_cache.adapters.sampling import Sampling, rows_of
from vllm_ascend_cache.sampling.core import Processor, SamplerCore
from vllm_ascend_cache.sampling.drafts import verify
from vllm_ascend_cache.sampling.logprobs import prompt_logprobs
from vllm_ascend_cache.sampling.transfer import upload


@patches.checked
class Sampler(AscendSampler310):
    """Keeps stock's logit bias, penalties and custom processors. It also verifies drafts."""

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
    ) -> SamplerOutput:
        draft_counts = [request.num_drafts for request in requests]

        @cache
        def outputs() -> list[list[int]]:
            if drafts is None:
                return sampling_metadata.output_token_ids
            # With async scheduling, only the device knows the drafts.
            tokens = iter(drafts.tolist())
            pairs = zip(sampling_metadata.output_token_ids, draft_counts, strict=True)
            return [[*output, *islice(tokens, count)] for output, count in pairs]

        metadata = sampling_metadata
        if drafts is not None and not metadata.no_penalties:
            metadata = _penalties_for_each_row(metadata, draft_counts, outputs())
        tokens, logprobs = self.core.sample(
            logits,
            rows_of(requests, lambda index: outputs()[index]),
            self._stock_steps(metadata),
            _chained(_needed(metadata.logitsprocs.argmax_invariant)),
        )
        if drafts is None:
            return SamplerOutput(tokens.unsqueeze(1), logprobs and LogprobsTensors(*logprobs))

        verdict = verify(tokens, drafts, draft_counts, max(draft_counts) + 1)
        # The runner wants a row of logprobs for every column, and drops those of the placeholders.
        by_column = logprobs and LogprobsTensors(*(part.index_select(0, verdict.rows.flatten()) for part in logprobs))
        return SamplerOutput(verdict.tokens, by_column)

    def _stock_steps(self, metadata: SamplingMetadata) -> Processor | None:
        processors = _needed(metadata.logitsprocs.non_argmax_invariant)
        if not processors and metadata.no_penalties:
            return None
        metadata = replace(
            metadata, logitsprocs=LogitsProcessors(processors), allowed_token_ids_mask=None, bad_words_token_ids={}
        )
        return partial(self.apply_logits_processors, sampling_metadata=metadata, predict_bonus_token=False)

    @staticmethod
    @override
    def gather_logprobs(logprobs: torch.Tensor, num_logprobs: int, token_ids: torch.Tensor) -> LogprobsTensors:
        """The runner calls this for prompts, with values that are log-probabilities already."""
        return LogprobsTensors(*prompt_logprobs(logprobs, token_ids, num_logprobs, "raw_logits"))


def _needed(processors: Sequence[LogitsProcessor]) -> list[LogitsProcessor]:
    """Without those that the core replaces, and those with nothing to do. A user's subclasses all stay."""
    return [
        processor
        for processor in processors
        if type(processor) not in (MinPLogitsProcessor, MinTokensLogitsProcessor)
        and (type(processor) is not LogitBiasLogitsProcessor or processor.biases)
    ]


def _chained(processors: Sequence[LogitsProcessor]) -> Processor | None:
    return partial(reduce, lambda logits, processor: processor.apply(logits), processors) if processors else None


def _penalties_for_each_row(
    metadata: SamplingMetadata, draft_counts: list[int], outputs: list[list[int]]
) -> SamplingMetadata:
    """Nothing else needs repeating for a request's rows: vLLM allows no logit bias or custom processor with drafts."""
    owners = np.repeat(np.arange(len(draft_counts)), np.add(draft_counts, 1))
    on_device = upload(owners, np.int64, metadata.presence_penalties.device)
    names = ("prompt_token_ids", "presence_penalties", "frequency_penalties", "repetition_penalties")
    return replace(
        metadata,
        output_token_ids=[
            output[: len(output) - unseen]
            for output, count in zip(outputs, draft_counts, strict=True)
            for unseen in range(count, -1, -1)
        ],
        **{name: getattr(metadata, name).index_select(0, on_device) for name in names},
    )
