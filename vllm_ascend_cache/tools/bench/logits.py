"""Logits to time a sampler on. The cost of top-p depends on their shape, so they come from a real model."""

from collections.abc import Callable

import torch
import transformers

# A sampler's step from logits to tokens, with a seed for every row.
Call = Callable[[torch.Tensor], torch.Tensor]

TEXT = """The ferry left at six, and by then the fog had already swallowed the far shore. Marta counted the crates \
twice, wrote the number on her wrist, and went below to ask the engineer why the deck was warm.

"It always is," he said. "You have just never stood still long enough to notice."

A cache trades memory for time. When it is full, something has to go, and the art lies in guessing which entry will \
not be asked for again. The simplest guess is the one that was used longest ago:

def evict(entries):
    oldest = min(entries, key=lambda entry: entry.last_used)
    entries.remove(oldest)
    return oldest

Question: A train covers 180 kilometres in two hours. How far does it go in 45 minutes?
Answer: Its speed is 90 kilometres an hour, so in three quarters of an hour it covers 67.5 kilometres.
"""


@torch.inference_mode()
def model_logits(model: str, count: int) -> torch.Tensor:
    """fp16 logits at `count` or more positions of prose, code and arithmetic, in a fixed random order."""
    tokens = transformers.AutoTokenizer.from_pretrained(model)(TEXT, return_tensors="pt").input_ids
    logits = transformers.AutoModelForCausalLM.from_pretrained(model).float()(tokens).logits[0].half()
    shuffled = logits[torch.randperm(len(logits), generator=torch.Generator().manual_seed(0))]
    return shuffled.repeat(-(-count // len(logits)), 1)


def resized(logits: torch.Tensor, vocab: int) -> torch.Tensor:
    """For a larger vocabulary, add rare tokens: each takes a random value from the lower half of its row."""
    missing = vocab - logits.shape[1]
    if missing <= 0:
        return logits[:, :vocab].contiguous()
    picks = torch.randint(logits.shape[1] // 2, (missing,), generator=torch.Generator().manual_seed(0))
    return torch.cat((logits, logits.sort().values[:, picks]), 1)


def flat_logits(count: int, vocab: int) -> torch.Tensor:
    """The worst case for top-p: nearly every token is in the nucleus."""
    return (0.1 * torch.randn(count, vocab, generator=torch.Generator().manual_seed(0))).half()
