"""Reads the cache options in the events of /v1/realtime. They hold for the rest of the session."""

from typing import NoReturn

from fastapi import WebSocketDisconnect, status
from vllm.entrypoints.speech_to_text.realtime.connection import RealtimeConnection
from vllm.exceptions import VLLMValidationError

from vllm_ascend_cache.adapters.front_end import reading
from vllm_ascend_cache.request_options import SALT, STORE, current
from vllm_ascend_cache.upstream import patches
from vllm_ascend_cache.upstream_fixes.requests.refusal import Refusal


def install() -> None:
    patches.around(RealtimeConnection, "handle_event", _handling)


async def _handling(handle: patches.Function, session: RealtimeConnection, event: object) -> None:
    try:
        _follow(session, event)
    except VLLMValidationError as refusal:
        # A client may send its audio without waiting for an answer, so the session must not go on.
        await session.send_error(str(refusal), "invalid_event")
        await session.websocket.close(status.WS_1008_POLICY_VIOLATION)
        patches.replace(session.websocket, "receive_text", _disconnected)
    else:
        await handle(session, event)


def _follow(session: RealtimeConnection, event: object) -> None:
    nested = event.get("session") if isinstance(event, dict) else None
    given = reading.from_http(session.websocket.headers.raw, (), event, nested).over(current.get())
    is_transcribing = session.generation_task is not None and not session.generation_task.done()
    if is_transcribing and given != current.get():
        raise Refusal(f"{SALT}, {STORE} and the other cache options cannot change during a transcription.")
    current.set(given)


async def _disconnected() -> NoReturn:
    """Only this error ends vLLM's loop without a traceback in the log."""
    raise WebSocketDisconnect(status.WS_1008_POLICY_VIOLATION)
