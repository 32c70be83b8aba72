"""The tiers' state. It lives in the engine core, and only the scheduler's thread changes it."""
