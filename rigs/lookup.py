"""The lookup model's logits, and what an engine that runs it must answer.

Its layers add nothing, so its logits depend on the last token alone. Its weights are small multiples of 1/64, so no
order of summation rounds them. They are the same in any batch, on any number of ranks, on either line and on a card.
"""

import numpy as np
import torch

from rigs.sampling import row, tokens

# Not a multiple of anything, so that the sampler and the ranks' shards all need padding.
VOCAB, HIDDEN = 1025, 128

_bits = np.random.Philox(key=0).random_raw(2 * VOCAB * HIDDEN).reshape(2, VOCAB, HIDDEN)
EMBEDDINGS = torch.from_numpy((_bits[0] % 2).astype(np.float32) * 2 - 1)
HEAD = torch.from_numpy(((_bits[1] % 65).astype(np.float32) - 32) / 64)
TABLE = (EMBEDDINGS @ HEAD.T).half()


def adjusted_logits(prompt, output, options):
    """vLLM's steps before the temperature, written out plainly."""
    logits = TABLE[[*prompt, *output][-1]].float()
    for token, bias in options.get("logit_bias", {}).items():
        logits[token] += bias
    if penalty := options.get("repetition_penalty"):
        for token in {*prompt, *output}:
            logits[token] *= 1 / penalty if logits[token] > 0 else penalty
    for token in set(output):
        if cost := options.get("frequency_penalty", 0) * output.count(token) + options.get("presence_penalty", 0):
            logits[token] -= cost

    banned = set(range(VOCAB)) - set(options.get("allowed_token_ids", range(VOCAB)))
    for *start, last in options.get("_bad_words_token_ids", ()):
        if not start or output[-len(start) :] == start:
            banned.add(last)
    if len(output) < options.get("min_tokens", 0):
        banned.update(options["stop_token_ids"])
    logits[list(banned)] = -torch.inf
    return logits


def draw(logits, options, position):
    """The token that the sampler's core, which has tests of its own, draws from one row."""
    filters = {name: options[name] for name in ("seed", "temperature", "top_k", "top_p", "min_p") if name in options}
    return tokens(logits[None], [row(position=position, **filters)], full_sort=True)[0]


def answer(prompt, options):
    output = []
    while len(output) < options["max_tokens"] and not set(output[-1:]) & set(options.get("stop_token_ids", ())):
        output.append(draw(adjusted_logits(prompt, output, options), options, len(output)))
    return output


def answers(prompts, options):
    return [answer(prompt, each) for prompt, each in zip(prompts, options, strict=True)]
