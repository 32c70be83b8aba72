"""What the benchmark compares."""

from typing import NamedTuple

from vllm_ascend_cache.settings import Settings

_ENGINES = ("limit", "stock", "plugin", "host")
_DEFAULT_HOST_GIB = 64


class Variant(NamedTuple):
    name: str
    engine: str
    host_gib: float
    pool: float = 1.0
    # vLLM's --long-prefill-token-threshold and --max-num-batched-tokens.
    threshold: int = 0
    batch: int = 2048
    # vLLM's --prefix-match-unit.
    unit: int | None = None
    # The planner's settings.
    order: str = Settings().prefill_order
    step: float = Settings().max_step_seconds


_OPTIONS = {"pool": float, "threshold": int, "batch": int, "unit": int, "order": str, "step": float}


def variant(name: str) -> Variant:
    """Reads a name such as `host=32+pool=1.7`."""
    (engine, _, size), *options = (part.partition("=") for part in name.split("+"))
    if engine not in _ENGINES or (size and engine != "host") or any(key not in _OPTIONS for key, _, _ in options):
        raise ValueError(name)
    values = {key: _OPTIONS[key](text) for key, _, text in options}
    return Variant(name, engine, float(size or _DEFAULT_HOST_GIB), **values)
