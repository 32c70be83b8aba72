"""Each recipe of `serve` on a tiny model of its kind: with graphs, and without them after a restart."""

import copy

import pytest

from rigs import media, recipes
from rigs.tiers import EXACT, IS_SIMULATED, SEEDED, answer_of, ask, count, disk, prompt, settle, start, wipe

# Only sizes differ from the recipe.
TINY = dict(max_model_len=1024, max_num_batched_tokens=512, kv_offloading_size=0.2, enforce_eager=False)
NUM_TOKENS = 12
IN_MAKE_TEST = "w8a8sc"


def questions(recipe):
    if recipe == "vision":
        return [media.prompt("One, two. " * 70, media.image(seed)) for seed in range(2)]
    return [prompt(3 * 256 + 9) for _ in range(2)]


def ask_alone(engine, question):
    return ask(engine, question, max_tokens=NUM_TOKENS)


def tokens(answer):
    return [token for token, _ in answer]


@pytest.mark.parametrize(
    "recipe", [pytest.param(name, marks=() if name == IN_MAKE_TEST else pytest.mark.full) for name in recipes.MODELS]
)
def test_a_recipe_gives_the_same_tokens_and_bytes_with_graphs_and_without(recipe, tmp_path):
    (model := tmp_path / "model").mkdir()
    recipes.MODELS[recipe](model)
    options = recipes.engine_options(recipe) | TINY
    options["skip_tokenizer_init"] = not (model / "tokenizer.json").exists()
    eager = {name: value for name, value in options.items() if name != "compilation_config"} | {"enforce_eager": True}
    env, (first, second) = EXACT | disk(tmp_path / "disk"), questions(recipe)

    with start(model, tmp_path / "eager", EXACT, **copy.deepcopy(eager)) as engine:
        wipe(engine, value=0)
        expected = [ask_alone(engine, question)[0] for question in (first, second)]
        eager_bytes = engine.probe("stored_digests")

    with start(model, tmp_path / "graphs", env, **copy.deepcopy(options)) as engine:
        assert "Idle: nothing." in engine.log()
        wipe(engine, value=0)
        engine.probe("start_counting")
        computed, num_cached = ask_alone(engine, first)
        assert (tokens(computed), num_cached) == (tokens(expected[0]), 0)
        assert not IS_SIMULATED or all(counts["replays"] for counts in engine.probe("stop_counting"))
        # A device hit, in a batch that the graph pads.
        outputs = engine.generate([first, second, prompt(5)], [SEEDED | dict(max_tokens=NUM_TOKENS)] * 3)
        assert [tokens(answer_of(output)) for output in outputs[:2]] == list(map(tokens, expected))
        assert outputs[0].num_cached_tokens >= 128 and count(engine, "host", "hits") == 0

    with start(model, tmp_path / "restarted", env, **options) as engine:
        wipe(engine, value=0)
        restored, num_cached = ask_alone(engine, first)
        assert tokens(restored) == tokens(expected[0])
        assert num_cached == count(engine, "disk", "hits") >= 128
        for loaded, stored in zip(engine.probe("loaded_digests"), eager_bytes, strict=True):
            assert all(ours and set(ours) <= set(theirs) for ours, theirs in zip(loaded, stored, strict=True))


@pytest.mark.full
def test_the_hybrid_recipe_answers_images_as_stock_does_and_restores_them(hybrid_model, tmp_path):
    options = recipes.engine_options("hybrid") | TINY | dict(limit_mm_per_prompt={"image": 2, "video": 0})
    # Stock has no tiers here, and needs no drafts to give the expected tokens.
    plain = dict(mamba_ssm_cache_dtype="float16", limit_mm_per_prompt=options["limit_mm_per_prompt"])
    pictures = media.image(0), media.image(1, 75, 190, 3)
    question = media.prompt("See ", *pictures)
    question["prompt"] += " One, two." * 150
    greedy = dict(temperature=0, max_tokens=NUM_TOKENS)

    with start(hybrid_model, tmp_path / "stock", {"VLLM_ASCEND_CACHE_ENABLE": "0"}, **plain) as engine:
        expected = tokens(ask(engine, question, **greedy)[0])
    with start(hybrid_model, tmp_path / "ours", EXACT | disk(tmp_path / "disk"), **options) as engine:
        assert "Idle: nothing." in engine.log()
        computed, num_cached = ask(engine, question, **greedy)
        assert (tokens(computed), num_cached) == (expected, 0)
        settle(engine)
        wipe(engine, value=0)
        restored, num_cached = ask(engine, question, **greedy)
        assert tokens(restored) == expected
        assert num_cached == count(engine, "host", "hits") >= 128
        other = question | {"multi_modal_data": {"image": list(pictures[::-1])}}
        assert ask(engine, other, **greedy)[1] == 0


@pytest.mark.full
def test_tiers_with_nothing_to_do_add_no_launch_and_no_wait_to_a_decode_step(dense_model, tmp_path):
    options = recipes.engine_options("dense") | TINY | dict(skip_tokenizer_init=True, async_scheduling=False)
    counts = []
    for name, size in [("tiers", 0.1), ("none", None)]:
        env = disk(tmp_path / "disk") if size else {}
        with start(
            dense_model, tmp_path / name, env, **copy.deepcopy(options) | {"kv_offloading_size": size}
        ) as engine:
            ask(engine, [1, 2, 3], max_tokens=20)
            if size:
                settle(engine)
            totals = []
            for num_tokens in (20, 40):
                engine.probe("start_counting")
                ask(engine, [1, 2, 3], max_tokens=num_tokens)
                totals += engine.probe("stop_counting")
            counts.append({name: (totals[1][name] - totals[0][name]) / 20 for name in totals[0]})
    print(counts)
    assert counts[0] == counts[1]
    assert counts[0]["replays"] == 1
