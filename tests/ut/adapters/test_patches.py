import functools
from types import SimpleNamespace

import pytest
from typing_extensions import override

from vllm_ascend_cache.upstream import patches


def doubling(function):
    return lambda: 2 * function()


def ours(name, *bases, **members):
    return type(name, bases, {"__module__": "vllm_ascend_cache.adapters.example", **members})


@pytest.mark.parametrize(
    "patch",
    [
        lambda owner: patches.replace(owner, "renamed", 1),
        lambda owner: patches.wrap(owner, "renamed", doubling),
        lambda owner: patches.overridden(owner, "renamed", 1).__enter__(),
    ],
)
def test_a_target_that_has_gone_is_named(patch):
    with pytest.raises(patches.TargetGone, match=r"SimpleNamespace\.renamed"):
        patch(SimpleNamespace())


def test_a_function_is_wrapped_once_also_under_somebody_elses_wrapper():
    owner = SimpleNamespace(answer=lambda: 21)
    assert not patches.is_wrapped(owner, "answer")
    patches.wrap(owner, "answer", doubling)
    inner = owner.answer
    owner.answer = functools.wraps(inner)(lambda: inner())
    patches.wrap(owner, "answer", doubling)
    assert owner.answer() == 42
    assert patches.is_wrapped(owner, "answer")


def test_an_override_ends_with_its_block_however_that_ends():
    owner = SimpleNamespace(value=1)
    with pytest.raises(KeyError), patches.overridden(owner, "value", 2):
        raise KeyError(owner.value)
    assert owner.value == 1


def test_around_passes_the_original_first_binds_as_a_method_and_goes_on_once():
    def doubling(original, self, number):
        return 2 * original(self, number)

    stock = type("Stock", (), {"step": lambda self, number: number + 1})
    for _ in range(2):
        patches.around(stock, "step", doubling)
    assert stock().step(number=2) == 6


def test_a_mixins_method_must_override_something():
    mixin = ours("Mixin", step=override(lambda self: "ours"))
    assert patches.with_mixins(type("Stock", (), {"step": lambda self: "stock"}), mixin)().step() == "ours"
    with pytest.raises(patches.TargetGone, match=r"AscendCacheRenamed\.step"):
        patches.with_mixins(type("Renamed", (), {}), mixin)
