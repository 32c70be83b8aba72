"""What the core is told about each row of logits."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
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
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    thinking_token_budget: int | None = None


def reads_output(options: Options) -> bool:
    """Whether the host must know each of the request's tokens before the next is drawn."""
    return bool(options.bad_words_token_ids) or options.thinking_token_budget is not None


def has_penalty(options: Options) -> bool:
    return bool(options.repetition_penalty != 1 or options.frequency_penalty or options.presence_penalty)


class Row(NamedTuple):
    """One position of one request. A request with draft tokens has several rows in a step."""

    options: Options
    # The request's own generator. None for greedy and warm-up rows.
    generator: torch.Generator | None
    # How many tokens of output precede this one. Negative while the prompt is still being read.
    position: int
    # Those tokens, drafts included, if `reads_output`. For a penalty, the tokens that the request had when it reached
    # the worker are enough.
    output: Sequence[int] = ()
    # Needed for a repetition penalty and a thinking budget. An embedded position is -1.
    prompt: Sequence[int] = ()
    # Equal for the rows of one request, in every step. Needed for a penalty and a thinking budget.
    request: Hashable = None
    # The tokens that the grammar allows here, as the bits of int32 words.
    grammar: np.ndarray | None = None

    @property
    def is_greedy(self) -> bool:
        return self.options.temperature < GREEDY_BELOW
