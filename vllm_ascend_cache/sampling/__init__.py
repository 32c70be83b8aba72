"""The sampler's core, shared by every release line. It needs torch and NumPy, and knows nothing of vLLM."""
