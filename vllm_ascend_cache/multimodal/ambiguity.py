"""Which inputs vLLM's media hash tells apart from every other such input. Only those keep that hash.

vLLM writes a value without its type: a bool as one byte, an int or a float as eight, and text as it is. So 0 equals
0.0, and any eight letters equal a number. The older hash also joins nested names with dots, and marks no value's end.
"""

import uuid
from collections.abc import Callable, Mapping

import numpy as np
import torch
from PIL import ExifTags, Image

from vllm_ascend_cache.multimodal.digest import exif_of, orientation_of


def _is_int(value: object) -> bool:
    """Its last byte is 0 or 255."""
    return type(value) is int and abs(value) < 2**48


def _is_number(value: object) -> bool:
    """A float's last byte is that of one of ">?@A", perhaps with the sign bit."""
    return _is_int(value) or (type(value) is float and 1e-9 < abs(value) < 1e9)


def _is_bool(value: object) -> bool:
    return type(value) is bool


def _is_text(value: object) -> bool:
    return (
        type(value) is str and value.isascii() and value.isprintable() and not (len(value) == 8 and value[-1] in ">?@A")
    )


def _is_word(value: object) -> bool:
    return isinstance(value, str) and value.isidentifier()


def _is_list_of_ints(value: object) -> bool:
    return isinstance(value, list) and len(value) > 0 and all(map(_is_int, value))


# With the older hash, the stream can be read back in only one way if each name has one type and begins no other name.
Types = Mapping[str, Callable[[object], bool]]
_OPTIONS: Types = {
    **dict.fromkeys(("min_pixels", "max_pixels", "num_frames", "min_frames", "max_frames", "num_crops"), _is_int),
    **dict.fromkeys(("min_dynamic_patch", "max_dynamic_patch", "max_soft_tokens"), _is_int),
    **dict.fromkeys(("do_resize", "do_rescale", "do_normalize", "do_convert_rgb", "do_sample_frames"), _is_bool),
    **dict.fromkeys(("do_pan_and_scan", "use_audio_in_video"), _is_bool),
    "fps": _is_number,
}
_VIDEO_METADATA: Types = {
    **dict.fromkeys(("total_num_frames", "width", "height"), _is_int),
    **dict.fromkeys(("fps", "duration"), _is_number),
    "video_backend": _is_word,
    "frames_indices": _is_list_of_ints,
    "do_sample_frames": _is_bool,
}


def are_plain_options(options: Mapping[str, object], is_framed: bool) -> bool:
    """`is_framed` is true of the newer hash, which marks each container's kind and each value's length."""
    return _is_plain_json(options) if is_framed else _has_types(options, _OPTIONS)


def is_plain_item(item: object, is_framed: bool) -> bool:
    if isinstance(item, Image.Image):
        return _is_plain_image(item)
    if isinstance(item, tuple) and len(item) == 2 and isinstance(metadata := item[1], dict):
        is_plain_metadata = _is_plain_json(metadata) if is_framed else _has_types(metadata, _VIDEO_METADATA)
        return _is_plain_array(item[0]) and bool(metadata) and is_plain_metadata
    if isinstance(item, dict):
        return all(_is_word(name) and _is_plain_array(value) for name, value in item.items())
    return _is_plain_array(item)


def has_exif_id(image: Image.Image) -> bool:
    """vLLM hashes such an id in place of the image, and an edited copy keeps it."""
    return isinstance(exif_of(image).get(ExifTags.Base.ImageID), uuid.UUID)


def _is_plain_image(image: Image.Image) -> bool:
    """vLLM hashes the mode and the pixels, and only part of a palette."""
    has_more = image.palette is not None or "transparency" in image.info or orientation_of(image) != 1
    return not has_more and not has_exif_id(image)


def _is_plain_array(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf"
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.requires_grad


def _has_types(values: Mapping[str, object], types: Types) -> bool:
    return all(name in types and types[name](value) for name, value in values.items())


def _is_plain_json(value: object) -> bool:
    if isinstance(value, dict):
        return all(type(name) is str and name.isascii() and _is_plain_json(item) for name, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain_json, value))
    return value is None or _is_bool(value) or _is_number(value) or _is_text(value)
