"""Which KV blocks are admitted and kept. Nothing here knows vLLM."""
