"""The retention policy: which cached block goes next. `policy.py` holds the contract."""

from vllm_ascend_cache.eviction.policy import MAX_PRIORITY, POLICIES, RetentionPolicy, RetentionStats

__all__ = ["MAX_PRIORITY", "POLICIES", "RetentionPolicy", "RetentionStats"]
