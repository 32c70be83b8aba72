"""Records an engine's requests as a trace, for `vllm-ascend-cache replay`."""
