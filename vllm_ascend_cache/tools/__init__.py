"""The `vllm-ascend-cache` command. An engine never imports this package."""
