"""`LLM`, `AsyncLLM` and `vllm run-batch` honour each cache option, or refuse it."""

import asyncio
import json
from unittest import mock

import pytest
from vllm import AsyncEngineArgs, PoolingParams, SamplingParams
from vllm.engine.protocol import StreamingInput
from vllm.sampling_params import BeamSearchParams, RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from rigs import harness, no_engine
from tests.e2e.front_end import support
from tests.e2e.front_end.support import CHAT, PLAIN, PRIVATE, TEMPLATE, sent
from vllm_ascend_cache.request_options import current

TENANT = {"cache_salt": "a", "cache_store": 0}
MINE, NOBODYS = ("a", PRIVATE), (None, PLAIN)
MISTAKES = [({"cache_stor": 0}, "cache_stor"), ({"cache_salt": ""}, "cache_salt"), ({"cache_store": 2}, "cache_store")]


@pytest.fixture(scope="module")
def generator(text_model):
    return no_engine.llm(text_model, ("generate",), chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def embedder(text_model):
    return no_engine.llm(text_model, ("embed",), **support.POOLING)


@pytest.fixture(scope="module")
def reranker(text_model):
    return no_engine.llm(text_model, ("classify",), **support.RERANKER)


def beams(options=None):
    params = BeamSearchParams(beam_width=2, max_tokens=2)
    params.extra_args = options
    return params


def sampling(*options):
    return [SamplingParams(extra_args=one) for one in options]


def pooling(*options):
    return [PoolingParams(extra_kwargs=one) for one in options]


# Each gives the options to its first prompt, and has a second one without any.
CALLS = {
    "generate, params": ("generator", lambda llm, given: llm.generate(["One", "Two"], sampling(given, None))),
    "generate, prompt": ("generator", lambda llm, given: llm.generate([{"prompt": "One"} | given, "Two"])),
    "chat": ("generator", lambda llm, given: llm.chat([CHAT, CHAT], sampling(given, None), chat_template=TEMPLATE)),
    "beam search, prompt": (
        "generator",
        lambda llm, given: llm.beam_search(
            [{"prompt": "One"} | given, {"prompt": "Two"}], beams(), concurrency_limit=1
        ),
    ),
    "beam search, params": (
        "generator",
        lambda llm, given: [llm.beam_search([{"prompt": "One"}], beams(one)) for one in (given, None)],
    ),
    "embed, params": ("embedder", lambda llm, given: llm.embed(["One", "Two"], pooling_params=pooling(given, None))),
    "embed, prompt": ("embedder", lambda llm, given: llm.embed([{"prompt_token_ids": [5]} | given, "Two"])),
    "classify": ("reranker", lambda llm, given: llm.classify(["One", "Two"], pooling_params=pooling(given, None))),
    **{
        f"score, {model}": (
            model,
            lambda llm, given: [llm.score("One", ["Two"], pooling_params=one) for one in pooling(given, None)],
        )
        for model in ("embedder", "reranker")
    },
}


@pytest.mark.parametrize("name", CALLS)
def test_each_call_of_llm(request, name):
    model, call = CALLS[name]
    llm, core = request.getfixturevalue(model)
    given, rendered, render = dict(TENANT), [], llm.renderer._process_tokens

    def note(prompt, **kwargs):
        rendered.append(prompt.get("cache_salt"))
        return render(prompt, **kwargs)

    with mock.patch.object(llm.renderer, "_process_tokens", note):
        call(llm, given)
    requests = sent(core)
    half = len(requests) // 2
    assert half > 0
    assert requests == [MINE] * half + [NOBODYS] * half
    # The media caches take the salt from here.
    assert (rendered[0], rendered[-1]) == ("a", None)
    assert given == TENANT
    for mistake, named in MISTAKES:
        with pytest.raises(ValueError, match=named):
            call(llm, mistake)
        assert core.take() == []


def test_a_prompt_is_rendered_under_the_cache_store_of_its_own_parameters(generator):
    llm, core = generator
    seen, render = [], llm.renderer._process_tokens

    def note(prompt, **kwargs):
        seen.append(current.get().stores)
        return render(prompt, **kwargs)

    with mock.patch.object(llm.renderer, "_process_tokens", note):
        llm.generate(["One", "Two", {"prompt": "Three", "cache_store": 0}], sampling(TENANT, None, None))
    assert seen == [options.stores for _, options in sent(core)] == [False, True, False]


def test_two_salts_are_refused(generator, embedder):
    prompt = {"prompt": "One", "cache_salt": "b"}
    for call in (
        lambda: generator[0].generate(prompt, sampling(TENANT)),
        lambda: generator[0].beam_search([prompt], beams(TENANT)),
        lambda: embedder[0].embed(prompt, pooling_params=pooling(TENANT)),
    ):
        with pytest.raises(ValueError, match="cache_salt is given twice"):
            call()


def test_a_streamed_input_keeps_the_options_that_it_starts_with(text_model):
    def params(options):
        return SamplingParams(extra_args=options, output_kind=RequestOutputKind.DELTA)

    async def stream(engine, first, later):
        async def chunks():
            yield StreamingInput({"prompt_token_ids": [5]}, params(None))
            yield StreamingInput({"prompt_token_ids": [6]}, params(later))

        async for _ in engine.generate(chunks(), params(first), "streamed"):
            pass

    async def run():
        with no_engine.over(core := no_engine.RecordingCore(("generate",))):
            engine = AsyncLLM.from_engine_args(
                AsyncEngineArgs(str(text_model), **harness.BASE_OPTIONS, disable_log_stats=True)
            )
        await stream(engine, TENANT, None)
        assert set(sent(core)) == {MINE}
        for name, value in TENANT.items():
            with pytest.raises(ValueError, match=name):
                await stream(engine, None, {name: value})
        engine.shutdown()

    asyncio.run(run())


@pytest.mark.parametrize(
    ("url", "body", "task"),
    [
        ("/v1/chat/completions", dict(messages=CHAT, use_beam_search=True, max_tokens=2), "generate"),
        ("/v1/embeddings", dict(input="One"), "embed"),
    ],
)
def test_each_line_of_a_batch_has_its_own_options(text_model, tmp_path, url, body, task):
    fields = [TENANT, {"vllm_xargs": TENANT | {"cache_salt": "b"}}, {}, {"cache_stor": 0}]
    lines = [dict(custom_id=str(one), method="POST", url=url, body=dict(model="m", **body, **one)) for one in fields]
    (source := tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    options = dict(input_file=source, output_file=tmp_path / "out", chat_template=TEMPLATE)
    args = no_engine.arguments(text_model, no_engine.run_batch, **options, **support.POOLING if task == "embed" else {})
    with no_engine.over(core := no_engine.RecordingCore((task,))):
        asyncio.run(no_engine.run_batch.main(args))

    answers = list(map(json.loads, (tmp_path / "out").read_text().splitlines()))
    assert [answer["response"]["status_code"] for answer in answers] == [200, 200, 200, 400]
    assert "cache_stor" in str(answers[-1]["error"])
    assert set(sent(core)) == {MINE, ("b", PRIVATE), NOBODYS}
