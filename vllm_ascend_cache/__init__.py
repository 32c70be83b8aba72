"""Reproducible sampling and better KV caching for vLLM on the Ascend 310P."""
