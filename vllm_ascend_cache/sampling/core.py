"""From logits to tokens, in vLLM's order of steps."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from vllm_ascend_cache.sampling.allowed import AllowedTokens
from vllm_ascend_cache.sampling.bans import apply_bans, has_bans
from vllm_ascend_cache.sampling.cutoff import Limits, find_cutoffs, limits_of
from vllm_ascend_cache.sampling.generators import GeneratorCache
from vllm_ascend_cache.sampling.invalid_rows import InvalidRows
from vllm_ascend_cache.sampling.logprobs import Logprobs, as_values, sample_logprobs, wants_logprobs
from vllm_ascend_cache.sampling.race import VocabPartition, race
from vllm_ascend_cache.sampling.rows import SATURATED, Row
from vllm_ascend_cache.sampling.transfer import upload, upload_floats

# Takes float32 logits, which it may change in place, and returns the logits to go on with.
Processor = Callable[[torch.Tensor], torch.Tensor]


class Sampled(NamedTuple):
    tokens: torch.Tensor  # int32, one for each row, always within the vocabulary
    logprobs: Logprobs | None


class SamplerCore:
    """A row's token depends on its logits, its options, its seed and its position, and on nothing else."""

    def __init__(self, logprobs_mode: str, full_sort: bool, report_invalid_rows: Callable[[int], None]) -> None:
        self.logprobs_mode = logprobs_mode
        self.full_sort = full_sort
        self.generators = GeneratorCache()
        self.invalid_rows = InvalidRows(report_invalid_rows)
        self._allowed = AllowedTokens()

    def sample(
        self,
        logits: torch.Tensor,
        rows: Sequence[Row],
        before_temperature: Processor | None = None,
        after_temperature: Processor | None = None,
    ) -> Sampled:
        """Leaves `logits` as it is. The processors carry the steps that the stock sampler already gets right."""
        adjusted = self._adjust(logits, rows, before_temperature)
        reports_logprobs = wants_logprobs(rows)
        reports_processed = reports_logprobs and self.logprobs_mode.startswith("processed")
        if all(row.is_greedy for row in rows):
            tokens, processed = adjusted.argmax(1).clamp_(0, logits.shape[1] - 1), adjusted
            self.invalid_rows.watch(adjusted.gather(1, tokens.unsqueeze(1)))
        else:
            tokens, processed = self._draw(adjusted, rows, after_temperature, reports_processed)

        logprobs = None
        if reports_logprobs:
            values = as_values(processed if reports_processed else logits, self.logprobs_mode)
            logprobs = sample_logprobs(values, tokens, rows)
        return Sampled(tokens.int(), logprobs)

    def _adjust(self, logits: torch.Tensor, rows: Sequence[Row], processor: Processor | None) -> torch.Tensor:
        """Masks come last, so that no arithmetic is done on them."""
        forbidden = self._allowed.forbidden(rows, logits.shape[1], logits.device)
        if processor is None and forbidden is None and not has_bans(rows):
            return logits
        logits = logits.to(torch.float32, copy=True)
        if processor:
            logits = processor(logits)
        if forbidden is not None:
            logits.masked_fill_(forbidden, -math.inf)
        apply_bans(logits, rows)
        return logits

    def _draw(
        self, logits: torch.Tensor, rows: Sequence[Row], after_temperature: Processor | None, keep_scores: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The tokens; and, if `keep_scores`, the scores that they were drawn from."""
        partition = VocabPartition.of(logits.shape[1])
        greedy = [row.is_greedy for row in rows]
        temperatures = np.array([[1.0 if row.is_greedy else row.options.temperature] for row in rows])
        noise = self.generators.exponentials(rows, partition.groups + partition.width)
        between, within, divisors, *limits = upload_floats(
            logits.device, *np.hsplit(noise, [partition.groups]), temperatures, *limits_of(rows, partition.vocab)
        )

        scores = partition.pad(logits)
        scores = scores.to(torch.float32, copy=scores is logits).div_(divisors)
        peaks = scores.amax(1, keepdim=True)
        self.invalid_rows.watch(peaks, temperatures)
        _apply_min_p(scores, peaks, rows)
        if after_temperature:
            scores = partition.pad(after_temperature(scores[:, : partition.vocab].contiguous()))

        weights = scores.softmax(1)
        cutoffs = find_cutoffs(scores, weights, rows, Limits(*limits), partition, self.full_sort)
        if cutoffs is not None and keep_scores:
            dropped = scores < cutoffs
            weights.masked_fill_(dropped, 0)
            scores.masked_fill_(dropped, -math.inf)
        elif cutoffs is not None:
            weights.mul_(scores.ge_(cutoffs))

        tokens = race(weights, between, within, partition)
        if any(greedy):
            tokens = torch.where(upload(greedy, np.bool_, logits.device), logits.argmax(1), tokens)
        return tokens.clamp_(0, partition.vocab - 1), scores[:, : partition.vocab]


def _apply_min_p(scores: torch.Tensor, peaks: torch.Tensor, rows: Sequence[Row]) -> None:
    gaps = [_widest_gap(row) for row in rows]
    if min(gaps) < math.inf:
        scores.masked_fill_(scores < peaks - upload(gaps, np.float32, scores.device).unsqueeze(1), -math.inf)


def _widest_gap(row: Row) -> float:
    """How far a kept score may lie below the row's best."""
    gap = -math.log(row.options.min_p) if row.options.min_p else math.inf
    # A huge temperature would bring a saturated mask back within reach of the draw.
    return min(gap, SATURATED / 2 / row.options.temperature) if row.options.temperature > 100 else gap
