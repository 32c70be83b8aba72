"""Asks an engine, and measures how far its answers are from transformers'."""

import torch

from rigs.architectures.parts import PLAIN_TOKENS

ANSWER_TOKENS = 4
# Rounding in FP16 stays below half of this.
TOLERANCE = 0.02


def generate(engine, samples, nearest):
    """`nearest` is the first cache that may give a hit. An answer never holds a token that stands for an image."""
    options = dict(temperature=0, max_tokens=ANSWER_TOKENS, ignore_eos=True, logprobs=20, detokenize=False)
    options.update(allowed_token_ids=list(PLAIN_TOKENS), extra_args={"cache_from": nearest})
    return engine.generate([sample.request for sample in samples], [options] * len(samples))


def pool(engine, samples, task):
    return engine.run(_pool, [sample.request for sample in samples], task)


def _pool(llm, requests, task):
    from vllm import PoolingParams

    params = PoolingParams(use_activation=task == "embed")
    return llm.encode(requests, params, pooling_task=task, use_tqdm=False)


@torch.no_grad()
def logprob_error(reference, sample, output):
    """The largest, among the likeliest tokens at each place of the answer."""
    (answer,) = output.outputs
    assert output.prompt_token_ids == sample.tokens and len(answer.token_ids) == ANSWER_TOKENS
    drawn = torch.tensor([answer.token_ids[:-1]])
    more = dict(input_ids=drawn, attention_mask=torch.ones_like(drawn), mm_token_type_ids=torch.zeros_like(drawn))
    inputs = {name: torch.cat([one, more[name]], 1) if name in more else one for name, one in sample.inputs.items()}
    rows = reference(**inputs).logits[0, -ANSWER_TOKENS:].log_softmax(1)
    pairs = zip(rows, answer.logprobs, strict=True)
    return (
        torch.stack([row[token] - one.logprob for row, top in pairs for token, one in top.items()]).abs().max().item()
    )


@torch.no_grad()
def vector_error(reference, sample, output):
    """The distance. An embedding's length is 1."""
    expected = reference(**sample.inputs)
    assert len(output.prompt_token_ids) == len(sample.tokens) and output.outputs.data.shape == expected.shape
    return (output.outputs.data - expected).norm().item()
