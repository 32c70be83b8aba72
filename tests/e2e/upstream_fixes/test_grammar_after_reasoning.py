"""With drafts, what follows the end of reasoning obeys the grammar, and a seed gives the same tokens as without."""

import pytest
import transformers as hf

from rigs import harness, lookup
from tests.e2e import sampling_options
from tests.e2e.test_speculation import NGRAM, mtp
from tests.e2e.upstream_fixes.support import STOCK, on_lines_of

# Two tokens of the lookup model's vocabulary become the markers.
PIECES = [*sampling_options.PIECES[:-3], "<think>", "</think>", sampling_options.PIECES[-1]]
X, Y, Z, START, END = map(PIECES.index, ["x", "y", "z", "<think>", "</think>"])
# It has the end of reasoning before each token, so that n-grams draft across it.
PROMPT = [START, X, END, Y, Z, Y, END, X, X, Z, END, Y, Z, Y, Z, START]
# The grammar has a state, so a token that it was not given shows.
FREE = dict(allowed_token_ids=[X, Y, Z, END], temperature=2, max_tokens=20)
OPTIONS = [FREE | dict(seed=seed, regex="(y[xz]){30}") for seed in range(32)]


def expected(options):
    output = []
    while len(output) < options["max_tokens"]:
        if END in output:
            is_odd = (len(output) - output.index(END) - 1) % 2
            options = options | dict(allowed_token_ids=[X, Z] if is_odd else [Y])
        output.append(lookup.draw(lookup.adjusted_logits(PROMPT, output, options), options, len(output)))
    return output


def answers(model, directory, env=None, prompt=PROMPT, asked=OPTIONS, **options):
    vocab = {piece: index for index, piece in enumerate(PIECES)}
    hf.GPT2Tokenizer(vocab, [], eos_token=None, bos_token=None, unk_token=None).save_pretrained(directory)
    with harness.engine(model, directory, env, tokenizer=str(directory), reasoning_parser="qwen3", **options) as engine:
        return [tokens for tokens, _ in engine.run(sampling_options.generate, [prompt] * len(asked), asked)]


@pytest.mark.full
@pytest.mark.parametrize(
    ("model", "options"),
    [
        pytest.param("lookup", dict(speculative_config=NGRAM), id="ngram", marks=pytest.mark.line("0.23", "0.30")),
        pytest.param("hybrid_lookup", mtp(3, async_scheduling=True), id="mtp_async"),
        pytest.param("lookup", dict(async_scheduling=True), id="no_drafts", marks=pytest.mark.line("0.23")),
    ],
)
def test_the_grammar_starts_right_after_the_reasoning(request, tmp_path, model, options):
    assert answers(request.getfixturevalue(f"{model}_model"), tmp_path, **options) == list(map(expected, OPTIONS))


@pytest.mark.full
@on_lines_of("scheduler.grammar_after_reasoning")
def test_with_stock_an_answer_breaks_the_grammar(lookup_model, tmp_path):
    """It is greedy, since stock verifies other drafts in float64. Left alone, the model alternates the two tokens."""
    asked = dict(allowed_token_ids=[X, END], temperature=0, max_tokens=8, regex="x{30}")
    prompt = [START, X, END, X, END, X, START]
    (tokens,) = answers(lookup_model, tmp_path, STOCK, prompt, [asked], speculative_config=NGRAM)
    assert tokens[:4] == [X, END, X, END]
