"""The ids that `serve` gives to conversations. tests/host shows that the router follows them."""

from contextlib import ExitStack

import pytest

from vllm_ascend_cache.tools.serve.conversations import Conversations

SHAPES = {
    "text": lambda *turns: {"prompt": "".join(turns)},
    "tokens": lambda *turns: {"prompt": list("".join(turns).encode())},
    "one growing message": lambda *turns: {"messages": [{"role": "user", "content": "".join(turns)}]},
    "messages": lambda *turns: {"system": turns[0], "messages": [{"content": turn} for turn in turns[1:]]},
    "responses": lambda *turns: {"instructions": turns[0], "input": [{"content": turn} for turn in turns[1:]]},
}


@pytest.fixture
def id_of():
    conversations = Conversations()

    def ask(body, salt=None):
        with conversations.id_of(body, salt) as found:
            return found

    return ask


@pytest.mark.parametrize("shared", [0, 250, 254, 255, 256, 1000])
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_conversations_that_begin_alike_stay_apart_and_each_keeps_its_id(id_of, shape, shared):
    firsts = [("s" * shared, question) for question in ("a", "b", "问题")]
    ids = [id_of(shape(*first)) for first in firsts]
    assert len({*ids, id_of(shape(*firsts[0]), salt="another")}) == 4
    for more in (["?"], ["?", "x" * 300], ["edited"]):
        assert [id_of(shape(*first, *more)) for first in firsts] == ids


def test_a_crowd_that_continues_one_request_is_spread_out():
    conversations = Conversations()
    with conversations.id_of({"prompt": "Rules."}, None):
        pass
    with ExitStack() as stack:
        ids = [stack.enter_context(conversations.id_of({"prompt": f"Rules. {at}."}, None)) for at in range(20)]
    assert max(map(ids.count, ids)) == 4


@pytest.mark.parametrize("body", [{}, {"messages": 1}, {"prompt": ""}])
def test_a_body_with_no_prompt_has_no_id(id_of, body):
    assert id_of(body) is None
