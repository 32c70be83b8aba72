"""The `vllm-ascend-cache` command."""
