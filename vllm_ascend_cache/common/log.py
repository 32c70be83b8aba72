"""The plugin's one logger. As a child of vLLM's, it has vLLM's handlers and level."""

import logging

logger = logging.getLogger("vllm.ascend_cache")
