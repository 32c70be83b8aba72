"""The sampler subclasses over CPU mocks: the generator cache follows a request, and never its row or its address."""

import gc
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from rigs.mocks import in_place_of_vllm
from rigs.mocks.sampler import AscendInputBatch, RequestState, SamplingMetadata, SamplingParams
from rigs.sampling import core, draws, noise_logits

VOCAB, PROMPT_LENGTH, NUM_SLOTS = 1000, 7, 4
LOGITS = noise_logits(0, VOCAB, spread=0.5)


class V1Runner:
    """What 0.23's model runner does for its sampler. It keeps a generator for each request."""

    def __init__(self):
        self.sampler = import_module("vllm_ascend_cache.adapters.worker.sampler_v1").Sampler(core())
        self._sampling = import_module("vllm_ascend_cache.adapters.worker.sampling").Sampling
        self.generators, self._params = {}, {}

    def add(self, slot, params):
        self.generators[slot], self._params[slot] = torch.Generator().manual_seed(params.seed), params

    def remove(self, slot):
        self.sampler.core.generators.discard(self.generators.pop(slot))

    def step(self, positions):
        rows = [self._sampling(self._params[slot], self.generators[slot], at, 0) for slot, at in positions.items()]
        return self.sampler(LOGITS.expand(len(rows), -1), SamplingMetadata(), rows)


class V2Runner:
    """As `V1Runner`, for 0.35. There the sampler keeps a generator for each slot."""

    def __init__(self):
        states = RequestState(NUM_SLOTS, VOCAB, SimpleNamespace(np=np.full(NUM_SLOTS, PROMPT_LENGTH)))
        module = import_module("vllm_ascend_cache.adapters.v0_35.sampler")
        self.sampler = module.Sampler(core(), states, torch.device("cpu"))
        self.add, self.remove = self.sampler.add_request, self.sampler.remove_request
        self.generators = self.sampler._source_generators

    def step(self, positions):
        lengths = np.array([PROMPT_LENGTH + position for position in positions.values()])
        batch = AscendInputBatch(
            np.array(list(positions)), np.arange(len(positions) + 1), list(map(str, positions)), seq_lens_np=lengths
        )
        return self.sampler(LOGITS.expand(len(positions), -1), batch)


@pytest.fixture(params=["0.23", "0.35"])
def runner(request):
    with in_place_of_vllm(request.param):
        yield V1Runner() if request.param == "0.23" else V2Runner()


def tokens(runner, positions):
    """`positions` has each row's slot and output position, in the order of the rows."""
    return dict(zip(positions, runner.step(positions).sampled_token_ids.flatten().tolist(), strict=True))


def stream(seed, length=6):
    return draws(LOGITS, length, seed).tolist()


def test_a_request_keeps_its_stream_and_its_generator_as_its_row_moves(runner):
    for slot in range(3):
        runner.add(slot, SamplingParams(seed=100 + slot))
    orders = [(0, 1, 2), (2, 0, 1), (1, 2, 0), (2, 1, 0), (0, 2, 1), (1, 0, 2)]
    with mock.patch("numpy.random.Philox", wraps=np.random.Philox) as built:
        steps = [tokens(runner, dict.fromkeys(order, position)) for position, order in enumerate(orders)]
    assert built.call_count == 3
    assert [[step[slot] for step in steps] for slot in range(3)] == [stream(100), stream(101), stream(102)]
    assert stream(100) != stream(101)


def test_a_prompts_chunks_and_a_preemption_use_up_nothing(runner):
    runner.add(0, SamplingParams(seed=5))
    drawn = [tokens(runner, {0: position})[0] for position in (-5, -2, 0, 1, 2)][2:]
    runner.remove(0)
    runner.add(3, SamplingParams(seed=5))
    drawn += [tokens(runner, {3: position})[3] for position in (3, 4, 5)]
    assert drawn == stream(5)


def test_a_generator_at_a_recycled_address_starts_its_own_stream(runner):
    addresses = []
    for seed in range(30):
        runner.add(0, SamplingParams(seed=seed))
        addresses.append(id(runner.generators[0]))
        assert tokens(runner, {0: 0})[0] == stream(seed, 1)[0]
        runner.remove(0)
    assert len(set(addresses)) < len(addresses)


def test_a_slot_that_is_reused_with_no_removal_gets_the_new_seed(runner):
    for seed in range(30):
        runner.add(0, SamplingParams(seed=seed))
        assert tokens(runner, {0: 0})[0] == stream(seed, 1)[0]


def test_no_generator_outlives_its_request(runner):
    def num_generators():
        gc.collect()
        return sum(type(one).__name__ == "_Stream" for one in gc.get_objects())

    before = num_generators()
    for seed in range(200):
        if seed >= NUM_SLOTS:
            runner.remove(seed % NUM_SLOTS)
        runner.add(seed % NUM_SLOTS, SamplingParams(seed=seed))
        tokens(runner, dict.fromkeys(runner.generators, 0))
    assert len(runner.sampler.core.generators) == NUM_SLOTS
    for slot in range(NUM_SLOTS):
        runner.remove(slot)
    assert len(runner.sampler.core.generators) == 0
    assert num_generators() == before


def test_each_row_has_its_own_options_and_logprobs(runner):
    runner.add(0, SamplingParams(seed=1, temperature=0))
    runner.add(1, SamplingParams(seed=1, allowed_token_ids=[17], logprobs=2))
    runner.add(2, SamplingParams(seed=1))
    output = runner.step({2: 0, 1: 0, 0: 0})
    assert output.sampled_token_ids.flatten().tolist() == [stream(1)[0], 17, LOGITS.argmax().item()]
    assert output.logprobs_tensors.logprobs[1, 0].item() == pytest.approx(LOGITS.float().log_softmax(0)[17].item())
