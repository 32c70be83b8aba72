"""The tokens that the real server makes of agents' requests: they keep their prefix, and the commands get the same."""

from itertools import pairwise

import pytest
from transformers import AutoTokenizer

from rigs import no_engine
from rigs.harness import LINE
from tests.e2e.agents.support import BODIES, OPTIONS, PATHS, TEMPLATES
from vllm_ascend_cache.tools.explain.sources import _body_of
from vllm_ascend_cache.tools.prompts import chat_form
from vllm_ascend_cache.tools.prompts.tokenizing import LogTokenizer
from vllm_ascend_cache.tools.request_log import read_request

each_api = pytest.mark.parametrize("api", BODIES)
EFFORTS = {
    "chat": {"reasoning_effort": "low"},
    "messages": {"output_config": {"effort": "low"}},
    "responses": {"reasoning": {"effort": "low"}},
}


@pytest.fixture(scope="module", params=TEMPLATES)
def template(request):
    return TEMPLATES[request.param]


@pytest.fixture(scope="module")
def server(chat_model, template):
    with no_engine.server(chat_model, ("generate",), chat_template=template, **OPTIONS) as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer(chat_model, template):
    return AutoTokenizer.from_pretrained(chat_model, chat_template=template)


def served(server, api, body):
    response = server.post(PATHS[api], json=body | {"model": "m"})
    assert response.status_code == 200, response.text
    (request,) = server.core.take()
    return request.prompt_token_ids


@each_api
def test_each_turn_starts_with_the_one_before_and_has_every_note(server, tokenizer, template, api):
    texts = [tokenizer.decode(served(server, api, BODIES[api]("Rules.", turn))) for turn in range(4)]
    assert all(later.startswith(earlier) for earlier, later in pairwise(texts))
    role = "system" if template == TEMPLATES["open"] else "user"
    assert all(f"[{role}]{number} steps left" in texts[-1] for number in (9, 8, 7))
    assert "[system]Rules." in texts[-1]
    assert "billing" not in texts[-1]


def test_a_developers_note_after_two_system_messages_is_answered(server, tokenizer):
    roles = "system", "system", "user", "assistant", "developer", "user"
    body = dict(messages=[{"role": role, "content": f"Text {index}"} for index, role in enumerate(roles)], max_tokens=1)
    assert "[system]Text 0\n\nText 1<|endoftext|>[user]Text 2" in tokenizer.decode(served(server, "chat", body))


@each_api
@pytest.mark.parametrize("has_an_effort", [False, True])
def test_the_commands_get_the_servers_tokens(server, tokenizer, api, has_an_effort):
    body = BODIES[api]("Rules.", 2) | (EFFORTS[api] if has_an_effort else {})
    expected, request = tokenizer.decode(served(server, api, body)), read_request(1, body)
    assert request.path == PATHS[api]
    reader = LogTokenizer(lambda: tokenizer)
    (local,) = reader.prompts(request, reader.chat_of(request))
    assert tokenizer.decode(list(local)) == expected
    assert reader.warnings() == []
    remote = server.post("/tokenize", json=_body_of(chat_form.chat_of(request, LINE, pytest.fail)) | {"model": "m"})
    assert tokenizer.decode(remote.json()["tokens"]) == expected
