"""Reproducible sampling and better KV caching for vLLM on the Ascend 310P."""

__version__ = "0.2.0"
