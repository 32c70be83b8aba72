"""Penalties and logit bias, from counts that never leave the device."""

import random
from collections import Counter
from functools import partial

import pytest
import torch

from rigs.sampling import core, noise_logits, row

VOCAB = 12
EVERY_TOKEN = dict(logprob_token_ids=list(range(VOCAB)))
LOGITS = noise_logits(0, VOCAB)


def processed(sampler, rows, fed):
    result = sampler.sample(LOGITS.expand(len(rows), -1), rows, inputs=partial(torch.tensor, fed))
    return result.logprobs.values[:, 1:]


def expected(prompt, output, options):
    values, counts = LOGITS.double().tolist(), Counter(output)
    for token in range(VOCAB):
        values[token] += (options.logit_bias or {}).get(token, 0)
        if token in prompt or token in output:
            values[token] *= options.repetition_penalty ** (-1 if values[token] > 0 else 1)
        values[token] -= options.frequency_penalty * counts[token] + options.presence_penalty * (token in output)
    return values


class Request:
    def __init__(self, name, rng):
        choices = dict(repetition_penalty=[0.7, 1.3], frequency_penalty=[-0.4, 1.1], presence_penalty=[-2, 0.6])
        choices.update(logit_bias=[{0: 2.5, 7: -1.25}, {3: 4.0}])
        options = {option: rng.choice(values) for option, values in choices.items() if rng.random() < 0.4}
        self.prompt, self.output = rng.choices(range(-1, VOCAB + 2), k=4), []
        self.row = row(**EVERY_TOKEN, **options)._replace(request=name, prompt=self.prompt)


@pytest.mark.parametrize("seed", range(12))
def test_counts_follow_their_request_through_row_moves_pauses_preemptions_and_rejected_drafts(seed):
    rng, sampler = random.Random(seed), core("processed_logits")
    requests = {name: Request(name, rng) for name in range(5)}
    for _ in range(60):
        rows, fed, wanted = [], [], []
        for request in rng.sample(list(requests.values()), rng.randint(1, 5)):
            drafts = rng.choices(range(VOCAB), k=rng.choice([0, 0, 1, 3]) if request.output else 0)
            for at in range(len(drafts) + 1):
                seen = request.output + drafts[:at]
                rows.append(request.row._replace(position=len(seen)))
                fed.append([*request.prompt, *seen][-1])
                wanted.append(expected(request.prompt, seen, request.row.options))
            request.output += [*drafts[: rng.randint(0, len(drafts))], rng.randrange(VOCAB)]
        torch.testing.assert_close(processed(sampler, rows, fed), torch.tensor(wanted))

        name = rng.randrange(20)
        if name < 5:
            sampler.forget(name)
            requests[name] = Request(name, rng)
        elif request := requests.get(name - 5):
            # Only after a preemption does the host know the output.
            sampler.forget(name - 5)
            request.row = request.row._replace(output=list(request.output))
    for name in requests:
        sampler.forget(name)
    assert len(sampler.token_counts) == 0


def test_counts_stay_exact_beyond_what_float16_holds():
    sampler = core("processed_logits")
    first = row(output=[3] * 70_000, frequency_penalty=1, repetition_penalty=2, **EVERY_TOKEN)._replace(
        prompt=[3], request="a"
    )
    values = [processed(sampler, [first._replace(position=70_000 + more)], [3])[0, 3].item() for more in range(3)]
    assert values == pytest.approx(
        [expected([3], [3] * (70_000 + more), first.options)[3] for more in range(3)], abs=0.01
    )
