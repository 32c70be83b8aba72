"""What stock does with media that are not Qwen3's. When a test fails, upstream has changed, and a fix may go."""

import pytest

from rigs import harness, media, media_models
from rigs.media_models import CLIP, clips
from tests.e2e.upstream_fixes.support import STOCK, assert_ends_the_engine, on_lines_of

pytestmark = pytest.mark.full

FATAL = "EngineCore encountered a fatal error"


def _length(llm, prompt):
    (rendered,) = llm.llm_engine.renderer.render_cmpl([prompt])
    return len(rendered["prompt_token_ids"])


@on_lines_of("requests.half_cached")
@on_lines_of("requests.video_time")
def test_a_video_keeps_the_layout_of_another_sound_and_a_low_rate_ends_the_engine(omni_model, tmp_path):
    options = dict(limit_mm_per_prompt={"image": 0, "video": 1, "audio": 1}, skip_mm_profiling=True)
    with harness.engine(omni_model, tmp_path, STOCK, **options) as engine:
        short, long = (engine.run(_length, clips(clip)) for clip in [(0, 1), (1, 3)])
        assert engine.run(_length, clips((0, 3))) == short < long

        slow = {"prompt": CLIP, "multi_modal_data": {"video": [media.pixels(2, 4, 56, 56, 3)]}}
        assert engine.tokens([slow | {"mm_processor_kwargs": {"fps": 0.01}}], [dict(max_tokens=1)])
        assert_ends_the_engine(engine, FATAL, slow | {"mm_processor_kwargs": {"fps": 0.0002}})


@on_lines_of("requests.shapes")
def test_another_crop_size_ends_the_engine(tmp_path):
    media_models.llava(model := tmp_path / "model")
    prompt = {"prompt": "<image>", "multi_modal_data": {"image": [media.image(0)]}}
    with harness.engine(model, tmp_path, STOCK, limit_mm_per_prompt={"image": 1}) as engine:
        small = {"mm_processor_kwargs": {"crop_size": {"height": 32, "width": 32}}}
        assert_ends_the_engine(engine, FATAL, prompt | small)
