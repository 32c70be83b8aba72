"""Wakes an idle engine for an erasure. vLLM blocks the scheduler's thread until a request comes."""

from collections.abc import Callable
from functools import partial

from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine.core import EngineCoreProc

from vllm_ascend_cache.upstream import our_config, patches


def install() -> None:
    """An engine in its caller's process has no such loop, and follows an erasure at its next step."""
    patches.around(EngineCoreProc, "_process_input_queue", _waking_for_erasures)


def _waking_for_erasures(wait_for_work: Callable[[EngineCoreProc], None], core: EngineCoreProc) -> None:
    if not core.has_work():
        wake = partial(core.input_queue.put_nowait, (EngineCoreRequestType.WAKEUP, None))
        if our_config.has_our_connector(core.vllm_config):
            core.scheduler.connector.side.tiers.erasures.on_change = wake  # type: ignore[attr-defined]
        if outputs := vars(core.scheduler).get("encoder_outputs"):
            outputs.watch.known.on_change = wake
    wait_for_work(core)
