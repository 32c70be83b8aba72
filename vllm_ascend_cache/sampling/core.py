"""From logits to tokens, in vLLM's order of steps."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from vllm_ascend_cache.sampling import bitmasks, candidates, constraints, whole_rows
from vllm_ascend_cache.sampling.generators import GeneratorCache
from vllm_ascend_cache.sampling.invalid_rows import InvalidRows
from vllm_ascend_cache.sampling.logprobs import Logprobs, as_values, sample_logprobs, wants_logprobs
from vllm_ascend_cache.sampling.penalties import TokenCounts, apply_penalties
from vllm_ascend_cache.sampling.race import Drawn, VocabPartition
from vllm_ascend_cache.sampling.resident import ResidentRows, write_biases
from vllm_ascend_cache.sampling.rows import SATURATED, Row
from vllm_ascend_cache.sampling.subsets import in_row_order, take
from vllm_ascend_cache.sampling.thinking import Markers, ThinkingBudgets
from vllm_ascend_cache.sampling.transfer import upload
from vllm_ascend_cache.sampling.whole_rows import Processor

# A bias can take a logit far below -SATURATED, but not this far.
_MASKED_IN_FLOAT32 = -1e37


class Sampled(NamedTuple):
    tokens: torch.Tensor  # int32, one for each row, always within the vocabulary
    logprobs: Logprobs | None


class SamplerCore:
    """A row's token depends on its logits, its request, its seed and its position, and on nothing else."""

    def __init__(
        self,
        logprobs_mode: str,
        full_sort: bool,
        report_invalid_rows: Callable[[int], None],
        reasoning: Markers | None = None,
    ) -> None:
        self.logprobs_mode = logprobs_mode
        self.full_sort = full_sort
        self.generators = GeneratorCache()
        self.invalid_rows = InvalidRows(report_invalid_rows)
        self.token_counts = TokenCounts()
        self.thinking = ThinkingBudgets(reasoning)
        self._constraints = constraints.Constraints(self.thinking)
        self._biases = ResidentRows(write_biases, np.float32)

    def forget(self, request: Hashable) -> None:
        """Call when a request ends, is preempted, or gets more input."""
        self.token_counts.forget(request)
        self.thinking.forget(request)

    def sample(
        self,
        logits: torch.Tensor,
        rows: Sequence[Row],
        before_temperature: Processor | None = None,
        after_temperature: Processor | None = None,
        inputs: Callable[[], torch.Tensor] | None = None,
        after_masks: Processor | None = None,
        report_kept: Callable[[torch.Tensor], None] | None = None,
    ) -> Sampled:
        """Leaves `logits` as it is. The processors are a user's own. Penalties need the token that each row was fed.

        `report_kept` is given a [rows, vocab] mask of the tokens that could have been drawn.
        """
        # As in vLLM, even raw logprobs are those that the grammar leaves.
        if (mask := bitmasks.forbidden([row.grammar for row in rows], logits.shape[1], logits.device)) is not None:
            logits = logits.masked_fill(mask, -math.inf)
        adjusted = self._adjust(logits, rows, before_temperature, inputs)
        if after_masks:
            adjusted = self._process_last(adjusted, after_masks, mask)

        reports_logprobs = wants_logprobs(rows)
        reports_scores = reports_logprobs and self.logprobs_mode.startswith("processed")
        tokens, peaks, scores = self._draw(adjusted, rows, after_temperature, reports_scores or bool(report_kept))
        self.invalid_rows.watch(peaks)
        if report_kept and scores is not None:
            # A masked logit may have saturated, and the temperature has then scaled it like any other.
            floors = [[-SATURATED / (1 if row.is_greedy else row.options.temperature)] for row in rows]
            report_kept(scores > upload(floors, np.float32, scores.device))

        tokens, logprobs = tokens.int(), None
        if reports_logprobs:
            values = scores if reports_scores and scores is not None else logits
            logprobs = sample_logprobs(as_values(values, self.logprobs_mode), tokens, rows)
        return Sampled(tokens, logprobs)

    def _adjust(
        self,
        raw: torch.Tensor,
        rows: Sequence[Row],
        processor: Processor | None,
        inputs: Callable[[], torch.Tensor] | None,
    ) -> torch.Tensor:
        """Masks come last, since arithmetic that saturates could undo them."""
        vocab, device = raw.shape[1], raw.device
        masks = self._constraints.forbidden(rows, vocab, device)
        biases = self._biases.stacked([row.options.logit_bias or None for row in rows], vocab, device)
        counts = self.token_counts.advance(rows, inputs, vocab) if inputs else None
        if biases is None and counts is None and processor is None:
            return constraints.apply(raw, masks, -SATURATED)

        logits = raw.to(torch.float32, copy=True) if biases is None else biases.add_(raw)
        if processor:
            logits = processor(logits)
        if counts is not None:
            apply_penalties(logits, counts, rows)
        if masks or any(row.grammar is not None for row in rows):
            logits.masked_fill_(raw <= -SATURATED, -math.inf)
        return constraints.apply(logits, masks, _MASKED_IN_FLOAT32)

    def _process_last(self, logits: torch.Tensor, processor: Processor, grammar: torch.Tensor | None) -> torch.Tensor:
        """A grammar and the forced end of reasoning hold, whatever the processor does."""
        processed = processor(logits.to(torch.float32, copy=True))
        if grammar is not None:
            processed = processed.masked_fill(grammar, -math.inf)
        is_forced = self._constraints.is_forced
        if any(is_forced):
            processed = torch.where(upload(is_forced, np.bool_, logits.device)[:, None], logits.float(), processed)
        return processed

    def _draw(self, logits: torch.Tensor, rows: Sequence[Row], processor: Processor | None, keep_scores: bool) -> Drawn:
        """A row's own options decide how it is drawn, so that no neighbour changes its rounding."""
        partition = VocabPartition.of(logits.shape[1])
        by_depth = defaultdict(list)
        for index, row in enumerate(rows):
            # A processor expects the whole batch.
            by_depth[None if self.full_sort or processor else candidates.depth_for(row, partition)].append(index)

        parts = []
        for depth, indices in by_depth.items():
            (part,), its_rows = take(indices, logits), [rows[index] for index in indices]
            if all(row.is_greedy for row in its_rows):
                parts.append(whole_rows.greedy(part, keep_scores))
                continue
            noise = self.generators.exponentials(its_rows, partition.groups + partition.width)
            if depth:
                parts.append(candidates.draw(part, its_rows, noise, keep_scores, depth))
            else:
                parts.append(whole_rows.draw(part, its_rows, noise, keep_scores, self.full_sort, processor))
        if len(parts) == 1:
            return parts[0]

        def joined(values: Sequence[torch.Tensor]) -> torch.Tensor:
            return in_row_order(list(zip(by_depth.values(), values, strict=True)))

        tokens, peaks, scores = zip(*parts, strict=True)
        return Drawn(joined(tokens), torch.cat([one.float() for one in peaks]), joined(scores) if keep_scores else None)
