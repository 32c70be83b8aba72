"""What the front end asks the workers to try."""

from typing import Any

import msgspec
from vllm.config import ModelConfig
from vllm.multimodal.inputs import MultiModalFeatureSpec

# The workers' method. It takes the frames of an encoded `Trial`, and returns what went wrong, or None.
METHOD = "ascend_cache_try_media"
# In a rendered prompt whose processed media came from the client, and in each item to try. The model never sees it.
MARK = "ascend_cache_from_client"


class Trial(msgspec.Struct):
    token_ids: list[int]
    features: list[MultiModalFeatureSpec]
    # The numbers of the features to encode.
    to_encode: list[int]


def has_embeddings(feature: MultiModalFeatureSpec) -> bool:
    return feature.data is not None and f"{feature.modality}_embeds" in feature.data


def settings_of(model: ModelConfig) -> dict[str, Any]:
    """From 0.35, an Omni model's configuration is already that of its thinker."""
    whole = model.hf_config.to_dict()
    return whole.get("thinker_config") or whole
