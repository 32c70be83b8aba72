"""The only code that imports vLLM or vllm-ascend: what both release lines share, then one package for each."""
