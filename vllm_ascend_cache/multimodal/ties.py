"""Which of a request's items a processor cannot take one at a time, as the caches otherwise assume."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from vllm_ascend_cache.multimodal.digest import digest

# An item's modality, and its number among the request's items of that modality.
Place = tuple[str, int]

# Any other option that is a list may hold a value for each item.
_LISTS_FOR_ALL_ITEMS = {"image_mean", "image_std", "size", "crop_size", "patch_size", "image_grid_pinpoints"}
_VIDEO_OPTIONS = {"fps", "num_frames", "second_per_grid_ts", "video_metadata"}
# These share one budget of tokens out among a request's images.
_SHARING_A_BUDGET = {
    "NemotronH_Nano_VL_V2",
    "NemotronH_Nano_Omni_Reasoning_V3",
    "NemotronH_Super_Omni_Reasoning_V3",
    "NemotronH_Omni_Reasoning_V3",
}


class Tie(NamedTuple):
    places: list[Place]
    # Otherwise only the items' tokens depend on each other, and a block's hash covers those anyway.
    changes_tensors: bool


def ties_of(
    counts: Mapping[str, int], options: Sequence[object], architecture: str, handled: Collection[str] = ()
) -> list[Tie]:
    """No item is in two ties. `handled` names the lists that the model's processor deals out to the items itself."""
    named = [(name, value) for level in options for name, value in _flattened(level) if name not in handled]
    modalities = {"image"} if architecture in _SHARING_A_BUDGET else set()
    for name, value in named:
        if name not in _LISTS_FOR_ALL_ITEMS and _has_several_values(value):
            modalities |= {"video"} if name in _VIDEO_OPTIONS else set(counts)

    has_sound = any(name == "use_audio_in_video" and value for name, value in named)
    num_clips = min(counts.get("video", 0), counts.get("audio", 0)) if has_sound else 0
    if num_clips and not modalities.isdisjoint(("video", "audio")):
        modalities, num_clips = modalities | {"video", "audio"}, 0
    ties = [Tie([("video", index), ("audio", index)], changes_tensors=False) for index in range(num_clips)]
    places = [(modality, index) for modality in sorted(modalities) for index in range(counts.get(modality, 0))]
    return [*ties, Tie(places, changes_tensors=True)] if places else ties


def keyed_together(keys: Mapping[str, Sequence[str]], ties: Sequence[Tie]) -> dict[str, list[str]]:
    """A tied item's key covers every item of its tie, and which of them it is."""
    joint = {modality: list(each) for modality, each in keys.items()}
    for tie in ties:
        whole = digest([(modality, keys[modality][index]) for modality, index in tie.places])
        for number, (modality, index) in enumerate(tie.places):
            joint[modality][index] = "tied-" + digest(whole, number)
    return joint


def _flattened(options: object) -> Iterator[tuple[object, object]]:
    for name, value in options.items() if isinstance(options, Mapping) else ():
        yield name, value
        if name in ("images_kwargs", "videos_kwargs", "audio_kwargs"):
            yield from _flattened(value)


def _has_several_values(value: object) -> bool:
    return isinstance(value, list | tuple) and len(set(map(digest, value))) > 1
