"""The sampler's core, shared by both release lines. It needs torch and NumPy, and knows nothing of vLLM."""
