"""Every model answers as transformers does, however its KV came about, or is refused for the catalogue's reason."""

import math
import re

import pytest

from rigs import harness, tiers
from rigs.architectures.multimodal import TAIL
from rigs.harness import LINE
from tests.e2e.conformance import judging
from tests.e2e.conformance.catalogue import HYBRID_BLOCK, MODELS


def each(is_chosen):
    def case(model):
        marks = harness.full_except_on(model.quick_on)
        return pytest.param(model, id=model.build.__name__, marks=marks)

    return pytest.mark.parametrize("model", [case(model) for model in MODELS if is_chosen(model)])


@pytest.fixture(scope="module", autouse=True)
def inspected(request):
    chosen = [item.callspec.params["model"] for item in request.session.items if item.module is request.module]
    architectures = {model.architecture for model in chosen}
    # vLLM looks at these before it makes a reranker of a generating model.
    if any(model.task == "classify" for model in chosen):
        architectures |= {"TransformersForSequenceClassification", "TransformersMultiModalForSequenceClassification"}
    harness.inspect_models(architectures)


def start(model, tiny, directory, **options):
    """With a disk tier, and no limit on the length of a model that has a window."""
    defaults = dict(max_model_len=None) if model.window else {}
    # The longest prompts are cut into chunks, but an encoder takes each in one step.
    defaults.update(num_gpu_blocks_override=48, max_num_batched_tokens=512 if model.block else 1024)
    env = tiers.disk(directory / "disk")
    return tiers.start(directory / "model", directory, env, **defaults | tiny.options | options)


def samples_of(model, tiny):
    """On both sides of a block, and up to any window. The second block ends within an image or a sound."""
    block = model.block or tiers.BLOCK
    lengths = model.lengths or (40, block - 1, block, block + 1, 2 * block + TAIL + 6)
    if model.window:
        longest = model.window - (judging.ANSWER_TOKENS if model.task == "generate" else 0)
        lengths = (*(length for length in lengths if length < longest), longest)
    samples = [tiny.sample(length) for length in lengths]
    assert tuple(len(sample.tokens) for sample in samples) == lengths
    return samples


def reusable(model, sample):
    """Its whole blocks, but for the last token, which is always computed."""
    return (len(sample.tokens) - 1) // model.block * model.block if model.block else 0


def check(stage, measure, tiny, samples, outputs):
    pairs = zip(samples, outputs, strict=True)
    errors = {len(sample.tokens): round(measure(tiny.reference, sample, output), 4) for sample, output in pairs}
    print(f"{stage}: the errors by length are {errors}")
    assert all(error < judging.TOLERANCE for error in errors.values()), f"{stage}: {errors}"


def check_window(model, tiny, ask):
    """A prompt beyond it is refused, and the error gives the limit."""
    from vllm.exceptions import VLLMValidationError

    if model.window:
        with pytest.raises((ValueError, VLLMValidationError), match=rf"maximum \w+ length \w+ {model.window}\b"):
            ask([tiny.sample(model.window + 1)])


@each(lambda model: model.task == "generate" and LINE not in model.refusals)
def test_logprobs_are_right_cold_after_a_device_hit_and_after_a_restore(model, tmp_path):
    tiny = model.build(tmp_path / "model")
    samples = samples_of(model, tiny)

    def ask(stage, nearest, hits):
        outputs = judging.generate(engine, samples, nearest)
        check(stage, judging.logprob_error, tiny, samples, outputs)
        reports = [output.kv_transfer_params["ascend_cache_hits"] for output in outputs]
        assert [(report[nearest], sum(report.values())) for report in reports] == [(hit, hit) for hit in hits]

    with start(model, tiny, tmp_path) as engine:
        hits = [reusable(model, sample) for sample in samples]
        ask("cold", "device", [0] * len(samples))
        ask("device hit", "device", hits)
        tiers.settle(engine)
        tiers.wipe(engine, value=0 if model.block == HYBRID_BLOCK else math.nan)
        ask("restore", "disk", hits)
        check_window(model, tiny, lambda beyond: judging.generate(engine, beyond, "device"))


@each(lambda model: model.task != "generate" and LINE not in model.refusals)
def test_vectors_are_right_cold_and_after_a_device_hit(model, tmp_path):
    tiny = model.build(tmp_path / "model")
    samples = samples_of(model, tiny)

    def ask(stage, hits):
        outputs = judging.pool(engine, samples, model.task)
        check(stage, judging.vector_error, tiny, samples, outputs)
        assert [output.num_cached_tokens for output in outputs] == hits

    with start(model, tiny, tmp_path) as engine:
        assert "A pooling model cannot use KV tiers" in engine.log()
        ask("cold", [0] * len(samples))
        ask("again", [reusable(model, sample) for sample in samples])
        check_window(model, tiny, lambda beyond: judging.pool(engine, beyond, model.task))


@each(lambda model: LINE in model.refusals)
def test_a_model_that_would_be_wrong_is_refused_at_start_up(model, tmp_path):
    tiny = model.build(tmp_path / "model")
    with pytest.raises(AssertionError) as failure, start(model, tiny, tmp_path):
        pass
    assert re.search(model.refusals[LINE].error, f"{failure.value}{(tmp_path / 'engine.log').read_text()}")
