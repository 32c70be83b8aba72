"""Requests for the lookup model, as prompts and the options of each."""

import random

from rigs.lookup import TABLE, VOCAB

FILTERS = [{}, dict(temperature=0.7, top_k=20, top_p=0.8), dict(top_p=0.9), dict(temperature=1.5, top_k=50)]


def seeded(count, prompt_lengths=(5, 250), output_lengths=(4, 24), salt=0):
    """Of mixed lengths, so that requests leave a batch at different times. Seeds span all 64 bits."""
    rng = random.Random(salt)
    prompts = [rng.choices(range(VOCAB), k=rng.randint(*prompt_lengths)) for _ in range(count)]
    options = [
        dict(seed=rng.randrange(-(2**63), 2**63), max_tokens=rng.randint(*output_lengths), **FILTERS[index % 4])
        for index in range(count)
    ]
    return prompts, options


def every_option(with_bias_and_min_p=True):
    """Requests that each have an option that changes their tokens. Penalties are powers of two, so nothing rounds."""
    likeliest = TABLE.float().argmax(1).tolist()
    few = dict(allowed_token_ids=list(range(100, 106)))
    extras = [
        dict(temperature=0),
        dict(top_k=1),
        dict(top_k=3, top_p=0.6),
        few,
        few | dict(repetition_penalty=2.0),
        few | dict(repetition_penalty=0.5, top_k=4),
        few | dict(frequency_penalty=1.0),
        few | dict(presence_penalty=2.0, temperature=0),
        dict(presence_penalty=-2.0, frequency_penalty=-0.5, temperature=0.25),
        few | dict(_bad_words_token_ids=[[100], *([a, b] for a in range(101, 106) for b in (a, 101)), [102, 103, 104]]),
        dict(temperature=0.25, _bad_words_token_ids=[[token, likeliest[token]] for token in range(0, VOCAB, 9)]),
        few | dict(min_tokens=9, stop_token_ids=[100, 101, 102]),
        dict(temperature=0.25, min_tokens=7, stop_token_ids=sorted(set(likeliest))[::7]),
    ]
    if with_bias_and_min_p:
        extras += [dict(min_p=0.3), dict(min_p=0.05, top_p=0.7), dict(logit_bias={5: 9.0, 6: 8.5, likeliest[5]: -50.0})]
    prompts, _ = seeded(2 * len(extras), (3, 40), salt=1)
    return prompts, [dict(seed=seed, max_tokens=24, **extra) for seed, extra in enumerate(extras * 2)]
