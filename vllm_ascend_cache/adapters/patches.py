"""A patch that lasts for one call."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def overridden(owner: object, name: str, value: object) -> Iterator[None]:
    """Fails if `owner` has no such attribute, as it would after a rename upstream."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
