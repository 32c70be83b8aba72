"""Pairs of requests that differ in one thing that decides what the model sees. None of this needs an engine."""

import itertools
import struct
import uuid
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from vllm.multimodal.hasher import MultiModalHasher
from vllm.multimodal.processing.inputs import ProcessorInputs
from vllm.renderers import ChatParams, renderer_from_config

from rigs.harness import BASE_OPTIONS, LINE
from rigs.media import IMAGE, TEMPLATE, VIDEO, as_url, as_users_send_them, chat, image, pixels, prompt, video
from vllm_ascend_cache.adapters.multimodal import keys
from vllm_ascend_cache.multimodal import ambiguity


@pytest.fixture(scope="module")
def renderer(vision_model):
    from vllm import EngineArgs

    arguments = EngineArgs(str(vision_model), **BASE_OPTIONS, enable_mm_embeds=True)
    return renderer_from_config(arguments.create_engine_config())


def rendered(renderer, question):
    if "messages" in question:
        options = ChatParams(chat_template=TEMPLATE, media_io_kwargs=question.get("media_io_kwargs"))
        return renderer.render_chat([question["messages"]], options)[1][0]
    return renderer.render_cmpl([dict(question)])[0]


def key_of(renderer, question):
    return next(itertools.chain(*rendered(renderer, question)["mm_hashes"].values()))


def hits(renderer):
    return renderer.mm_processor_cache.make_stats().hits


def with_options(**options):
    return prompt("", image(0), mm_processor_kwargs=options)


def with_exif(picture, tag, value):
    picture.getexif()[tag] = value
    return prompt("", picture)


def with_palette(palette, mode="RGB", **info):
    picture = image(0, 64, 64).convert("P")
    picture.putpalette(palette, mode)
    picture.info.update(info)
    return prompt("", picture)


def with_video(seed=0, **metadata):
    frames, about = video(seed)
    return {"prompt": VIDEO, "multi_modal_data": {"video": [(frames, about | metadata)]}}


def with_embeddings(embeddings, grid=(1, 4, 8)):
    item = {"image_embeds": embeddings, "image_grid_thw": torch.tensor([grid])}
    return {"prompt": IMAGE, "multi_modal_data": {"image": item}}


def with_id(picture, name="photo", **fields):
    return prompt("", picture, multi_modal_uuids={"image": [name]}, **fields)


def with_background(colour):
    options = {"image": {"rgba_background_color": colour}}
    return {"messages": chat("", as_users_send_them()["rgba"]), "media_io_kwargs": options}


def as_float(integer):
    """The one with the same bytes."""
    return struct.unpack("d", struct.pack("q", integer))[0]


SMALL = {"longest_edge": 4096, "shortest_edge": 1024}
COLOURS = pixels(1, 768).tobytes()
EXIF_ID = ExifTags.Base.ImageID, uuid.UUID(int=1)
ONES = torch.ones(8, 256, dtype=torch.float16)
PAIRS = {
    "pixels": lambda: [prompt("", image(seed)) for seed in (0, 1)],
    "size": lambda: [prompt("", Image.fromarray(pixels(0).reshape(*shape, 3))) for shape in ((64, 256), (256, 64))],
    "mode": lambda: [prompt("", Image.frombytes(mode, (64, 64), pixels(0).tobytes())) for mode in ("RGB", "YCbCr")],
    "palette": lambda: [with_palette(COLOURS), with_palette(COLOURS[::-1])],
    "palette's mode": lambda: [with_palette(COLOURS), with_palette(COLOURS, "RGBA")],
    "transparency": lambda: [with_palette(COLOURS), with_palette(COLOURS, transparency=3)],
    "orientation": lambda: [with_exif(image(0), ExifTags.Base.Orientation, turn) for turn in (1, 6)],
    "pixels under one EXIF id": lambda: [with_exif(image(seed), *EXIF_ID) for seed in (0, 1)],
    "an option's value": lambda: [with_options(do_resize=value) for value in (True, False)],
    "dotted and nested": lambda: [with_options(**{f"size.{k}": v for k, v in SMALL.items()}), with_options(size=SMALL)],
    "bool and text": lambda: [with_options(custom=value) for value in (False, "\0")],
    "int and float": lambda: [with_options(custom=value) for value in (1, as_float(1))],
    "empty and absent": lambda: [with_options(), with_options(images_kwargs={})],
    "decoding": lambda: [with_background([0, 0, 0]), with_background([9, 9, 9])],
    "frames": lambda: [with_video(0), with_video(1)],
    "frame rate": lambda: [with_video(fps=2.0), with_video(fps=1.0)],
    "frame numbers": lambda: [with_video(), with_video(frames_indices=[0, 2, 4, 6])],
    "metadata's type": lambda: [with_video(video_backend=value) for value in ("opencv", b"opencv")],
    "embeddings": lambda: [with_embeddings(ONES), with_embeddings(2 * ONES)],
    "embeddings' dtype": lambda: [with_embeddings(ONES), with_embeddings(ONES.view(torch.bfloat16))],
    "embeddings' grid": lambda: [with_embeddings(ONES), with_embeddings(ONES, (1, 8, 4))],
    "pixels under one id": lambda: [with_id(image(0)), with_id(image(1))],
    "options under one id": lambda: [with_id(image(0)), with_id(image(0), mm_processor_kwargs={"size": SMALL})],
    "salt of an id": lambda: [with_id(image(0), cache_salt=salt) for salt in "ab"],
}


@pytest.mark.parametrize("difference", PAIRS)
def test_two_items_that_differ_have_two_keys_and_each_hits_its_own(renderer, difference):
    renderer.clear_mm_cache()
    before = hits(renderer)
    first, second = (key_of(renderer, question) for question in PAIRS[difference]())
    assert first != second
    assert hits(renderer) == before
    assert [key_of(renderer, question) for question in PAIRS[difference]()] == [first, second]
    # Embeddings are not processed.
    assert hits(renderer) == before + (0 if "embeddings" in difference else 2)


def test_the_fix_does_not_need_our_caches(configure, vision_model):
    config, _ = configure({"ENCODER_SIZE": "0"}, vision_model, mm_processor_cache_gb=0, enable_prefix_caching=True)
    uncached = renderer_from_config(config)
    for difference in "dotted and nested", "int and float", "pixels under one id":
        assert len({key_of(uncached, question) for question in PAIRS[difference]()}) == 2


ORDINARY = {
    "image": lambda: prompt("", image(0)),
    "greyscale": lambda: prompt("", image(0, 64, 64)),
    "array": lambda: prompt("", pixels(0)),
    "png": lambda: {"messages": chat("", as_url(image(0)))},
    "jpeg": lambda: {"messages": chat("", as_url(image(0), "JPEG"))},
    "gif": lambda: {"messages": chat("", as_url(image(0), "GIF"))},
    "flat options": lambda: with_options(min_pixels=1024, max_pixels=4096, do_resize=True),
    "video": with_video,
    "embeddings": lambda: with_embeddings(ONES),
}
if LINE != "0.30":
    # There, these options are nested in a hash that joins names with dots.
    ORDINARY["background"] = lambda: with_background([0, 0, 0])


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_item_keeps_vllms_key_and_so_its_stored_entries(renderer, name):
    ours = key_of(renderer, ORDINARY[name]())
    with mock.patch.object(ProcessorInputs, "get_mm_hashes", ProcessorInputs.get_mm_hashes.__wrapped__):
        assert key_of(renderer, ORDINARY[name]()) == ours


def test_vllms_hash_tells_apart_all_the_options_that_keep_it():
    leaves = [None, False, True, 0, 1, -1, 0.0, 1.0, as_float(1), 0x3FF0 << 48, 2**70, "", "\1", "a", "abcdefg@", b"a"]
    leaves += [struct.unpack("d", b"abcdefg@")[0], "max_pixels", np.int64(1), [], {}, [1], {"0": 1}, {0: 1}]
    names = ["fps", "fps.0", "fp", "do_resize", "max_pixels"]
    singles = [{name: leaf} for name in names for leaf in leaves]
    candidates = [{}, *singles, *(a | b for a, b in itertools.combinations(singles, 2) if a.keys() != b.keys())]
    is_framed, algorithm = keys.stock().is_framed, () if LINE == "0.23" else ("blake3",)
    plain = [options for options in candidates if ambiguity.are_plain_options(options, is_framed)]
    assert len(plain) > 20
    assert len({MultiModalHasher.hash_kwargs(*algorithm, **options) for options in plain}) == len(plain)


def test_an_item_whose_options_cannot_be_keyed_is_served_and_never_hits(renderer):
    question, before = with_options(unused=object()), hits(renderer)
    assert key_of(renderer, question) != key_of(renderer, question)
    assert hits(renderer) == before


def test_an_id_alone_stands_for_the_media_that_last_came_with_it(renderer):
    for picture in image(0), image(1, 64, 64, 3):
        sent = key_of(renderer, with_id(picture))
        assert key_of(renderer, with_id(None)) == sent
    with pytest.raises(ValueError, match="Cache miss"):
        key_of(renderer, with_id(None, sent))


@pytest.mark.line("0.23", "0.30")
def test_a_model_that_crops_only_a_few_images_keys_them_by_that(renderer):
    def first_keys():
        return {key_of(renderer, prompt("", *map(image, range(count)))) for count in (1, 2, 3)}

    assert len(first_keys()) == 1
    with mock.patch.object(type(renderer.model_config), "architecture", "DeepseekVLV2ForCausalLM"):
        assert len(first_keys()) == 2
    usual = first_keys()
    with mock.patch.object(type(renderer.model_config), "architecture", "UnlimitedOCRForCausalLM"):
        assert len(first_keys() - usual) == 2


def test_an_option_that_would_exhaust_the_servers_memory_is_refused(renderer):
    with pytest.raises(ValueError, match="mm_processor_kwargs must not set shortest_edge above"):
        key_of(renderer, with_options(size={"shortest_edge": 2**23, "longest_edge": 2**23}))
