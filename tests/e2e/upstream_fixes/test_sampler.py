"""A user's logits processors see the tokens drawn, and a sampling mask has the tokens that could have been."""

import numpy as np
import pytest

from rigs import harness, lookup
from rigs.sampling import reference
from tests.e2e.test_speculation import mtp
from tests.e2e.upstream_fixes.support import STOCK, on_lines_of

FULL = pytest.mark.full
PROCESSOR = "tests.e2e.upstream_fixes.no_repeats:NoRepeats"
FEW = dict(allowed_token_ids=list(range(40, 52)), max_tokens=12, detokenize=False)
NO_REPEATS = FEW | dict(extra_args={"no_repeats": True})
MASKS = dict(return_sampling_mask=True, logprobs_mode="processed_logprobs")


def start(request, directory, has_drafts, env=None, **options):
    model = request.getfixturevalue("hybrid_lookup_model" if has_drafts else "lookup_model")
    options |= (mtp(2) if has_drafts else {}) | dict(skip_tokenizer_init=not has_drafts, async_scheduling=True)
    return harness.engine(model, directory, env, **options)


def without_repeats(prompt, options):
    output = []
    while len(output) < options["max_tokens"]:
        logits = lookup.adjusted_logits(prompt, output, options)
        logits[output] = -1e4
        output.append(lookup.draw(logits, options, len(output)))
    return output


def as_a_plugin(directory, monkeypatch):
    (package := directory / "no_repeats-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: no_repeats\nVersion: 1\n")
    (package / "entry_points.txt").write_text(f"[vllm.logits_processors]\nno_repeats = {PROCESSOR}\n")
    monkeypatch.syspath_prepend(directory)


@pytest.mark.parametrize(
    "how",
    [
        pytest.param("named", marks=harness.full_except_on("0.35" if harness.LINE == "0.35" else "0.23")),
        pytest.param("plugin", marks=FULL),
        pytest.param("drafts", marks=[FULL, pytest.mark.line("0.35")]),
    ],
)
def test_a_processor_sees_the_tokens_drawn_and_other_requests_keep_theirs(request, tmp_path, monkeypatch, how):
    if how == "plugin":
        as_a_plugin(tmp_path, monkeypatch)
    prompts = [[5, 6], [7], [8, 9, 10], [11]]
    options = [NO_REPEATS | dict(temperature=0), FEW | dict(seed=1, max_tokens=20), NO_REPEATS | dict(seed=2)]
    options.append(NO_REPEATS | dict(seed=3, temperature=0.5, presence_penalty=0.1, max_tokens=7))
    answers = [without_repeats if "extra_args" in one else lookup.answer for one in options]
    expected = [answer(prompt, one) for answer, prompt, one in zip(answers, prompts, options, strict=True)]
    with start(request, tmp_path, how == "drafts", logits_processors=[PROCESSOR] * (how != "plugin")) as engine:
        assert engine.tokens(prompts[:1], options[:1]) == expected[:1]
        assert engine.tokens(prompts, options) == expected


@FULL
def test_with_stock_a_processor_does_not_see_them(request, tmp_path):
    with start(request, tmp_path, False, STOCK, logits_processors=[PROCESSOR]) as engine:
        (tokens,) = engine.tokens([[5, 6]], [NO_REPEATS | dict(temperature=0)])
    assert len(set(tokens)) < len(tokens)


@FULL
@on_lines_of("worker.ignored_sampling_mask")
@pytest.mark.parametrize("has_drafts", [False, True])
def test_a_sampling_mask_has_the_tokens_that_could_have_been_drawn(request, tmp_path, has_drafts):
    filters = [dict(top_k=5, temperature=0.3), dict(top_k=400, top_p=0.9), dict(top_k=30, min_p=0.1, temperature=2)]
    filters.append(dict(top_k=20, temperature=2))
    options = [one | dict(seed=seed, max_tokens=9, detokenize=False) for seed, one in enumerate(filters)]
    options[-1] |= FEW
    with start(request, tmp_path, has_drafts, **MASKS) as engine:
        answers = [output.outputs[0] for output in engine.generate([[5]] * 4, options)]
    for answer, its_filters, its_options in zip(answers, filters, options, strict=True):
        tokens = list(answer.token_ids)
        assert tokens == lookup.answer([5], its_options)
        rows = [lookup.adjusted_logits([5], tokens[:count], its_options) for count in range(len(tokens))]
        assert answer.sampling_mask.token_ids == [
            np.flatnonzero(reference(one, **its_filters)).tolist() for one in rows
        ]


@FULL
@on_lines_of("worker.ignored_sampling_mask")
def test_stock_gives_no_sampling_mask(request, tmp_path):
    with start(request, tmp_path, False, STOCK, **MASKS) as engine:
        (output,) = engine.generate([[5]], [dict(top_k=5, max_tokens=2)])
    assert output.outputs[0].sampling_mask is None
