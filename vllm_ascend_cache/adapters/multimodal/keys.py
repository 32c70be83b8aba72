"""The key of a media item in the hashes of KV blocks, and among its owner's entries in the media caches."""

import dataclasses
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, cast

import torch
from PIL import Image
from vllm.config import ModelConfig, VllmConfig
from vllm.multimodal.media import MediaWithBytes
from vllm.multimodal.parse import ImageProcessorItems, ModalityDataItems, MultiModalDataItems, VideoProcessorItems
from vllm.multimodal.processing.inputs import ProcessorInputs

from vllm_ascend_cache.multimodal import ambiguity, ties
from vllm_ascend_cache.multimodal.digest import digest
from vllm_ascend_cache.multimodal.ids import CLIENT_ID, MediaIds
from vllm_ascend_cache.multimodal.owners import Access
from vllm_ascend_cache.upstream import compat, patches

_UNLIMITED_OCR = "UnlimitedOCRForCausalLM"


class _Stock(NamedTuple):
    """What vLLM's own hash does on a release line."""

    # Whether it marks each container's kind and each value's length. Only then can a file stand for its pixels.
    is_framed: bool
    # Whether it covers `media_io_kwargs`.
    covers_decoding: bool
    # Models that crop each image only in a request with at most this many, if the hash leaves that out.
    most_images_cropped: dict[str, int]


def stock() -> _Stock:
    if compat.is_before("0.35"):
        most_images = {"DeepseekVLV2ForCausalLM": 2, "H2OVLChatModel": 1, _UNLIMITED_OCR: 1}
        return _Stock(False, not compat.is_before("0.30"), most_images)
    return _Stock(True, True, {})


class _Request(threading.local):
    context: tuple[VllmConfig, MediaIds, Access] | None = None


_request = _Request()


def install() -> None:
    patches.around(ProcessorInputs, "get_mm_hashes", _exactly)


@contextmanager
def exact(config: VllmConfig, ids: MediaIds, access: Access) -> Iterator[None]:
    """For the request that this thread processes."""
    _request.context = config, ids, access
    try:
        yield
    finally:
        _request.context = None


def _exactly(
    stock_hashes: patches.Function, inputs: ProcessorInputs, model_id: str, *args: object
) -> dict[str, list[str]]:
    if _request.context is None:
        return stock_hashes(inputs, model_id, *args)
    config, ids, access = _request.context
    model = config.model_config
    # Then vLLM gives each item an id for this request alone.
    caches_nothing = not (
        model.get_multimodal_config().mm_processor_cache_gb or config.cache_config.enable_prefix_caching
    )
    keys: dict[str, list[str]] = {}
    for modality, items in inputs.mm_data_items.items():
        options, are_plain = _options(inputs, modality, model)
        names = (inputs.mm_uuid_items or {}).get(modality) or [None] * len(items)
        keys[modality] = []
        for index, name in enumerate(names):
            if name is not None and caches_nothing and not name.startswith(CLIENT_ID):
                key = name
            elif name is not None and items.get(index) is None:
                # An unknown id gets a key that no entry has, and vLLM reports the miss.
                key = ids.key_of(access, alias := digest(name, options)) or alias
            elif name is not None:
                # The id may have come with other media before.
                key = CLIENT_ID + digest(name, model_id, options, _contents(items, index))
                ids.remember(access, digest(name, options), key)
            elif are_plain and _is_plain(items, index):
                (key,) = stock_hashes(_alone(inputs, modality, index), model_id, *args)[modality]
            else:
                key = "exact-" + digest(modality, model_id, options, _contents(items, index))
            keys[modality].append(key)
    sources = model.get_multimodal_config().mm_processor_kwargs, inputs.hf_processor_mm_kwargs
    tied = ties.ties_of(inputs.mm_data_items.get_all_counts(), sources, model.architecture)
    return ties.keyed_together(keys, [tie for tie in tied if tie.changes_tensors])


def _options(inputs: ProcessorInputs, modality: str, model: ModelConfig) -> tuple[object, bool]:
    """All that decides what the processor makes of this modality's items, and whether vLLM's hash covers it."""
    line, processing = stock(), dict(inputs.hf_processor_mm_kwargs)
    decoding = dict(inputs.media_io_kwargs) if line.covers_decoding else {}
    most_images = line.most_images_cropped.get(model.architecture)
    is_uncropped = most_images is not None and len(inputs.mm_data_items.get("image") or ()) > most_images
    # A video that is sent as a sequence of images is decoded with their options.
    has_foreign_options = modality == "video" and bool(decoding.get("image"))
    are_plain = all(ambiguity.are_plain_options(options, line.is_framed) for options in (processing, decoding))
    if most_images is not None and model.architecture == _UNLIMITED_OCR:
        # Version 0.1.0 stored its uncropped images under the keys of cropped ones, so neither kind may keep its key.
        return (processing, decoding, is_uncropped, _UNLIMITED_OCR), False
    return (processing, decoding, is_uncropped), are_plain and not is_uncropped and not has_foreign_options


def _contents(items: ModalityDataItems, index: int) -> object:
    """As decoded. The class tells embeddings from pixels."""
    return type(items).__name__, _decoded(items.get(index)), _metadata(items, index)


def _decoded(item: object) -> object:
    if isinstance(item, list | tuple):
        return [_decoded(part) for part in item]
    return item.media if isinstance(item, MediaWithBytes) else item


def _metadata(items: ModalityDataItems, index: int) -> object:
    if not isinstance(items, VideoProcessorItems):
        return None
    return (items.metadata[index] if items.metadata else None) if isinstance(items.metadata, list) else items.metadata


def _is_plain(items: ModalityDataItems, index: int) -> bool:
    line, item = stock(), items.get_item_for_hash(index)
    first = item[0] if isinstance(item, tuple) and item else item
    if isinstance(first, MediaWithBytes):
        if not line.is_framed:
            return False
        if isinstance(first.media, Image.Image):
            # Its file is hashed, with the palette and the metadata in it.
            return not ambiguity.has_exif_id(first.media)
        item = (first.media, *item[1:]) if isinstance(item, tuple) else first.media
    if isinstance(items, ImageProcessorItems) and isinstance(item, torch.Tensor) and item.ndim == 2:
        return False  # An image's embeddings look the same.
    has_unhashed_metadata = _metadata(items, index) is not None and not isinstance(item, tuple)
    return not has_unhashed_metadata and ambiguity.is_plain_item(item, line.is_framed)


class _OneItem(list[object]):
    """As much of `ModalityDataItems` as vLLM's hashing uses."""

    def get_all_items_for_hash(self) -> list[object]:
        return self


def _alone(inputs: ProcessorInputs, modality: str, index: int) -> ProcessorInputs:
    item = inputs.mm_data_items[modality].get_item_for_hash(index)
    items = cast(MultiModalDataItems, {modality: _OneItem([item])})
    return dataclasses.replace(inputs, mm_data_items=items, mm_uuid_items=None)
