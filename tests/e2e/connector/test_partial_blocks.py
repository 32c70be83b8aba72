"""--prefix-match-unit on a real hybrid engine with tiers. Hugging Face's model is the judge."""

import pytest

from rigs.tiers import ask, count, disk, prompt, reset, settle, start, wipe
from tests.e2e.connector.test_hybrid import BLOCK, ENGINES, GREEDY, judge  # noqa: F401
from tests.e2e.upstream_fixes.support import without

pytestmark = pytest.mark.line("0.30", "0.35")

UNIT = 64
NAMES = [pytest.param(one, marks=() if one == "mtp_async" else pytest.mark.full) for one in ENGINES]


def options_of(name):
    return ENGINES[name] | dict(prefix_match_unit=UNIT, num_gpu_blocks_override=64)


@pytest.fixture(scope="module", params=NAMES)
def engine(request, hybrid_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    with start(hybrid_model, directory, disk(directory / "disk"), **options_of(request.param)) as running:
        yield running


def conversions_in(engine, tokens):
    engine.probe("start_counting")
    _, cached = ask(engine, tokens, **GREEDY)
    return engine.probe("num_conversions")[0], cached


def test_turns_that_hit_inside_a_block_get_a_cold_engines_answers(engine, judge):  # noqa: F811
    turns = [prompt(BLOCK + 2 * UNIT + 9)]
    turns += [turns[0] + prompt(UNIT), turns[0] + prompt(BLOCK)]
    cold = []
    for tokens in turns:
        reset(engine, external=True)
        cold.append(ask(engine, tokens, **GREEDY)[0])
    reset(engine, external=True)
    ask(engine, turns[0], **GREEDY)
    for tokens, expected in zip(turns[1:], cold[1:], strict=True):
        answer, cached = ask(engine, tokens, **GREEDY)
        judge(tokens, answer)
        assert cached in (BLOCK + UNIT, BLOCK + 2 * UNIT)
        assert [token for token, _ in answer] == [token for token, _ in expected]


def test_the_copy_of_the_shared_block_converts_no_tensor(engine):
    ask(engine, first := prompt(2 * UNIT + 9), **GREEDY)
    num_conversions, cached = conversions_in(engine, first + prompt(UNIT))
    assert cached >= UNIT
    assert num_conversions == 0


def test_the_host_restores_a_prompts_end_inside_a_block(engine, judge):  # noqa: F811
    tokens = prompt(2 * BLOCK + 2 * UNIT + 9)
    ask(engine, tokens, **GREEDY)
    for least in (2 * BLOCK + UNIT, 2 * BLOCK + 2 * UNIT):
        wipe(engine, value=0)
        before = count(engine, "host", "hits")
        answer, cached = ask(engine, tokens := tokens + prompt(UNIT), **GREEDY)
        judge(tokens, answer)
        assert cached == count(engine, "host", "hits") - before
        assert cached in (least, least + UNIT)


@pytest.mark.full
@pytest.mark.parametrize("name", ["mtp_async", "plain_sync"])
def test_a_restart_restores_every_whole_block_that_was_stored_with_the_same_unit(name, hybrid_model, judge, tmp_path):  # noqa: F811
    tokens, hits = prompt(2 * BLOCK + 2 * UNIT + 9), []
    for number, unit in enumerate([None, UNIT, UNIT, None]):
        options = options_of(name) | dict(prefix_match_unit=unit)
        with start(hybrid_model, tmp_path / str(number), disk(tmp_path / "disk"), **options) as engine:
            answer, _ = ask(engine, tokens, **GREEDY)
            judge(tokens, answer)
            settle(engine)
            hits.append(count(engine, "disk", "hits"))
    assert hits == [0, 0, 2 * BLOCK, 2 * BLOCK]


@pytest.mark.full
def test_the_stock_copy_converts_whole_tensors(hybrid_model, tmp_path):
    options = options_of("plain_sync") | without("worker.converting_block_copy")
    with start(hybrid_model, tmp_path, {}, **options) as engine:
        ask(engine, first := prompt(2 * UNIT + 9), **GREEDY)
        num_conversions, cached = conversions_in(engine, first + prompt(UNIT))
    assert cached == 2 * UNIT
    assert num_conversions >= 14
