"""What a prefill instance tells a decode instance, in vLLM's `kv_transfer_params`. The blocks go through a tier."""

from collections.abc import Mapping
from typing import Any

from vllm_ascend_cache.common.log import logger

_OURS = "ascend_cache"


class HandOff:
    """The parameters come from a client. They decide only how long a request waits, never what it reads."""

    def __init__(self, parts: Mapping[str, str]) -> None:
        """`parts` are the digests that make up this instance's namespace."""
        self._parts = {name: digest[:16] for name, digest in parts.items()}
        self._reported: set[tuple[str, ...]] = set()

    @staticmethod
    def is_prefill(params: object) -> bool:
        return isinstance(params, dict) and params.get("do_remote_decode") is True

    def promise(self, num_blocks: int) -> dict[str, Any]:
        ours = {"version": 1, "num_blocks": num_blocks, "namespace": self._parts}
        return {"do_remote_prefill": True, "do_remote_decode": False, _OURS: ours}

    def num_promised(self, params: object) -> int:
        """The blocks that a prefill instance is publishing for this request, if this instance can use them."""
        ours = params.get(_OURS) if isinstance(params, dict) and params.get("do_remote_prefill") else None
        if not isinstance(ours, dict) or not isinstance(theirs := ours.get("namespace"), dict):
            return 0
        if differences := tuple(name for name, digest in self._parts.items() if theirs.get(name) != digest):
            if differences not in self._reported:
                self._reported.add(differences)
                logger.warning(
                    "A prefill instance differs from this one in its %s, so its prompts are computed again here.",
                    " and ".join(differences),
                )
            return 0
        return num_blocks if type(num_blocks := ours.get("num_blocks")) is int else 0
