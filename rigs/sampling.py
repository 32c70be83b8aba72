"""Rows for the sampler's core, and a float64 reference for what it should do with them."""

import numpy as np
import torch

from vllm_ascend_cache.sampling.core import SamplerCore
from vllm_ascend_cache.sampling.rows import Options, Row


def row(seed=0, position=0, output=(), **options):
    return Row(Options(**options), torch.Generator().manual_seed(seed), position, output)


def core(mode="raw_logprobs", full_sort=False, report=lambda count: None):
    return SamplerCore(mode, full_sort, report)


def tokens(logits, rows, **settings):
    return core(**settings).sample(logits, rows).tokens.tolist()


def draws(logits, count, seed=0, **options):
    """`count` positions of one request whose logits never change."""
    sampler, first, batch = core(), row(seed, **options), max(1, 2**21 // len(logits))
    parts = []
    for start in range(0, count, batch):
        rows = [first._replace(position=position) for position in range(start, min(count, start + batch))]
        parts.append(sampler.sample(logits.expand(len(rows), -1), rows).tokens)
    return torch.cat(parts).numpy()


def noise_logits(seed, *shape, spread=3.0):
    """The same on every platform and version of torch."""
    words = np.random.Philox(key=seed).random_raw(int(np.prod(shape)) * 4).reshape(*shape, 4)
    return torch.from_numpy(((words % 1024).sum(-1) / 1024 - 2) * spread * 3**0.5).half()


def reference(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """vLLM's probabilities, keeping every token that ties at a cut-off."""
    scores = logits.double().numpy() / temperature
    weights = np.exp(scores - scores.max())
    kept = (weights >= min_p) & (scores > -np.inf)
    if 0 < top_k < len(scores):
        kept &= scores >= np.sort(scores)[-top_k]
    if top_p < 1:
        order = np.argsort(-scores)
        running = (weights * kept)[order].cumsum()
        kept &= scores >= scores[order[np.searchsorted(running, top_p * running[-1])]]
    return weights * kept / (weights * kept).sum()
