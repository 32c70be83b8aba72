"""A hash of media and their options in which no value can pass for another, of any type."""

import dataclasses
import enum
import secrets
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from blake3 import blake3
from PIL import ExifTags, Image

Chunks = Iterator[bytes | memoryview]


def digest(*values: object) -> str:
    """Values of a type that is not known here get a digest that equals no other, so they never hit."""
    hasher = blake3(derive_key_context="vllm-ascend-cache media 1")
    for chunk in _chunks(values):
        hasher.update(chunk)
    return hasher.hexdigest()


def orientation_of(image: Image.Image) -> object:
    """Some processors turn an image upright by its EXIF data."""
    return exif_of(image).get(ExifTags.Base.Orientation, 1)


def exif_of(image: Image.Image) -> Mapping[int, object]:
    try:
        return image.getexif()
    except Exception:
        # Pillow raises many kinds of error for damaged EXIF data, which no processor can then read either.
        return {}


def _chunks(value: object) -> Chunks:
    if value is None or isinstance(value, bool | int | float | str | torch.dtype | enum.Enum):
        yield from _leaf(type(value).__qualname__, ascii(value).encode())
    elif isinstance(value, bytes | bytearray | memoryview):
        yield from _leaf("bytes", bytes(value))
    elif isinstance(value, list | tuple):
        yield from _leaf("sequence", b"%d" % len(value))
        for item in value:
            yield from _chunks(item)
    elif isinstance(value, Mapping):
        yield from _record("mapping", *value.items())
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        yield from _record("array", str(value.dtype.descr), value.shape)
        yield from _leaf("data", np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    elif isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_quantized:
        yield from _record("tensor", value.dtype, tuple(value.shape))
        yield from _leaf("data", value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    elif isinstance(value, Image.Image):
        pixels = value.tobytes()
        palette = value.palette and (value.palette.mode, value.getpalette(None))
        transparency = value.info.get("transparency")
        yield from _record("image", value.mode, value.size, pixels, palette, transparency, orientation_of(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
        yield from _record("dataclass", type(value).__module__, type(value).__qualname__, *fields)
    else:
        yield from _leaf("unknown", secrets.token_bytes(32))


def _record(kind: str, *parts: object) -> Chunks:
    yield from _leaf(kind, b"")
    yield from _chunks(parts)


def _leaf(kind: str, data: bytes | memoryview) -> Chunks:
    yield b"%s %d:" % (kind.encode(), len(data))
    yield data
