"""Reads a log of OpenAI-style requests: one body on each line, or the batch format, which wraps it in `body`."""

from typing import NamedTuple

from vllm_ascend_cache.tools.json_lines import TraceError

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"


class LoggedRequest(NamedTuple):
    line_number: int
    # Where a server takes it.
    path: str
    # As it was logged. Only its kind has been checked.
    body: dict[str, object]
    # The line's own field of that name, if it has one.
    timestamp: object


def is_request(fields: dict[str, object]) -> bool:
    """Whether this line is a log's, and not a trace's."""
    return "hash_ids" not in fields and any(name in fields for name in ("messages", "prompt", "body", "input"))


def read_request(number: int, fields: dict[str, object]) -> LoggedRequest:
    """Raises TraceError."""
    body = fields.get("body", fields)
    if not isinstance(body, dict):
        raise TraceError(f"line {number}: `body` must be a JSON object")
    if body.get("messages") is not None:
        return LoggedRequest(number, CHAT, body, fields.get("timestamp"))
    if body.get("prompt") is not None:
        return LoggedRequest(number, COMPLETIONS, body, fields.get("timestamp"))
    raise TraceError(
        f"line {number}: it has neither `messages` nor `prompt`; only requests for {CHAT} and {COMPLETIONS} can be read"
    )
