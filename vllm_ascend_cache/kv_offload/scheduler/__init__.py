"""The tiers' state. Only the scheduler's thread may touch it, so it needs no lock."""
