"""A processor's output as bytes, with no pickle."""

import struct
from collections.abc import Callable, Sequence
from functools import partial
from inspect import signature
from typing import cast

import msgspec
import torch
from vllm.multimodal.inputs import MultiModalKwargsItem
from vllm.multimodal.processing.processor import PromptUpdateDetails, ResolvedPromptUpdate, UpdateMode
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

# Part of the namespace, so that another version's entries are never met.
VERSION = 1
_ALIGNMENT = 64
_LENGTH = struct.Struct("<Q")

Output = tuple[MultiModalKwargsItem, Sequence[ResolvedPromptUpdate]]


class _Update(msgspec.Struct):
    modality: str
    item_idx: int
    mode: UpdateMode
    target: str | list[int]
    full: str | list[int]
    # What the function `is_embed` answers.
    mask: list[bool] | None


class _Item(msgspec.Struct):
    inputs: MultiModalKwargsItem
    updates: list[_Update]


class _Encoder(MsgpackEncoder):
    def enc_hook(self, obj: object) -> object:
        if isinstance(encoded := super().enc_hook(obj), msgspec.msgpack.Ext):
            raise TypeError(f"{type(obj).__name__} could only be pickled")
        return encoded


class _Decoder(MsgpackDecoder):
    def ext_hook(self, code: int, data: memoryview) -> object:
        raise TypeError("extensions are not read")


def encode(output: Output) -> list[memoryview]:
    """Each buffer comes after its length, and both are padded. Raises if the output holds a function that matters."""
    # With a threshold of 0, every tensor is a buffer of its own and none is an extension.
    buffers = _Encoder(size_threshold=0).encode(_Item(output[0], list(map(_flatten, output[1]))))
    parts: list[bytes | memoryview] = []
    for buffer in (memoryview(one).cast("B") for one in cast(Sequence[bytes], buffers)):
        parts += [_LENGTH.pack(len(buffer)).ljust(_ALIGNMENT, b"\0"), buffer, bytes(-len(buffer) % _ALIGNMENT)]
    return [memoryview(part) for part in parts]


def decode(payload: memoryview) -> Output:
    """The tensors share `payload`'s memory."""
    buffers, start = [], 0
    while start < len(payload):
        (size,) = _LENGTH.unpack_from(payload, start)
        buffers.append(payload[(start := start + _ALIGNMENT) : start + size])
        start += size + -size % _ALIGNMENT
    item = _Decoder(_Item).decode(buffers)
    return item.inputs, list(map(_rebuild, item.updates))


def _flatten(update: ResolvedPromptUpdate) -> _Update:
    content = update.content
    if (type(update), type(content)) != (ResolvedPromptUpdate, PromptUpdateDetails):
        raise TypeError("the model has its own kind of prompt update")
    if not isinstance(update.target, str | list):
        raise TypeError("a function finds where the item goes in the prompt")
    mask = None
    if content.is_embed is not None:
        # 0.23 passes a tokenizer first, which is needed only for text.
        tokenizer = [None] * (len(signature(content.is_embed).parameters) - 1)
        mask = cast(Callable[..., torch.Tensor], content.is_embed)(*tokenizer, content.full).tolist()
    return _Update(update.modality, update.item_idx, update.mode, update.target, content.full, mask)


def _rebuild(update: _Update) -> ResolvedPromptUpdate:
    # Only older lines have text in place of token ids.
    target, full = cast(list[int], update.target), cast(list[int], update.full)
    content = PromptUpdateDetails(full, None if update.mask is None else partial(_as_tensor, update.mask))
    return ResolvedPromptUpdate(update.modality, update.item_idx, update.mode, target, content)


def _as_tensor(mask: list[bool], *_: object) -> torch.Tensor:
    return torch.tensor(mask, dtype=torch.bool)
