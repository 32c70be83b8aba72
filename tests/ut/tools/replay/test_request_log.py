"""What needs no tokenizer. `tests/e2e/test_replay_logs.py` has the rest."""

import pytest

from vllm_ascend_cache.tools.json_lines import TraceError
from vllm_ascend_cache.tools.prompts.tokenizing import LogTokenizer
from vllm_ascend_cache.tools.replay.caches.dense import replay
from vllm_ascend_cache.tools.replay.logs import LogTracer
from vllm_ascend_cache.tools.replay.reader import TraceReader
from vllm_ascend_cache.tools.request_log import read_request


def hits(*lines):
    reader, tokenizer = TraceReader(), LogTokenizer(lambda: pytest.fail("token ids need no tokenizer"))
    reader.add("", LogTracer(tokenizer, 2).trace_lines(enumerate(lines, 1)))
    return list(replay(reader.merged().prompts, "lru", 100))


def test_bodies_come_back_whole_with_their_path():
    chat, completion = {"messages": [{"role": "user", "content": "Hi"}], "seed": 3}, {"prompt": ""}
    batched = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": chat}
    assert [read_request(1, batched)[:3], read_request(4, completion)[:3]] == [
        (1, "/v1/chat/completions", chat),
        (4, "/v1/completions", completion),
    ]


@pytest.mark.parametrize(
    ("fields", "url", "path"),
    [
        ({"thinking": {"type": "disabled"}}, None, "/v1/messages"),
        ({"thinking": {"type": "disabled"}, "tools": [{"function": {}}]}, None, "/v1/chat/completions"),
        ({"thinking": {"type": "disabled"}}, "/v1/chat/completions", "/v1/chat/completions"),
        ({}, "/v1/messages?beta=true", "/v1/messages"),
    ],
)
def test_a_lines_url_or_else_its_fields_give_its_route(fields, url, path):
    assert read_request(1, {"url": url, "body": {"messages": []} | fields}).path == path


def test_each_prompt_of_a_list_is_a_request():
    assert hits({"prompt": [1, 2, 3, 4, 5]}, {"prompt": [[1, 2, 3, 4], [1, 2, 4, 3], [3, 4]]}) == [0, 2, 1, 0]


@pytest.mark.parametrize("field", ["cache_salt", "model"])
def test_another_salt_or_adapter_shares_nothing(field):
    assert hits(*({"prompt": [1, 2], field: value} for value in (None, "a", "b", "a"))) == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ({"body": "{}"}, "`body` must be a JSON object"),
        ({"url": "/v1/embeddings", "body": {"input": "a"}}, "neither `messages` nor `prompt`"),
        ({"prompt": 7}, "got `int` - at `prompt`"),
        ({"prompt": []}, "must be text, token ids"),
        ({"prompt": [1, "a"]}, "must be text, token ids"),
        ({"prompt": "\ud83d"}, "surrogate"),
        ({"prompt": [1], "cache_salt": []}, "cache_salt"),
        ({"messages": [{"content": "a"}]}, r"missing required field `role` - at `messages\[0\]`"),
    ],
)
def test_bad_request_is_named_with_its_cause(line, cause):
    with pytest.raises(TraceError, match=f"^line 2: .*{cause}"):
        hits({"prompt": [1]}, line)
