"""What `LLM` can be given and an HTTP client cannot, on an engine with a host tier. None of it may end the engine."""

import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from rigs import tiers
from rigs.lookup import HIDDEN, VOCAB
from rigs.tiers import EXACT, SEEDED, answer_of, ask

WITNESS = tiers.prompt(140)
PENALTIES = dict(repetition_penalty=1.5, presence_penalty=1.0)


@pytest.fixture(scope="module")
def engine(dense_model, tmp_path_factory):
    options = dict(skip_tokenizer_init=True, enable_prompt_embeds=True, kv_offloading_size=0.05)
    options.update(max_model_len=256, max_num_batched_tokens=96, logprobs_mode="processed_logits", max_logprobs=-1)
    with tiers.start(dense_model, tmp_path_factory.mktemp("requests"), EXACT, **options) as running:
        yield running


@pytest.fixture(autouse=True)
def witness(engine):
    before, _ = ask(engine, WITNESS)
    yield
    assert ask(engine, WITNESS)[0] == before


@pytest.fixture(scope="module")
def table(dense_model):
    return load_file(dense_model / "model.safetensors")["model.embed_tokens.weight"]


def test_embeddings_give_the_answer_of_their_tokens_in_chunks_in_a_batch_and_from_a_tier(engine, table):
    prompts = [tiers.prompt(length) for length in (200, 40, 90)]
    expected = [ask(engine, tokens)[0] for tokens in prompts]
    embedded = [{"prompt_embeds": table[tokens]} for tokens in prompts]
    assert list(map(answer_of, engine.generate([*embedded, prompts[1]], [SEEDED] * 4))) == [*expected, expected[1]]
    tiers.wipe(engine)
    assert ask(engine, embedded[0]) == (expected[0], 128)


def test_embeddings_between_tokens(engine, table):
    tokens = tiers.prompt(150)
    is_token = torch.arange(150) % 50 < 20
    mixed = dict(prompt_embeds=table[tokens] * ~is_token[:, None], prompt_is_token_ids=is_token.tolist())
    mixed.update(prompt_token_ids=torch.tensor(tokens).where(is_token, VOCAB + 5).tolist())
    assert ask(engine, mixed)[0] == ask(engine, tokens)[0]
    assert len(ask(engine, mixed, **PENALTIES)[0]) == SEEDED["max_tokens"]


def test_no_penalty_applies_to_an_embedded_position(engine, table):
    def first_logits(**options):
        # Short requests leave their tokens in the rows that the long ones then take.
        engine.generate([tiers.prompt(5) for _ in prompts], [SEEDED] * 3)
        outputs = engine.generate(prompts, [dict(max_tokens=2, logprobs=-1, detokenize=False, **options)] * 3)
        return [{token: one.logprob for token, one in output.outputs[0].logprobs[0].items()} for output in outputs]

    prompts = [{"prompt_embeds": table[tiers.prompt(length)]} for length in (100, 40, 90)]
    assert first_logits(**PENALTIES) == first_logits()


def test_the_same_bytes_in_another_dtype_are_another_prompt(engine, table):
    embeddings = table[tiers.prompt(140)]
    other = {"prompt_embeds": embeddings.view(torch.bfloat16)}
    assert ask(engine, {"prompt_embeds": embeddings})[1] == 0
    assert [ask(engine, other)[1], ask(engine, other)[1]] == [0, 128]


def test_numpy_integers_are_token_ids_too(engine):
    assert ask(engine, list(np.array(WITNESS))) == ask(engine, WITNESS)


def test_prompt_logprobs_are_whole_even_if_the_request_asks_to_read_the_cache(engine):
    def scores(**options):
        (output,) = engine.generate([WITNESS], [dict(max_tokens=1, prompt_logprobs=0, detokenize=False, **options)])
        return [row[token].logprob for token, row in zip(WITNESS[1:], output.prompt_logprobs[1:], strict=True)]

    assert ask(engine, WITNESS)[1] == 128
    assert scores(skip_reading_prefix_cache=False) == pytest.approx(scores(), abs=0.02)


ROWS = torch.ones(3, HIDDEN)
DEEP = {}
for _ in range(100):
    DEEP = {"a": DEEP}


@pytest.mark.parametrize(
    ("field", "prompt", "options"),
    [
        ("prompt_token_ids", [1, VOCAB], {}),
        ("prompt_token_ids", [1, -1], {}),
        ("prompt_token_ids", [1, 2**40], {}),
        ("prompt_token_ids", [1, 2.5], {}),
        ("prompt_embeds", dict(prompt_embeds=ROWS[:, :5]), {}),
        ("prompt_embeds", dict(prompt_embeds=ROWS * math.nan), {}),
        ("prompt_embeds", dict(prompt_embeds=ROWS * 1e9), {}),
        ("prompt_embeds", dict(prompt_embeds=ROWS.cfloat()), {}),
        ("prompt_is_token_ids", dict(prompt_embeds=ROWS, prompt_token_ids=[1] * 3, prompt_is_token_ids=[True]), {}),
        (
            "prompt_token_ids",
            dict(prompt_embeds=ROWS, prompt_token_ids=[-1] * 3, prompt_is_token_ids=[True] * 3),
            {},
        ),
        ("prompt_logprobs", dict(prompt_embeds=ROWS), dict(prompt_logprobs=1)),
        ("cache_salt", dict(prompt_token_ids=[1], cache_salt=5), {}),
        ("cache_salt", dict(prompt_token_ids=[1], cache_salt="\ud800"), {}),
        ("kv_transfer_params", [1], dict(extra_args={"kv_transfer_params": "text"})),
        ("kv_transfer_params", [1], dict(extra_args={"kv_transfer_params": [1]})),
        ("kv_transfer_params", [1], dict(extra_args={"kv_transfer_params": DEEP})),
        ("extra_args", [1], dict(extra_args={5: 1})),
        ("max_tokens", [1], dict(max_tokens=2.5)),
        ("min_tokens", [1], dict(max_tokens=None, min_tokens=300)),
        ("seed", [1], dict(seed="7")),
    ],
)
def test_what_cannot_be_served_raises_an_error_that_names_it(engine, field, prompt, options):
    with pytest.raises(Exception, match=field) as raised:
        ask(engine, prompt, **options)
    assert "Dead" not in raised.typename


ODD = [None, True, -2, 0, 2.5, 2**31, 2**63 - 1, 2**64, math.nan, math.inf, "a", np.int64(1), [], [-1], [2**40], ["a"]]
ODD += [[[1]], {}, {1: 1}, {"a": 1}]


def _try_each_option(llm):
    """Returns how many were served, and how many refused."""
    import msgspec
    from vllm import SamplingParams
    from vllm.v1.engine.exceptions import EngineDeadError

    served = refused = 0
    for name in (field.name for field in msgspec.structs.fields(SamplingParams) if not field.name.startswith("_")):
        for value in ODD:
            try:
                params = SamplingParams(**dict(max_tokens=2) | {name: value})
                # Three tokens short of the model's length, so that no request runs for long.
                llm.generate({"prompt_token_ids": [5] * (253 if "_tokens" in name else 3)}, params, use_tqdm=False)
                served += 1
            except EngineDeadError:
                raise AssertionError(f"{name}={value!r} ended the engine") from None
            except Exception:
                refused += 1
    return served, refused


def test_no_value_of_any_sampling_option_ends_the_engine(engine):
    served, refused = engine.run(_try_each_option)
    assert served > 50
    assert refused > 300
