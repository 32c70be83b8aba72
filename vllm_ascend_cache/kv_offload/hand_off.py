"""What a prefill instance tells a decode instance, in vLLM's `kv_transfer_params`. The blocks go through a tier."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from vllm_ascend_cache.common.log import logger

_OURS = "ascend_cache"


class SeenErasures(NamedTuple):
    """The last erasures of a request's salt and of its model that were known when the request came. 0 for none."""

    erased_at: int
    reset_time: int


class HandOff:
    """The parameters come from a client. They decide only whether a request waits and is cached, not what it reads."""

    def __init__(self, parts: Mapping[str, str]) -> None:
        """`parts` are the digests that make up this instance's namespace."""
        self._parts = {name: digest[:16] for name, digest in parts.items()}
        self._reported: set[tuple[str, ...]] = set()

    @staticmethod
    def is_prefill(params: object) -> bool:
        return isinstance(params, dict) and params.get("do_remote_decode") is True

    def promise(self, num_blocks: int, seen: SeenErasures) -> dict[str, Any]:
        ours = {"version": 1, "num_blocks": num_blocks, "namespace": self._parts, **seen._asdict()}
        return {"do_remote_prefill": True, "do_remote_decode": False, _OURS: ours}

    def was_erased_since(self, params: object, seen: SeenErasures) -> bool:
        """Whether an erasure that this instance has seen came after the request reached its prefill instance."""
        ours = _promise_in(params)
        names = ["erased_at", *(["reset_time"] if ours.get("namespace") == self._parts else [])]
        return any(type(ours.get(name)) is int and ours[name] < getattr(seen, name) for name in names)

    def num_promised(self, params: object) -> int:
        """The blocks that a prefill instance is publishing for this request, if this instance can use them."""
        ours = _promise_in(params)
        if not isinstance(theirs := ours.get("namespace"), dict):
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


def _promise_in(params: object) -> dict[str, Any]:
    ours = params.get(_OURS) if isinstance(params, dict) and params.get("do_remote_prefill") else None
    return ours if isinstance(ours, dict) else {}
