"""No HTTP request ends the engine, hangs, or changes another's answer, and each refusal is a 400."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from rigs import harness, media
from rigs.fuzz import servers
from rigs.fuzz.requests import PICTURE, TEXT, chat
from rigs.fuzz.run import send
from rigs.fuzz.values import NAMES


@pytest.fixture(scope="class")
def vision(tmp_path_factory):
    with servers.server("vision", tmp_path_factory.mktemp("fuzzed")) as running:
        yield running


def check(server, report):
    total = report.statuses.total()
    assert report.statuses[200] > total / 5
    assert report.statuses[400] > total / 5
    assert [(name, one) for name, one in report.failures if one.late_status and one.late_status < 500] == []
    assert re.search(r'^vllm:kv_tier_hits_total\{.*tier="host".*\} [1-9]', server.metrics(), re.MULTILINE)
    # vLLM answers some malformed requests with a 500 before they reach the engine. Our code must never be the cause.
    assert [(file, error) for file, error in raised_in(server.log()) if "vllm_ascend_cache/" in file] == []


def raised_in(log):
    """The innermost file and the error of each traceback, refusals aside."""
    file = None
    for line in log.splitlines():
        if frame := re.search(r'File "(.*)", line \d+, in ', line):
            file = frame[1]
        elif file and (error := re.search(r"(?<!  ) ([\w.]+(Error|Exception|Refusal)(: .*)?)$", line)):
            if error[2] != "Refusal":
                yield file, error[1]
            file = None


class TestAVisionServer:
    @pytest.fixture
    def server(self, vision):
        return vision[0]

    @pytest.mark.parametrize("stream", [False, True])
    @pytest.mark.parametrize(
        ("route", "body"),
        [
            ("/v1/completions", dict(prompt=["One", "Two"])),
            ("/v1/chat/completions", dict(messages=chat(TEXT))),
            ("/v1/responses", dict(input="One")),
        ],
    )
    @pytest.mark.parametrize(
        ("field", "options"),
        [
            ("cache_priority", dict(vllm_xargs={"cache_priority": "high"})),
            ("kv_transfer_params", dict(vllm_xargs={"kv_transfer_params": "text"})),
            ("priority", dict(priority=2**64)),
        ],
    )
    def test_a_refusal_is_a_400_that_names_the_field(self, server, route, body, stream, field, options):
        outcome = send(server, route, dict(model=server.model, stream=stream, **body, **options))
        assert outcome.status == 400
        assert field in outcome.message

    @pytest.mark.parametrize("stream", [False, True])
    def test_anthropics_route_refuses_with_a_400_too(self, server, stream):
        response = server.post("/v1/messages", messages=chat(TEXT), max_tokens=1, top_k=2**64, stream=stream)
        assert response.status_code == 400
        assert "top_k" in response.text

    @pytest.mark.parametrize("stream", [False, True])
    def test_a_beam_search_is_served_or_refused_with_a_400(self, server, stream):
        body = dict(model=server.model, messages=chat(TEXT, PICTURE), use_beam_search=True, max_tokens=2, stream=stream)
        outcome = send(server, "/v1/chat/completions", body | {"mm_processor_kwargs": {"patch_size": 8}})
        assert outcome.status == 400
        assert "mm_processor_kwargs" in outcome.message
        outcome = send(server, "/v1/chat/completions", body)
        assert (outcome.status, bool(outcome.late_status)) == (200, False)

    @pytest.mark.parametrize("stream", [False, True])
    def test_the_first_token_id_beyond_the_vocabulary_is_refused(self, server, stream):
        with open(f"{server.model}/config.json") as file:
            vocab = json.load(file)["text_config"]["vocab_size"]
        response = server.post("/v1/completions", prompt=[1, vocab], stream=stream)
        assert response.status_code == 400
        assert f"id {vocab}" in response.text
        assert server.complete(prompt=[1, vocab - 5], max_tokens=1)["finish_reason"] == "length"

    @pytest.mark.line("0.35")
    @pytest.mark.parametrize(("delta", "status"), [(-4, 400), (-3, 200), (200, 200), (2**31, 400), ({}, 400)])
    def test_a_client_cannot_move_positions_out_of_range(self, server, delta, status):
        body = dict(prompt=[5, 6, 7], max_tokens=3, kv_transfer_params={"mrope_position_delta": delta})
        assert server.post("/v1/completions", **body).status_code == status

    @pytest.mark.parametrize("field", ["kv_transfer_params", "vllm_xargs"])
    def test_each_name_that_the_engine_reads_in_a_free_form_field_takes_any_type(self, server, field):
        """No schema checks these, and random requests reach too few of the pairs."""
        values = [True, -(2**40), 2**40, 1e308, "a", [1], [{"medium": [1]}], {"a": {}}]
        body = dict(model=server.model, prompt=[5], max_tokens=2)
        bodies = [body | {field: {name: value}} for name in NAMES[field] for value in values]
        with ThreadPoolExecutor(12) as pool:
            outcomes = list(pool.map(partial(send, server, "/v1/completions"), bodies))
        assert {outcome.status for outcome in outcomes} <= {200, 400}
        assert server.complete(prompt=[5], max_tokens=1)["finish_reason"] == "length"

    def test_a_misspelled_cache_option_is_served_and_logged_once(self, server):
        for _ in range(3):
            server.complete(prompt="One", max_tokens=1, vllm_xargs={"cache_prority": 5})
        assert len(re.findall(r"'cache_prority' .* Did you mean cache_priority\?", server.log())) == 1

    def test_an_image_that_is_cut_into_the_wrong_patches_is_refused(self, server):
        response = server.post(
            "/v1/chat/completions", messages=chat(TEXT, PICTURE), mm_processor_kwargs={"patch_size": 8}
        )
        assert response.status_code == 400
        assert "mm_processor_kwargs" in response.text

    def test_processed_media_from_a_client_are_keyed_by_their_contents(self, server):
        def rendered(url):
            return server.post("/v1/chat/completions/render", messages=media.chat(TEXT, url)).json()

        def generate(request, **features):
            options = dict(sampling_params=dict(temperature=0, max_tokens=2, logprobs=0))
            body = dict(token_ids=request["token_ids"], features=request["features"] | features, **options)
            return server.post("/inference/v1/generate", **body)

        def answer(*args, **features):
            return generate(*args, **features).raise_for_status().json()["choices"][0]["logprobs"]

        mine, theirs = rendered(PICTURE), rendered(media.as_url(media.image(9, 64, 64, 3)))
        borrowed = answer(mine, mm_hashes=theirs["features"]["mm_hashes"])
        assert answer(mine) == borrowed != answer(theirs)
        for wrong in dict(kwargs_data=None), dict(mm_placeholders={"image": [dict(offset=1, length=3)]}):
            assert generate(mine, **wrong).status_code in (400, 422)

    def test_a_few_hundred_requests(self, vision):
        server, fuzz = vision
        report = fuzz(seed=9, count=240)
        # So few need not overflow the device. These do, and the tiers must still give their blocks back.
        for _ in range(2):
            server.complete(prompt=[[first, *range(20, 150)] for first in range(32)], max_tokens=1)
        check(server, report)


@pytest.mark.full
@pytest.mark.parametrize(("kind", "count"), [("dense", 1500), ("hybrid", 600), ("vision", 1700), ("lora", 1200)])
def test_5000_requests_over_four_kinds_of_server(kind, count, tmp_path):
    with servers.server(kind, tmp_path) as (server, fuzz):
        report = fuzz(seed=count, count=count)
        print(harness.LINE, kind, dict(report.statuses), *report.failures, sep="\n")
        check(server, report)
