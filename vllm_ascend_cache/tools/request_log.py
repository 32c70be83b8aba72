"""Reads a log of requests: one body on each line, or OpenAI's batch format, which wraps it in `body`."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from vllm_ascend_cache.request_options import DEEPEST, SALT, STORE, may_hold_options
from vllm_ascend_cache.tools.json_lines import TraceError

CHAT, COMPLETIONS, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"
_PROMPTS = {CHAT: "messages", COMPLETIONS: "prompt", MESSAGES: "messages", RESPONSES: "input"}
# A request can hold images.
MAX_REQUEST_LENGTH = 64 << 20
MAX_DEPTH = 128
# What only a body for /v1/messages has: its fields, and the types of its blocks.
_MESSAGES_FIELDS = ("system", "stop_sequences", "output_config", "thinking", "anthropic_version")
_MESSAGES_BLOCKS = ("tool_use", "tool_result", "redacted_thinking")
_EMBEDDINGS_FIELDS = ("encoding_format", "dimensions")


class LoggedRequest(NamedTuple):
    line_number: int
    # Where a server takes it.
    path: str
    # As it was logged. Only its kind and its depth have been checked.
    body: dict[str, object]
    # The line's own field of that name, if it has one.
    timestamp: object

    @property
    def scope(self) -> tuple[str | None, str | None]:
        """Its model and its salt. Requests that differ here share no block. Raises TraceError."""
        model, salts = self.body.get("model"), list(_values_of(SALT, self.body))
        salt = salts[0] if salts else None
        if not isinstance(model, str | None) or not isinstance(salt, str | None):
            raise TraceError(f"line {self.line_number}: `model` and `{SALT}` must be text")
        if any(one != salt for one in salts):
            raise TraceError(f"line {self.line_number}: `{SALT}` is given twice, with different values")
        return model, salt

    @property
    def stores(self) -> bool:
        return 0 not in _values_of(STORE, self.body)


def _values_of(option: str, fields: dict[str, object], depth: int = 0) -> Iterator[object]:
    """Wherever a server would find it."""
    for name, value in fields.items():
        if name == option and value is not None:
            yield value
        elif isinstance(value, dict) and depth < DEEPEST and may_hold_options(name):
            yield from _values_of(option, value, depth + 1)


def is_request(fields: dict[str, object]) -> bool:
    """Whether this line is a log's, and not a trace's."""
    return "hash_ids" not in fields and any(name in fields for name in ("messages", "prompt", "body", "input"))


def read_request(number: int, fields: dict[str, object]) -> LoggedRequest:
    """Raises TraceError."""
    body = fields.get("body", fields)
    if not isinstance(body, dict):
        raise TraceError(f"line {number}: `body` must be a JSON object")
    if _is_too_deep(body):
        raise TraceError(f"line {number}: a value is nested more than {MAX_DEPTH} levels deep")
    url = fields.get("url") if "body" in fields else None
    if (path := _path_of(body, url.partition("?")[0].rstrip("/") if isinstance(url, str) else "")) is None:
        raise TraceError(
            f"line {number}: it has neither `messages` nor `prompt`, nor the `input` of a response; only requests for"
            f" {CHAT}, {COMPLETIONS}, {MESSAGES} and {RESPONSES} can be read"
        )
    return LoggedRequest(number, path, body, fields.get("timestamp"))


def _path_of(body: dict[str, object], url: str) -> str | None:
    """A batch line's `url` decides. A body with no mark of chat or Messages has the same prompt on both routes."""
    if url:
        return next(
            (path for path, name in _PROMPTS.items() if url.endswith(path) and body.get(name) is not None), None
        )
    if body.get("messages") is not None:
        return MESSAGES if _is_for_messages(body) and not _is_for_chat(body) else CHAT
    if (given := body.get("input")) is not None:
        is_a_prompt = isinstance(given, str) or (isinstance(given, list) and len(given) == len(list(_objects(given))))
        return RESPONSES if is_a_prompt and not any(name in body for name in _EMBEDDINGS_FIELDS) else None
    return COMPLETIONS if body.get("prompt") is not None else None


def _is_for_chat(body: dict[str, object]) -> bool:
    return any("function" in tool for tool in _objects(body.get("tools"))) or any(
        message.get("tool_calls") or message.get("role") in ("tool", "developer")
        for message in _objects(body["messages"])
    )


def _is_for_messages(body: dict[str, object]) -> bool:
    blocks = chain.from_iterable(_objects(message.get("content")) for message in _objects(body["messages"]))
    choice = body.get("tool_choice")
    return (
        any(body.get(name) is not None for name in _MESSAGES_FIELDS)
        or any("input_schema" in tool for tool in _objects(body.get("tools")))
        or (isinstance(choice, dict) and choice.get("type") in ("auto", "any", "tool", "none"))
        or any(block.get("type") in _MESSAGES_BLOCKS or "source" in block or "signature" in block for block in blocks)
    )


def _objects(items: object) -> Iterator[dict[str, object]]:
    return (item for item in (items if isinstance(items, list) else ()) if isinstance(item, dict))


def _is_too_deep(body: dict[str, object]) -> bool:
    level: list[dict[str, object] | list[object]] = [body]
    for _ in range(MAX_DEPTH):
        values = chain.from_iterable(one.values() if isinstance(one, dict) else one for one in level)
        if not (level := [value for value in values if isinstance(value, dict | list)]):
            return False
    return True
