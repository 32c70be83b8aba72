"""This line's runner gives a sampler what 0.23's does."""

from vllm_ascend_cache.adapters.v0_23.bench import calls

__all__ = ["calls"]
