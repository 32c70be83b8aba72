"""Repairs to vLLM and vllm-ascend, one module for each bug. `table.py` says where and on which lines each applies."""
