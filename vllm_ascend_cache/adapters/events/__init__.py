"""KV events for the device and the tiers, through vLLM's own publisher."""
