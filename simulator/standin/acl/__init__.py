"""A stand-in for pyACL, as far as raw copies need it. For tests only."""

from . import rt

__all__ = ["rt"]
