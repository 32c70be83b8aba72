"""An unchanged `vllm serve` on a real model."""

import json
import re
import subprocess
import sys

import pytest
import torch
import transformers as hf

from rigs import harness, lookup

STORY = "The lighthouse keeper climbed the stairs every night, lit the lamp and wrote down the ships he saw. "
CHAT = [{"role": "user", "content": "Name a colour."}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    options = dict(max_num_batched_tokens=96, num_gpu_blocks_override=32, enable_prompt_tokens_details=True)
    with harness.server(harness.REAL_MODEL, tmp_path_factory.mktemp("serve"), **options) as running:
        yield running


@pytest.fixture(scope="module")
def tokenizer():
    return hf.AutoTokenizer.from_pretrained(harness.REAL_MODEL)


@pytest.fixture(scope="module")
def model():
    return hf.AutoModelForCausalLM.from_pretrained(harness.REAL_MODEL, dtype=torch.float32).requires_grad_(False)


def test_the_plugin_announces_itself_once_and_its_scheduler_reports(server):
    (announcement,) = re.findall("vllm-ascend-cache on release line .*", server.log())
    assert "Active: sampler; decode reserve; retention" in announcement
    server.complete(prompt=STORY * 7, max_tokens=1, cache_salt="reporting")
    assert re.search(r'^vllm:kv_cache_blocks\{.*state="cached".*\} [1-9]', server.metrics(), re.MULTILINE)


@pytest.mark.parametrize("stream", [False, True])
def test_each_token_is_the_one_that_our_core_draws_from_the_reported_logits(server, tokenizer, stream):
    options = dict(seed=2**62 + 1, temperature=1.5, top_k=10)
    body = dict(prompt="Once upon a time", max_tokens=12, logprobs=20, return_tokens_as_token_ids=True, **options)
    choices = (
        [c["choices"][0] for c in server.stream("/v1/completions", **body)] if stream else [server.complete(**body)]
    )
    tokens, reports = ([item for c in choices for item in c["logprobs"][key]] for key in ("tokens", "top_logprobs"))
    assert len(tokens) == 12
    for position, (token, report) in enumerate(zip(tokens, reports, strict=True)):
        logits = torch.full((len(tokenizer),), -torch.inf)
        logits[[int(name.removeprefix("token_id:")) for name in report]] = torch.tensor(list(report.values()))
        assert token == f"token_id:{lookup.draw(logits, options, position)}"


@pytest.mark.parametrize("text", ["The capital of France is", "def fibonacci(n):", STORY * 8 + "One night"], ids=len)
def test_greedy_tokens_equal_hugging_faces(server, tokenizer, model, text):
    prompt = tokenizer(text).input_ids
    expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12, eos_token_id=None)
    answer = server.complete(prompt=prompt, temperature=0, max_tokens=12, ignore_eos=True, return_token_ids=True)
    assert answer["token_ids"] == expected[0, len(prompt) :].tolist()


def test_echo_with_logprobs_scores_the_prompt_as_hugging_face_does(server, tokenizer, model):
    prompt = tokenizer(STORY * 5).input_ids
    expected = model(torch.tensor([prompt])).logits[0, :-1].log_softmax(1)[range(len(prompt) - 1), prompt[1:]]
    answer = server.complete(prompt=prompt, echo=True, logprobs=1, max_tokens=1)
    assert answer["logprobs"]["token_logprobs"][1:-1] == pytest.approx(expected.tolist(), abs=0.1)


def test_the_example_client_pins_its_system_prompt(server):
    command = [sys.executable, harness.EXAMPLES / "client.py", str(server.client.base_url.join("/v1"))]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert [line.split()[0] for line in printed.splitlines()] == ["0", "128"]
    assert re.search(r"^vllm:kv_cache_priority_blocks\{.*\} 1\.0", server.metrics(), re.MULTILINE)


def test_structured_output(server):
    schema = dict(type="object", properties=dict(colour=dict(enum=["red", "teal"])), required=["colour"])
    form = dict(type="json_schema", json_schema=dict(name="colour", schema=schema | dict(additionalProperties=False)))
    response = server.post(
        "/v1/chat/completions", messages=CHAT, response_format=form, seed=1, top_p=0.9, max_tokens=30
    )
    assert json.loads(response.json()["choices"][0]["message"]["content"])["colour"] in ("red", "teal")


def test_a_grammar_that_the_engine_cannot_use_ends_only_its_request(server):
    for grammar in dict(json=""), dict(grammar="root ::= root"):
        assert server.post("/v1/completions", prompt="A", structured_outputs=grammar, max_tokens=2).is_error
    assert server.complete(prompt="Yes or no?", structured_outputs=dict(choice=["yes"]))["text"] == "yes"


def test_a_grammar_that_can_only_end_outranks_min_tokens(server):
    answer = server.complete(prompt="Yes or no?", structured_outputs=dict(choice=["yes"]), min_tokens=8, max_tokens=9)
    assert (answer["text"], answer["finish_reason"]) == ("yes", "stop")


def test_bad_words_and_min_tokens(server):
    question = dict(prompt="The capital of France is", temperature=0, max_tokens=4)
    assert "Paris" in server.complete(**question)["text"]
    chat = dict(messages=[{"role": "user", "content": "What is the capital of France?"}], temperature=0, max_tokens=12)
    plain, changed = (
        server.post("/v1/chat/completions", **chat, **extra).json()
        for extra in ({}, dict(bad_words=["Paris"], min_tokens=12))
    )
    assert "Paris" in plain["choices"][0]["message"]["content"] and plain["usage"]["completion_tokens"] < 12
    assert "Paris" not in changed["choices"][0]["message"]["content"] and changed["usage"]["completion_tokens"] == 12


@pytest.mark.parametrize(
    "option, body",
    [
        ("logit_bias", dict(logit_bias={"49152": 1})),
        ("allowed_token_ids", dict(allowed_token_ids=[49152])),
        ("stop_token_ids", dict(stop_token_ids=[10**6], min_tokens=1)),
        ("repetition_penalty", dict(repetition_penalty=1e300)),
        ("structured_outputs", dict(structured_outputs=dict(json_object=False))),
        ("seed", dict(seed=-2, n=2)),
        ("thinking_token_budget", dict(thinking_token_budget=5)),  # The server has no reasoning parser.
    ],
)
def test_what_cannot_be_served_gets_a_400_that_names_it(server, option, body):
    response = server.post("/v1/chat/completions", messages=CHAT, max_tokens=2, **body)
    assert response.status_code == 400 and option in response.text
    assert server.complete(prompt="Hello", max_tokens=1)["finish_reason"] == "length"
