"""A request's `mm_processor_kwargs` on models whose shapes we do not know."""

import functools

import pytest

from rigs import harness, media_models
from rigs.front_ends import FrontEnd
from rigs.harness import LINE
from rigs.media import image, pixels, prompt
from rigs.media_models import CLIP, clips

PICTURE = {"prompt": "<image>", "multi_modal_data": {"image": [image(0, 100, 150, 3)]}}
FILM = {"prompt": "<video>", "multi_modal_data": {"video": [pixels(0, 8, 64, 64, 3)]}}
GRID = PICTURE | {"prompt": "<|vision_bos|><|IMAGE|><|vision_eos|>"}
SMALL = {"height": 32, "width": 32}


@pytest.fixture(scope="module")
def front_end(tmp_path_factory):
    @functools.cache
    def of(name):
        getattr(media_models, name)(directory := tmp_path_factory.mktemp(name), weights=False)
        return FrontEnd(directory)

    return of


def cases(*rows):
    return pytest.mark.parametrize(
        ("model", "question", "options"), [pytest.param(*row, id=f"{row[0]} {row[2]}") for row in rows]
    )


@cases(
    ("llava", PICTURE, {"crop_size": SMALL}),
    ("llava", PICTURE, {"images_kwargs": {"crop_size": SMALL}}),
    ("llava", PICTURE, {"do_center_crop": False}),
    ("llava", PICTURE, {"do_rescale": False, "do_normalize": False}),
    ("llava", PICTURE, {"rescale_factor": 1e30, "do_normalize": False}),
    ("onevision", PICTURE, {"size": SMALL}),
    ("omni", GRID, {"patch_size": 7}),
    ("omni", GRID, {"merge_size": 1}),
    ("omni", GRID, {"max_pixels": 56 * 56, "temporal_patch_size": 1}),
)
def test_an_option_that_changes_what_the_encoder_gets_is_refused(front_end, model, question, options):
    # The second time, both results come from the cache.
    for _ in range(2):
        with pytest.raises(ValueError, match=r"mm_processor_kwargs cannot set \w+.* for this model"):
            front_end(model).send(question | {"mm_processor_kwargs": options})


@cases(
    ("llava", PICTURE, {"resample": 0}),
    ("llava", PICTURE, {"image_mean": [0.1, 0.2, 0.3]}),
    ("llava", PICTURE, {"size": {"shortest_edge": 96}}),
    ("internvl", PICTURE, {"max_dynamic_patch": 1}),
    ("omni", GRID, {"size": {"shortest_edge": 28 * 28, "longest_edge": 56 * 56}}),
    ("omni", GRID, {"min_pixels": 28 * 28, "max_pixels": 56 * 56, "resample": 0}),
)
def test_an_option_that_changes_only_values_or_amounts_takes_effect(front_end, model, question, options):
    assert (
        front_end(model).send(question | {"mm_processor_kwargs": options}).items
        != front_end(model).send(question).items
    )


def test_fewer_frames_are_refused_where_vllm_would_keep_the_tokens_of_all(front_end):
    question = FILM | {"mm_processor_kwargs": {"do_sample_frames": True, "num_frames": 2}}
    if LINE == "0.35":
        assert len(front_end("onevision").send(question).token_ids) < len(front_end("onevision").send(FILM).token_ids)
        return
    with pytest.raises(ValueError, match="tensors would change without its tokens"):
        front_end("onevision").send(question)


def test_an_amount_for_an_item_with_a_grid_costs_no_second_look(front_end):
    cache = front_end("omni").renderer.mm_processor_cache
    before = cache.make_stats().total
    front_end("omni").send(GRID | {"mm_processor_kwargs": {"min_pixels": 28 * 28, "max_pixels": 84 * 84}})
    assert cache.make_stats().total == before + 1


@cases(
    ("internvl", PICTURE, {"max_dynamic_patch": 10**6}),
    ("omni", clips((0, 1)), {"use_audio_in_video": True, "fps": 1e-9}),
    ("omni", clips((0, 1)), {"use_audio_in_video": True, "second_per_grid_ts": [1e9]}),
)
def test_an_option_that_would_exhaust_the_server_is_refused_before_it_is_used(front_end, model, question, options):
    with pytest.raises(ValueError, match="mm_processor_kwargs must not set"):
        front_end(model).send(question | {"mm_processor_kwargs": options})


@pytest.mark.parametrize("fps", [0.0002, -1.0])
def test_a_rate_that_moves_positions_out_of_the_rotary_table_is_refused(front_end, fps):
    def send(fps):
        return front_end("omni").send(FILM | {"prompt": CLIP, "mm_processor_kwargs": {"fps": fps}})

    assert send(0.01).items
    with pytest.raises(ValueError, match="video must last from 0 to"):
        send(fps)


@pytest.mark.full
def test_with_vllms_shm_cache_an_engine_refuses_such_options_and_takes_the_others(vision_model, tmp_path):
    options = dict(mm_processor_cache_type="shm", mm_processor_cache_gb=0.25, limit_mm_per_prompt={"video": 0})
    with harness.engine(vision_model, tmp_path, **options) as engine:
        with pytest.raises(ValueError, match="cannot set patch_size"):
            engine.run(_render, prompt("", image(0), mm_processor_kwargs={"patch_size": 8}))
        for _ in range(2):
            assert engine.tokens([prompt("", image(0), mm_processor_kwargs={"resample": 2})], [dict(max_tokens=1)])


def _render(llm, question):
    try:
        llm.llm_engine.renderer.render_cmpl([question])
    except ValueError as error:
        raise ValueError(str(error)) from None
