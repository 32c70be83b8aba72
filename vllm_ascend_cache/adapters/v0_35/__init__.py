"""vLLM 0.35 with vllm-ascend 0.35."""
