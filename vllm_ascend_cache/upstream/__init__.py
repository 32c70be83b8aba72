"""How we reach vLLM and vllm-ascend: their versions, the names that differ between lines, and the way to patch."""
