"""CPU mocks of what the samplers and the block manager use of vLLM and vllm-ascend.

tests/e2e/test_mocks.py holds each against the real one's signatures and fields, on every line.
"""

import sys
from contextlib import contextmanager
from types import ModuleType
from typing import NamedTuple
from unittest import mock

import vllm_ascend_cache

# Our packages that import vLLM.
_PACKAGES = ("adapters", "upstream", "upstream_fixes")


class Mock(NamedTuple):
    module: str
    name: str
    value: object
    # The release lines that have the real one. Empty for all.
    lines: tuple[str, ...]


MOCKS: list[Mock] = []


def stands_for(module, *lines):
    """For a class or a function with the real one's name."""

    def register(value):
        MOCKS.append(Mock(module, value.__name__, value, lines))
        return value

    return register


@contextmanager
def in_place_of_vllm(line):
    """Within this, our adapters are imported afresh, over the mocks. Afterwards none of either is left."""
    modules = {}
    for module, name, value, lines in MOCKS:
        if not lines or line in lines:
            parts = module.split(".")
            for end in range(1, len(parts) + 1):
                modules.setdefault(package := ".".join(parts[:end]), ModuleType(package))
            setattr(modules[module], name, value)
    ours = (*(f"vllm_ascend_cache.{name}" for name in _PACKAGES), "vllm.", "vllm_ascend.")
    before = {name: one for name, one in sys.modules.items() if name.startswith(ours) or name in modules}
    for name in before:
        del sys.modules[name]
    subpackages = vars(vllm_ascend_cache)
    attributes = {name: subpackages.pop(name) for name in _PACKAGES if name in subpackages}
    sys.modules.update(modules)
    try:
        with mock.patch("importlib.metadata.version", lambda package: f"{line}.0"):
            yield
    finally:
        for name in [name for name in sys.modules if name.startswith(ours) or name in modules]:
            del sys.modules[name]
        sys.modules.update(before)
        for name in _PACKAGES:
            subpackages.pop(name, None)
        subpackages.update(attributes)
