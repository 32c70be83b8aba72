"""Qwen3.5's processor sends a table of patches or, on 0.35, the image as it came. The request check takes both."""

import pytest
import torch
import transformers as hf

from rigs import harness
from rigs.media import VIDEO, image, prompt, video

OPTIONS = dict(mamba_ssm_cache_dtype="float16", limit_mm_per_prompt={"image": 2, "video": 1}, max_num_seqs=2)
FIRST_TOKEN = [dict(temperature=0, max_tokens=1, logprobs=1)]

pytestmark = harness.full_except_on("0.35")


@pytest.fixture(scope="module")
def engine(hybrid_model, tmp_path_factory):
    with harness.engine(hybrid_model, tmp_path_factory.mktemp("layouts"), **OPTIONS) as running:
        yield running


@pytest.mark.parametrize(
    ("images", "options"),
    [
        ([image(1)], {}),
        ([image(2, 75, 190, 3), image(3, 64, 64)], {}),
        ([image(4)], {"do_resize": False}),
    ],
    ids=["square", "resized, and grey", "patches made on the host"],
)
def test_an_image_is_answered_as_transformers_does(engine, hybrid_model, images, options):
    question = prompt("See ", *images, mm_processor_kwargs=options)
    (output,) = engine.generate([question], FIRST_TOKEN)
    (token,), (logprobs,) = output.outputs[0].token_ids, output.outputs[0].logprobs

    processor = hf.AutoProcessor.from_pretrained(hybrid_model)
    inputs = processor(text=question["prompt"], images=images, return_tensors="pt", **options)
    model = hf.Qwen3_5ForConditionalGeneration.from_pretrained(hybrid_model, dtype=torch.float32)
    expected = model(**inputs).logits[0, -1].log_softmax(0)[token].item()
    assert logprobs[token].logprob == pytest.approx(expected, abs=0.03)


def test_a_video_is_answered(engine):
    (tokens,) = engine.tokens([{"prompt": VIDEO, "multi_modal_data": {"video": [video(1)]}}], FIRST_TOKEN)
    assert len(tokens) == 1


def _refusal(llm, question):
    with pytest.raises(ValueError) as refusal:
        llm.generate([question], use_tqdm=False)
    return str(refusal.value)


@pytest.mark.parametrize("options", [{"merge_size": 1}, {"do_resize": False, "temporal_patch_size": 1}], ids=str)
def test_options_that_would_end_the_engine_are_still_refused(engine, options):
    assert "mm_processor_kwargs" in engine.run(_refusal, prompt("See ", image(5), mm_processor_kwargs=options))
    assert len(engine.tokens([prompt("See ", image(5))], FIRST_TOKEN)[0]) == 1
