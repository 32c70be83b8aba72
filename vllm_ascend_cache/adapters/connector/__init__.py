"""KV tiers, attached through vLLM's offloading connector. Only `arguments` runs in the front end."""
