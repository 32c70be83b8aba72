"""The retention policy: which cached block goes next. `policy.py` holds the contract."""

from vllm_ascend_cache.eviction.policy import POLICIES, RetentionPolicy, RetentionStats

__all__ = ["POLICIES", "RetentionPolicy", "RetentionStats"]
