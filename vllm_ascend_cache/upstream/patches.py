"""The one way to change vLLM or vllm-ascend. A target that has gone stops start-up; none is skipped in silence.

docs/upstream.md lists each patch with its reason.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

# An upstream function that we wrap. Its signature may differ between release lines.
Function = Callable[..., Any]
Class = TypeVar("Class", bound=type)

# On a wrapped function. `functools.wraps` carries it over when somebody else wraps ours.
_WRAPPERS = "ascend_cache_wrappers"


class TargetGone(RuntimeError):
    def __init__(self, owner: object, name: str) -> None:
        owner_name = getattr(owner, "__name__", type(owner).__name__)
        super().__init__(
            f"vllm-ascend-cache needs {owner_name}.{name}, which this build of vLLM or vllm-ascend does not have. "
            "Use a supported release, or switch the plugin off with VLLM_ASCEND_CACHE_ENABLE=0."
        )


def replace(owner: object, name: str, value: object) -> Any:
    """Set an attribute that `owner` has already, for good. Returns what it was."""
    original = _target(owner, name)
    setattr(owner, name, value)
    return original


@contextmanager
def overridden(owner: object, name: str, value: object) -> Iterator[None]:
    """As `replace`, for the length of a `with` block."""
    original = replace(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def all_overridden(owner: object, values: Mapping[str, object]) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in values.items():
            stack.enter_context(overridden(owner, name, value))
        yield


def wrap(owner: object, name: str, wrapper: Callable[[Function], Function], key: object = None) -> None:
    """Replace a function by `wrapper(function)`. A second call with the same wrapper, or `key`, does nothing."""
    original, key = _target(owner, name), key or wrapper
    if key not in (keys := getattr(original, _WRAPPERS, ())):
        wrapped = functools.wraps(original)(wrapper(original))
        setattr(wrapped, _WRAPPERS, (*keys, key))
        setattr(owner, name, wrapped)


def around(owner: object, name: str, ours: Function) -> None:
    """As `wrap`. Each call goes to `ours`, with the original function before its arguments."""
    wrap(owner, name, lambda original: lambda *args, **kwargs: ours(original, *args, **kwargs), key=ours)


def is_wrapped(owner: object, name: str) -> bool:
    return hasattr(_target(owner, name), _WRAPPERS)


def checked(cls: Class) -> Class:
    """For a subclass of an upstream class: each `@override` in it and in its mixins must override something.

    Otherwise a method that upstream renames would leave ours in place, and never called.
    """
    for index, owner in enumerate(cls.__mro__):
        if owner.__module__.partition(".")[0] != __name__.partition(".")[0]:
            continue
        bases = cls.__mro__[index + 1 :]
        for name, member in vars(owner).items():
            is_override = getattr(getattr(member, "__func__", member), "__override__", False)
            if is_override and not any(name in vars(base) for base in bases):
                raise TargetGone(cls, name)
    return cls


@functools.cache
def with_mixins(base: type, *mixins: type) -> type:
    """A subclass of a class that upstream chooses at run time."""
    return checked(type(f"AscendCache{base.__name__}", (*mixins, base), {"__module__": mixins[0].__module__}))


def recast(instance: object, cls: type) -> None:
    """Make an object that upstream has built, and holds references to, an instance of our subclass."""
    instance.__class__ = cls


def _target(owner: object, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise TargetGone(owner, name) from None
