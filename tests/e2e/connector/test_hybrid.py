"""Hybrid Qwen3.5, whose prefix is attention blocks and a recurrent state. Hugging Face's model is the judge."""

import pytest
import torch
import transformers as hf

from rigs.tiers import SEEDED, answer_of, ask, count, disk, preempted_in_mid_answer, prompt, reset, settle, start, wipe
from rigs.tiny_models import HYBRID_OPTIONS
from tests.e2e.test_speculation import mtp

BLOCK = 256
GREEDY = dict(temperature=0, max_tokens=4)
# Rounding in fp16 moves a logprob by less than a quarter of this, and a state that is one token off by far more.
TOLERANCE = 0.02
SMALL = dict(max_num_batched_tokens=320, max_num_seqs=4, max_model_len=800)
ENGINES = {
    "mtp_async": mtp(2, async_scheduling=True) | SMALL | dict(num_gpu_blocks_override=48),
    "plain_sync": HYBRID_OPTIONS | SMALL | dict(async_scheduling=False, num_gpu_blocks_override=20),
    "plain_async": HYBRID_OPTIONS | SMALL | dict(async_scheduling=True, num_gpu_blocks_override=20),
    "mtp_sync": mtp(1, async_scheduling=False) | SMALL | dict(num_gpu_blocks_override=36),
}


@pytest.fixture(scope="module")
def judge(hybrid_model):
    model = hf.Qwen3_5ForConditionalGeneration.from_pretrained(hybrid_model, dtype=torch.float32)

    @torch.no_grad()
    def check(tokens, answer):
        output, logprobs = zip(*answer, strict=True)
        logits = model(torch.tensor([[*tokens, *output[:-1]]]), logits_to_keep=len(output)).logits[0]
        assert logprobs == pytest.approx(logits.log_softmax(1)[range(len(output)), output].tolist(), abs=TOLERANCE)

    return check


@pytest.fixture(
    scope="module", params=[pytest.param(one, marks=() if one == "mtp_async" else pytest.mark.full) for one in ENGINES]
)
def engine(request, hybrid_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    env = disk(directory / "disk")
    with start(hybrid_model, directory, env, **ENGINES[request.param]) as running:
        yield running


def _beside_a_decode(llm, tokens):
    from vllm import SamplingParams

    engine = llm.llm_engine
    engine.add_request("decoding", {"prompt_token_ids": prompt(10)}, SamplingParams(max_tokens=400, ignore_eos=True))
    while not engine.step():
        pass
    engine.add_request("new", {"prompt_token_ids": tokens}, SamplingParams(**SEEDED | GREEDY))
    while not (done := [one for one in engine.step() if one.request_id.startswith("new") and one.finished]):
        pass
    engine.abort_request(["decoding"])
    return answer_of(done[0])


@pytest.mark.parametrize("length", [1, BLOCK + 1, 2 * BLOCK + 1])
def test_a_prompt_with_one_token_left_to_compute_is_right_beside_a_decode(engine, judge, length):
    ask(engine, tokens := prompt(length), **GREEDY)
    judge(tokens, engine.run(_beside_a_decode, tokens))


def test_attention_and_state_come_back_bit_for_bit(engine, judge):
    tokens = prompt(2 * BLOCK + 9)
    wipe(engine, value=0)
    cold, _ = ask(engine, tokens, **GREEDY)
    wipe(engine, value=0)
    again, cached = ask(engine, tokens, **GREEDY)
    judge(tokens, again)
    # With drafts, 0.23 keeps no state for a prompt's last full block.
    assert cached in (BLOCK, 2 * BLOCK) and [token for token, _ in again] == [token for token, _ in cold]
    (loaded,) = engine.probe("loaded_digests")
    assert sorted(map(len, loaded)) == [1] * (len(loaded) - 1) + [cached // BLOCK] and len(loaded) > 2
    assert all(set(group) <= set(stored) for group, stored in zip(loaded, *engine.probe("stored_digests"), strict=True))


def test_a_prompt_of_whole_blocks_goes_on_from_the_state_before_its_last(engine, judge):
    tokens = prompt(2 * BLOCK)
    ask(engine, tokens, **GREEDY)
    wipe(engine, value=0)
    answer, cached = ask(engine, tokens, **GREEDY)
    judge(tokens, answer)
    assert cached == BLOCK


def test_the_next_turn_goes_on_from_a_state_that_an_answer_passed_through(engine, judge):
    # Their answers reach the end of the block at different points of a step with drafts.
    prompts = [prompt(BLOCK - 6 - index) for index in range(4)]
    outputs = engine.generate(prompts, [GREEDY | dict(max_tokens=16, ignore_eos=True)] * 4)
    wipe(engine, value=0)
    for tokens, output in zip(prompts, outputs, strict=True):
        turn = [*tokens, *output.outputs[0].token_ids[:12]]
        answer, cached = ask(engine, turn, **GREEDY)
        judge(turn, answer)
        assert cached == BLOCK


def test_a_preempted_request_resumes_from_the_host_with_its_output(engine, judge):
    before, tokens = count(engine, "host", "hits"), prompt(BLOCK - 6)
    output = engine.run(preempted_in_mid_answer, tokens, GREEDY | dict(max_tokens=60, ignore_eos=True, logprobs=0))
    judge(tokens, answer_of(output))
    assert count(engine, "host", "hits") - before == BLOCK
    settle(engine)


def test_a_state_that_a_chunk_left_in_passing_is_right(engine, judge):
    system = prompt(2 * BLOCK)
    ask(engine, system + prompt(BLOCK + 3), max_tokens=1)
    answer, cached = ask(engine, tokens := system + prompt(9), **GREEDY)
    judge(tokens, answer)
    assert cached in (BLOCK, 2 * BLOCK)


@pytest.mark.full
@pytest.mark.parametrize("name", ENGINES)
def test_hits_at_a_shared_prefix_and_at_a_pinned_prompt_give_cold_answers(hybrid_model, judge, tmp_path, name):
    """A step has room for a whole prompt, so no chunk would end at the system prompt by chance."""
    options = ENGINES[name] | dict(max_num_batched_tokens=1100, max_model_len=1100)
    least = BLOCK if "speculative_config" in options else 2 * BLOCK
    system, pinned = prompt(2 * BLOCK), prompt(3 * BLOCK - 2)
    third, after_pin = system + prompt(9), pinned + prompt(9)
    with start(hybrid_model, tmp_path, disk(tmp_path / "disk"), **options) as engine:
        cold = {tuple(tokens): ask(engine, tokens, **GREEDY)[0] for tokens in (third, after_pin)}
        reset(engine, external=True)

        def check(tokens):
            answer, cached = ask(engine, tokens, **GREEDY)
            judge(tokens, answer)
            assert least <= cached <= 2 * BLOCK
            assert [token for token, _ in answer] == [token for token, _ in cold[tuple(tokens)]]

        for _ in range(2):
            answer, cached = ask(engine, tokens := system + prompt(2 * BLOCK + 3), **GREEDY)
            judge(tokens, answer)
            assert cached == 0
        check(third)
        ask(engine, pinned + prompt(5), max_tokens=1, extra_args={"cache_priority": 80})
        check(after_pin)
        wipe(engine, value=0)
        before = count(engine, "host", "hits")
        check(third)
        assert count(engine, "host", "hits") - before >= least
