"""The error that refuses a model."""

from collections.abc import Iterable

from vllm_ascend_cache.settings import SettingError


def refuse_if_any(ignored: Iterable[tuple[str, str]]) -> None:
    """Each is a layer's name, and a feature that it asks for."""
    first_layers: dict[str, str] = {}
    for name, feature in ignored:
        first_layers.setdefault(feature, name)
    if first_layers:
        found = "; ".join(f"{name} asks for {feature}" for feature, name in first_layers.items())
        raise SettingError(f"This model would answer wrongly, since vllm-ascend ignores this on the 310P: {found}.")
