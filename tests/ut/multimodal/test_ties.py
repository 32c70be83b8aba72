import pytest

from vllm_ascend_cache.multimodal.ties import Tie, keyed_together, ties_of

COUNTS = {"image": 1, "video": 2, "audio": 2}
VIDEOS, SOUNDS = ([(modality, 0), (modality, 1)] for modality in ("video", "audio"))


def ties(options, server=None, **more):
    return ties_of(COUNTS, [server, options], "AnyModel", **more)


@pytest.mark.parametrize(
    "options",
    [{}, {"fps": 2.0}, {"fps": [2.0, 2.0]}, {"image_mean": [0.1, 0.2, 0.3]}, {"use_audio_in_video": False}],
    ids=str,
)
def test_ordinary_options_tie_nothing_and_so_keep_every_key(options):
    assert ties(options) == []


def test_each_video_is_tied_to_its_own_sound():
    pairs = [Tie(list(pair), changes_tensors=False) for pair in zip(VIDEOS, SOUNDS, strict=True)]
    on = {"use_audio_in_video": True}
    assert ties(on) == ties({"videos_kwargs": on}) == ties({}, server=on) == pairs


def test_a_list_of_rates_ties_the_videos_unless_the_processor_deals_it_out():
    assert ties({"fps": [1.0, 2.0]}) == [Tie(VIDEOS, changes_tensors=True)]
    assert ties({"fps": [1.0, 2.0], "use_audio_in_video": True}) == [Tie(SOUNDS + VIDEOS, changes_tensors=True)]
    assert ties({"fps": [1.0, 2.0]}, handled={"fps"}) == []


def test_an_unknown_list_ties_every_item():
    assert ties({"tiles": [1, 4]}) == [Tie([*SOUNDS, ("image", 0), *VIDEOS], changes_tensors=True)]


def test_a_tied_key_depends_on_the_place_and_on_the_other_items():
    def keys(*videos):
        joint = keyed_together({"image": ["i"], "video": videos}, [Tie(VIDEOS, changes_tensors=True)])
        assert joint["image"] == ["i"]
        return joint["video"]

    assert len({*keys("a", "a"), *keys("a", "b"), *keys("b", "a"), "a", "b"}) == 8
    assert keys("a", "b") == keys("a", "b")
