"""vLLM's real scheduler with our block manager, connector and tiers, where one seed decides every order of events."""
