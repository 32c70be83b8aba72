"""vLLM 0.23 with vllm-ascend 0.23."""
