"""What the benchmark compares."""

from typing import NamedTuple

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


_OPTIONS = {"pool": float, "threshold": int, "batch": int}


def variant(name: str) -> Variant:
    """Reads a name such as `host=32+pool=1.7`."""
    (engine, _, size), *options = (part.partition("=") for part in name.split("+"))
    if engine not in _ENGINES or (size and engine != "host") or any(key not in _OPTIONS for key, _, _ in options):
        raise ValueError(name)
    values = {key: _OPTIONS[key](text) for key, _, text in options}
    return Variant(name, engine, float(size or _DEFAULT_HOST_GIB), **values)
