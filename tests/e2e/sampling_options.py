"""Checks of penalties, logit bias, grammars and thinking budgets, for any engine that runs the lookup model."""

import random
import re
import string
from itertools import product

import torch
import transformers as hf
from tokenizers.pre_tokenizers import ByteLevel

from rigs import lookup
from tests.e2e import workloads

PAIRS = ["".join(pair) for pair in product(string.ascii_lowercase + "012", repeat=2)]
PIECES = [*sorted(ByteLevel.alphabet()), *PAIRS[: lookup.VOCAB - 257], "<|endoftext|>"]
# Too long to end. What it allows depends on the tokens so far.
REGEX = "([a-m][n-z]){100}"
START, END = [PIECES.index("<")], [PIECES.index("!"), PIECES.index(">")]

# Recorded at 144c3c7. A failure here means that the change is wrong, never that the tokens need updating.
GOLDEN = [
    (
        dict(repetition_penalty=1.3, presence_penalty=1.5, top_k=20, top_p=0.8, temperature=0.7),
        [842, 51, 885, 879, 974, 100, 728, 301, 908, 935],
    ),
    (dict(frequency_penalty=0.7, allowed_token_ids=[3, 4, 5, 6], top_p=0.9), [4, 3, 5, 4, 6, 5, 4, 3, 5, 4]),
    (dict(regex=REGEX, top_k=20, top_p=0.95, temperature=2), [333, 331, 509, 503, 387, 298, 503, 421, 302, 504]),
    (dict(regex=REGEX, repetition_penalty=1.05), [450, 339, 537, 535, 418, 599, 423, 507, 72, 903]),
    (
        dict(logit_bias={5: 9.3, 600: 8.1}, presence_penalty=0.5, top_k=5),
        [747, 5, 383, 631, 600, 441, 981, 5, 209, 167],
    ),
]


def engine_options(directory):
    """A tokenizer that names no end of sequence, so that answers are as long as with none."""
    vocab = {piece: index for index, piece in enumerate(PIECES)}
    hf.GPT2Tokenizer(vocab, [], eos_token=None, bos_token=None, unk_token=None).save_pretrained(directory)
    reasoning = dict(reasoning_start_str="<", reasoning_end_str="!>")
    return dict(tokenizer=str(directory), reasoning_config=reasoning, logprobs_mode="processed_logits", max_logprobs=-1)


def generate(llm, prompts, options):
    """In the engine's process. Each answer's tokens, and its logits as a tensor if it asked for them."""
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    def params(regex=None, **fields):
        return SamplingParams(
            structured_outputs=regex and StructuredOutputsParams(regex=regex), detokenize=False, **fields
        )

    def table(reports):
        return (
            reports and torch.tensor([[row[token].logprob for token in range(lookup.VOCAB)] for row in reports]).numpy()
        )

    outputs = llm.generate(
        [{"prompt_token_ids": ids} for ids in prompts], [params(**one) for one in options], use_tqdm=False
    )
    return [(list(output.outputs[0].token_ids), table(output.outputs[0].logprobs)) for output in outputs]


def golden_requests(with_bias=True):
    cases = [case for case in GOLDEN if with_bias or "logit_bias" not in case[0]]
    options = [dict(seed=seed, max_tokens=10, **each) for seed, (each, _) in enumerate(cases)]
    return [[3, 900, 5, 77]] * len(cases), options, [tokens for _, tokens in cases]


def check_golden_tokens(engine, with_bias=True):
    prompts, options, expected = golden_requests(with_bias)
    assert [tokens for tokens, _ in engine.run(generate, prompts, options)] == expected


def check_logits_against_vllms(engine, prompt_lengths, with_bias=True):
    """Random options, at a temperature low enough for tokens to repeat and for drafts to be accepted."""
    rng = random.Random(0)
    prompts, options = workloads.seeded(16, prompt_lengths, (20, 36), salt=8)
    choices = dict(repetition_penalty=[0.8, 1.05, 1.7], frequency_penalty=[-0.6, 0.3], presence_penalty=[-2, 1.5])
    choices |= dict(regex=[REGEX]) | (dict(logit_bias=[{5: 7.7, 300: -3.1}, {301: 12.2}]) if with_bias else {})
    for index, each in enumerate(options):
        picked = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.45}
        options[index] = dict(seed=each["seed"], max_tokens=each["max_tokens"], temperature=0.5, logprobs=-1, **picked)
    assert all(any(name in each for each in options) for name in choices)
    for prompt, each, (tokens, logits) in zip(prompts, options, engine.run(generate, prompts, options), strict=True):
        assert len(tokens) == each["max_tokens"]
        torch.testing.assert_close(torch.from_numpy(logits), _vllms_logits(prompt, tokens, each) / 0.5)


def _vllms_logits(prompt, tokens, options):
    """For each position of the answer, with vLLM's own penalties on the CPU."""
    from vllm.model_executor.layers.utils import apply_penalties

    count = len(tokens)
    logits = lookup.TABLE[[prompt[-1], *tokens[:-1]]].float()
    for position in range(count) if "regex" in options else ():
        is_odd = len("".join(PIECES[token] for token in tokens[:position])) % 2
        allowed = re.compile("[n-z][a-m]?" if is_odd else "[a-m][n-z]?")
        logits[position, [not allowed.fullmatch(piece) for piece in PIECES]] = -torch.inf
    for token, bias in options.get("logit_bias", {}).items():
        logits[:, token] += bias
    outputs = torch.tensor([tokens[:position] + [lookup.VOCAB] * (count - position) for position in range(count)])
    defaults = dict(presence_penalty=0.0, frequency_penalty=0.0, repetition_penalty=1.0)
    penalties = [torch.full((count,), float(options.get(name, default))) for name, default in defaults.items()]
    return apply_penalties(logits, torch.tensor([prompt] * count), outputs, *penalties)


def check_thinking_budgets(engine):
    """The tokens are those without a budget, but for the end marker, which comes when the budget is spent."""
    prompts = [[7, *START], [7, *START, 9, 9], [*START, 9, *END, 7], [*START]]
    free = dict(max_tokens=12, temperature=0.3, allowed_token_ids=list(range(300, lookup.VOCAB)))
    options = [free | dict(seed=seed, thinking_token_budget=budget) for seed, budget in enumerate([5, 5, 0, 0])]
    answers = [tokens for tokens, _ in engine.run(generate, prompts, options)]
    for prompt, each, tokens, closes_at in zip(prompts, options, answers, [5, 3, None, 0], strict=True):
        expected = []
        while len(expected) < 12:
            if len(expected) == closes_at:
                expected += END
            expected.append(lookup.draw(lookup.adjusted_logits(prompt, expected, each), each, len(expected)))
        assert tokens == expected
