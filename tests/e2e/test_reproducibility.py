"""Equal logits and an equal seed give an equal token, whatever else the engine is doing.

The expected tokens are worked out without an engine, so they are the same for every engine here and for every line.
"""

import re

import pytest

from rigs import harness, lookup
from tests.e2e import sampling_options, workloads

ROOMY = dict(async_scheduling=False)
# Sixteen requests need up to 32 blocks. With no reserve, they are let in and then preempted.
CRAMPED = dict(num_gpu_blocks_override=13, max_model_len=512, max_num_batched_tokens=48)
NO_RESERVE = {"VLLM_ASCEND_CACHE_DECODE_RESERVE": "0"}
SPAWN = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
STOCK = {"VLLM_ASCEND_CACHE_ENABLE": "0"}

ENGINES = {
    "roomy": ({"VLLM_LOGGING_LEVEL": "DEBUG"}, ROOMY),
    "cramped_async": (NO_RESERVE, CRAMPED | dict(async_scheduling=True)),
    "two_ranks": ({}, dict(tensor_parallel_size=2, max_num_batched_tokens=200)),
    "two_shards": ({}, dict(tensor_parallel_size=2, additional_config={"enable_reduce_sample": True})),
    "cramped_sync_spawned": (NO_RESERVE | SPAWN, CRAMPED | dict(async_scheduling=False)),
    "batch_invariant": (
        {"VLLM_BATCH_INVARIANT": "1", "VLLM_ASCEND_CACHE_FULL_SORT": "1"},
        dict(additional_config={"enable_async_exponential": True} if harness.LINE == "0.23" else {}),
    ),
}
# `make test` runs every test on one engine, and these tests on two ranks as well.
QUICK_ON_RANKS = ("test_our_classes", "test_in_a_batch", "test_golden_tokens", "test_nothing_is_remembered")
RANKS = "two_shards" if harness.LINE == "0.23" else "two_ranks"


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        quick = ("cramped_async", RANKS if metafunc.function.__name__.startswith(QUICK_ON_RANKS) else None)
        names = [name for name in ENGINES if name != "two_shards" or name == RANKS]
        cases = [pytest.param(name, marks=() if name in quick else pytest.mark.full) for name in names]
        metafunc.parametrize("name", cases, scope="module")


def start(model, directory, env, options):
    options = options | sampling_options.engine_options(directory / "tokenizer")
    return harness.engine(model, directory, env, enable_prefix_caching=True, **options)


@pytest.fixture(scope="module")
def engine(name, lookup_model, tmp_path_factory):
    with start(lookup_model, tmp_path_factory.mktemp(name), *ENGINES[name]) as running:
        yield running


def one_by_one(engine, prompts, options):
    return [engine.tokens([prompt], [each])[0] for prompt, each in zip(prompts, options, strict=True)]


def together_with_row_moves(engine, prompts, options):
    engine.probe("watch_rows")
    tokens = engine.tokens(prompts, options)
    assert min(engine.probe("row_moves")) >= 10
    return tokens


def together_with_preemptions(engine, prompts, options):
    before = engine.metric("vllm:num_preemptions")
    tokens = engine.tokens(prompts, options)
    assert engine.metric("vllm:num_preemptions") - before >= 3
    return tokens


def cold_and_warm(engine, prompts, options):
    pairs = [[engine.generate([p], [o])[0] for _ in range(2)] for p, o in zip(prompts, options, strict=True)]
    assert all(cold.num_cached_tokens == 0 and warm.num_cached_tokens >= 128 for cold, warm in pairs)
    return [[list(pair[which].outputs[0].token_ids) for pair in pairs] for which in (0, 1)]


def growing_requests():
    """Each starts in one block and ends in two."""
    return workloads.seeded(16, (110, 125), (30, 50), salt=2)


def test_our_classes_run_with_no_flag(engine):
    for worker, sampler in engine.probe("classes"):
        for modules in (worker, sampler):
            first_stock = next(module for module in modules if not module.startswith("vllm_ascend_cache."))
            assert first_stock != modules[0] and first_stock.startswith("vllm_ascend._310p.")
    (announcement,) = re.findall("vllm-ascend-cache on release line .*", engine.log())
    assert re.search(f"{harness.LINE}. Active: sampler.*retention", announcement)


def test_one_after_another(engine):
    requests = workloads.seeded(16)
    assert one_by_one(engine, *requests) == lookup.answers(*requests)


def test_in_a_batch_with_row_moves_and_unseeded_neighbours(engine):
    prompts, options = workloads.seeded(48, salt=3)
    neighbours = [dict(max_tokens=7), dict(max_tokens=15, temperature=0)] * 8
    order = sorted(range(64), key=lambda index: index % 16)
    batch = [[(prompts * 2)[index] for index in order], [(options + neighbours)[index] for index in order]]
    tokens = dict(zip(order, together_with_row_moves(engine, *batch), strict=True))
    assert [tokens[index] for index in range(48)] == lookup.answers(prompts, options)


def test_after_preemption(engine, name):
    prompts, options = growing_requests()
    options[::2] = [each | dict(frequency_penalty=-0.5, min_tokens=28, stop_token_ids=[7]) for each in options[::2]]
    run = together_with_preemptions if name.startswith("cramped") else harness.Engine.tokens
    assert run(engine, prompts, options) == lookup.answers(prompts, options)


def test_with_and_without_a_prefix_hit(engine):
    requests = workloads.seeded(4, (200, 400), salt=4)
    cold, warm = cold_and_warm(engine, *requests)
    assert cold == warm == lookup.answers(*requests)


def test_n_answers_take_consecutive_seeds(engine):
    options = dict(seed=2**63 - 2, max_tokens=12)
    (output,) = engine.generate([[1, 2, 3]], [options | dict(n=4)])
    expected = [lookup.answer([1, 2, 3], options | dict(seed=options["seed"] + index)) for index in range(4)]
    assert [list(answer.token_ids) for answer in output.outputs] == expected


def test_every_option_has_vllms_meaning(engine):
    requests = workloads.every_option()
    assert engine.tokens(*requests) == lookup.answers(*requests)


def test_penalties_bias_and_grammars_give_vllms_logits_through_preemptions_and_row_moves(engine, name):
    engine.probe("watch_rows")
    before = engine.metric("vllm:num_preemptions")
    sampling_options.check_logits_against_vllms(engine, (110, 125))
    assert min(engine.probe("row_moves")) >= 5
    assert (engine.metric("vllm:num_preemptions") > before) == name.startswith("cramped")


def test_golden_tokens(engine):
    sampling_options.check_golden_tokens(engine)


def test_thinking_budgets(engine):
    sampling_options.check_thinking_budgets(engine)


def test_unseeded_answers_differ_and_can_be_replayed_from_the_log(engine, name):
    (output,) = engine.generate([[9]], [dict(n=8, max_tokens=20)])
    answers = [list(answer.token_ids) for answer in output.outputs]
    assert len({tuple(answer) for answer in answers}) == 8
    if name == "roomy":
        seeds = re.findall(r"was given seed (-?\d+)", engine.log())[-8:]
        assert one_by_one(engine, [[9]] * 8, [dict(seed=int(seed), max_tokens=20) for seed in seeds]) == answers


def abort_in_mid_answer(llm):
    from vllm import SamplingParams

    engine = llm.llm_engine
    for name, seed in [("seeded", 1), ("unseeded", None)]:
        engine.add_request(
            name, {"prompt_token_ids": [1]}, SamplingParams(seed=seed, max_tokens=500, repetition_penalty=2)
        )
    started = set()
    while len(started) < 2:
        started.update(output.request_id for output in engine.step())
    remembered = llm.collective_rpc("num_remembered")
    engine.abort_request(["seeded", "unseeded"])
    return remembered


def test_nothing_is_remembered_of_finished_or_aborted_requests(engine):
    assert set(map(tuple, engine.run(abort_in_mid_answer))) == {(2, 1, 2, 2)}
    engine.tokens([[1]], [dict(temperature=0, max_tokens=3)])
    assert set(map(tuple, engine.probe("num_remembered"))) == {(0, 0, 0, 0)}


@pytest.fixture(scope="class")
def stock(lookup_model, tmp_path_factory):
    with start(lookup_model, tmp_path_factory.mktemp("stock"), STOCK | NO_RESERVE, CRAMPED) as running:
        yield running


@pytest.mark.full
class TestStock:
    """The same workloads see the faults that the plugin fixes."""

    def test_nothing_of_ours_runs(self, stock):
        assert "vllm_ascend_cache" not in str(stock.probe("classes"))
        assert not re.search("vllm.ascend.cache|VLLM_ASCEND_CACHE", stock.log())

    def test_preemption_changes_the_tokens(self, stock):
        requests = growing_requests()
        assert together_with_preemptions(stock, *requests) != one_by_one(stock, *requests)

    def test_a_prefix_hit_changes_the_chunks_and_so_the_tokens(self, stock):
        cold, warm = cold_and_warm(stock, *workloads.seeded(4, (200, 400), salt=4))
        assert cold != warm

    @pytest.mark.line("0.23")
    def test_row_moves_change_the_tokens(self, stock):
        requests = workloads.seeded(40, (1, 1))  # Never chunked, and never preempted.
        assert together_with_row_moves(stock, *requests) != one_by_one(stock, *requests)
