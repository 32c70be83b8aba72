"""The unit tests' mocks have nothing that this line's vLLM and vllm-ascend lack."""

import dataclasses
import inspect
import re
from importlib import import_module
from types import SimpleNamespace

import pytest

import rigs.mocks.sampler
import rigs.mocks.scheduler
from rigs.harness import LINE

MOCKS = [one for one in rigs.mocks.MOCKS if not one.lines or LINE in one.lines]


def fields_of(mock):
    if isinstance(mock, SimpleNamespace):
        return set(vars(mock))
    names = {name for name in vars(mock) if not name.startswith("_") or inspect.isfunction(vars(mock)[name])}
    names |= set(vars(mock).get("__annotations__", ()))
    if "__init__" in vars(mock) and not dataclasses.is_dataclass(mock):
        names |= set(re.findall(r"self\.(_?[a-z]\w*)", inspect.getsource(mock.__init__)))
    return {name for name in names if not name.endswith("_")}


def has_field(real, name):
    if hasattr(real, name) or name in getattr(real, "__dataclass_fields__", ()):
        return True
    upstream = (base for base in real.__mro__ if base.__module__.startswith("vllm"))
    return any(re.search(rf"self\.{name}\b *[:=]", inspect.getsource(base)) for base in upstream)


def assert_called_alike(mock, real):
    """Whatever is passed to the mock, by position or by name, means the same to the real one."""
    ours, theirs = (inspect.signature(function).parameters for function in (mock, real))
    positional = [name for name, one in ours.items() if one.kind is not one.KEYWORD_ONLY]
    assert positional == list(theirs)[: len(positional)], real
    assert ours.keys() <= theirs.keys(), real


@pytest.mark.parametrize("mock", MOCKS, ids=lambda one: f"{one.module}.{one.name}")
def test_a_mock_has_the_real_signatures_and_fields(mock):
    import_module("vllm_ascend.ops")  # As a worker does first. The samplers' imports are circular otherwise.
    real = getattr(import_module(mock.module), mock.name)
    if inspect.isfunction(mock.value):
        return assert_called_alike(mock.value, real)
    assert [name for name in fields_of(mock.value) if not has_field(real, name)] == []
    for name, member in vars(mock.value).items():
        is_generated = (
            name.endswith("__") and name != "__call__" and (name != "__init__" or dataclasses.is_dataclass(mock.value))
        )
        if inspect.isfunction(member) and member.__module__.startswith("rigs") and not is_generated:
            assert_called_alike(member, getattr(real, name))
