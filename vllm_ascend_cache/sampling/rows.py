"""What the core is told about each row of logits."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

# vLLM's own threshold.
GREEDY_BELOW = 1e-5

# The 310P's arithmetic saturates, so an infinite fp16 logit may arrive as ±65504. No model comes near this.
SATURATED = 65000.0


class Options(NamedTuple):
    """The part of vLLM's `SamplingParams` that the core reads. The adapters pass that object itself."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    allowed_token_ids: Sequence[int] | None = None
    min_tokens: int = 0
    all_stop_token_ids: Collection[int] = ()
    bad_words_token_ids: Sequence[Sequence[int]] | None = None
    logprobs: int | None = None
    logprob_token_ids: Sequence[int] | None = None


class Row(NamedTuple):
    """One position of one request. A request with draft tokens has several rows in a step."""

    options: Options
    # The request's own generator. None for greedy and warm-up rows.
    generator: torch.Generator | None
    # How many tokens of output precede this one. Negative while the prompt is still being read.
    position: int
    # Those tokens, drafts included. Needed only for a row with bad words.
    output: Sequence[int] = ()

    @property
    def is_greedy(self) -> bool:
        return self.options.temperature < GREEDY_BELOW
