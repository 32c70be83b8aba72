"""Whichever of a request's items are cached, the engine is sent what a cold front end sends. None of this needs one."""

import itertools
from unittest import mock

import pytest

from rigs import media_models
from rigs.front_ends import FrontEnd
from rigs.media import IMAGE, VIDEO, image, pixels, video
from rigs.media_models import CLIP, SOUND, clips


@pytest.fixture(scope="module")
def omni_files(tmp_path_factory):
    media_models.omni(directory := tmp_path_factory.mktemp("omni"), weights=False)
    return directory


@pytest.fixture(scope="module")
def omni(omni_files):
    return FrontEnd(omni_files)


@pytest.fixture(scope="module")
def qwen3_vl(vision_model):
    return FrontEnd(vision_model)


def apart(*parts):
    return clips(*parts, text=CLIP + SOUND) | {"mm_processor_kwargs": {}}


def after(front_end, earlier, question):
    front_end.renderer.clear_mm_cache()
    for one in earlier:
        front_end.send(one)
    return front_end.send(question)


@pytest.mark.parametrize(
    ("ask", "parts", "earlier"),
    [
        pytest.param(clips, [(0, 3)], [[(0, 1)]], id="its pictures"),
        pytest.param(clips, [(0, 3)], [[(1, 3)]], id="its sound"),
        pytest.param(clips, [(0, 3)], [[(0, 1)], [(1, 3)]], id="both, from two clips"),
        pytest.param(clips, [(0, 3), (1, 1)], [[(0, 3)]], id="the first of two"),
        pytest.param(clips, [(0, 3), (1, 1)], [[(0, 1), (1, 3)]], id="two with each other's sound"),
        pytest.param(apart, [(0, 3), (1, 1)], [[(1, 3)]], id="videos and sounds that are not interleaved"),
    ],
)
def test_a_clip_of_which_a_part_is_known(omni, ask, parts, earlier):
    assert after(omni, [ask(*each) for each in earlier], ask(*parts)) == omni.cold(ask(*parts))


def test_one_video_with_two_sounds_in_one_request(omni):
    lengths = [omni.cold(clips((0, seconds))).items[0][2] for seconds in (1, 3)]
    assert [item[2] for item in omni.cold(clips((0, 1), (0, 3))).items if item[0] == "video"] == lengths


def test_a_whole_clip_hits_beside_a_new_one(omni):
    omni.cold(clips((0, 3)))
    before = omni.hits()
    omni.send(clips((1, 1), (0, 3)))
    assert omni.hits() == before + 2


def test_a_clip_that_has_lost_one_entry_is_processed_whole(omni):
    cold, cache = omni.cold(clips((0, 3))), omni.renderer.mm_processor_cache
    for found in [True, False], [False, True]:
        stock = cache.is_cached
        with mock.patch.object(cache, "is_cached", lambda keys, found=found, stock=stock: stock(keys) and found):
            assert omni.send(clips((0, 3))) == cold


@pytest.mark.line("0.30", "0.35")
def test_a_clip_can_be_sent_again_by_its_ids(omni):
    ids = {"multi_modal_uuids": {"video": ["film"], "audio": ["track"]}}
    sent = omni.cold(clips((0, 3)) | ids)
    assert omni.send(clips((0, 3)) | ids | {"multi_modal_data": {"video": [None], "audio": [None]}}) == sent


def test_a_clips_items_keep_their_own_keys_and_so_their_stored_blocks(omni):
    """A block's hash covers its tokens and both items, so no block was ever stored under a wrong hash."""
    with mock.patch("vllm_ascend_cache.multimodal.ties.keyed_together", lambda keys, _: keys):
        untied = omni.cold(clips((0, 3))).keys
    assert omni.cold(clips((0, 3))).keys == untied


def test_a_list_of_options_is_dealt_out_to_the_right_clips(omni):
    def ask(*parts):
        return clips(*parts, second_per_grid_ts=[1.0, 3.0])

    question = ask((0, 3), (1, 3))
    assert after(omni, [ask((1, 3), (2, 3))], question) == omni.cold(question)


def test_a_cache_that_the_engine_has_a_part_in_is_left_out_for_a_clip(omni):
    cold, before = omni.cold(clips((0, 3))), omni.hits()
    with mock.patch.object(omni.renderer.model_config.multimodal_config, "mm_processor_cache_type", "lru"):
        assert omni.send(clips((0, 3))).same_input_as(cold)
    assert omni.hits() == before


def videos(*seeds, **options):
    def unsampled(seed):
        about = dict(fps=4.0, duration=4.0, total_num_frames=16, frames_indices=list(range(16)), do_sample_frames=True)
        return pixels(seed, 16, 64, 64, 3), video(seed)[1] | about

    data = {"video": list(map(unsampled, seeds)), "image": [image(0)]}
    return {"prompt": IMAGE + VIDEO * len(seeds), "multi_modal_data": data, "mm_processor_kwargs": options}


@pytest.mark.line("0.30", "0.35")
@pytest.mark.parametrize("options", [{"fps": [1.0, 2.0]}, {"num_frames": [4, 8]}], ids=str)
def test_a_video_whose_option_comes_from_its_place(qwen3_vl, options):
    orders = [(0, 1), (1, 0), (0, 2)]
    cold = {order: qwen3_vl.cold(videos(*order, **options)) for order in orders}
    assert cold[0, 1].keys[1] != cold[1, 0].keys[2]
    for earlier, order in itertools.permutations(orders, 2):
        assert after(qwen3_vl, [videos(*earlier, **options)], videos(*order, **options)) == cold[order]


def test_images_that_share_a_budget_are_keyed_together(qwen3_vl):
    def first_keys():
        questions = [[image(0)], [image(0), image(1)], [image(0), image(2)]]
        return {qwen3_vl.send({"prompt": IMAGE * len(q), "multi_modal_data": {"image": q}}).keys[0] for q in questions}

    assert len(first_keys()) == 1
    with mock.patch.object(type(qwen3_vl.renderer.model_config), "architecture", "NemotronH_Nano_VL_V2"):
        assert len(first_keys()) == 3
