"""Any conversation as a chat: its messages, its tools and the template's arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from vllm_ascend_cache.tools.json_lines import TraceError, convert
from vllm_ascend_cache.tools.prompts import messages_api, responses_api
from vllm_ascend_cache.tools.request_log import MESSAGES, RESPONSES, LoggedRequest
from vllm_ascend_cache.upstream import versions

# They change a prompt in ways that only the server that got the request could follow.
_NOT_FOLLOWED = ("chat_template", "prompt_embeds", "previous_response_id", "conversation", "suffix")


class _Message(msgspec.Struct):
    role: str
    content: str | list[str | dict[str, object]] | None = None
    tool_calls: list[dict[str, object]] | None = None


class _Tool(msgspec.Struct):
    function: dict[str, object]
    defer_loading: bool | None = None


class _Body(msgspec.Struct):
    messages: list[_Message]
    tools: list[_Tool] | None = None
    documents: list[dict[str, object]] | None = None
    chat_template_kwargs: dict[str, object] | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    # All that the template gets beside them.
    arguments: dict[str, Any]
    add_special_tokens: bool


def note_what_is_left_out(request: LoggedRequest, leave_out: Callable[[str], None]) -> None:
    for name in _NOT_FOLLOWED:
        if request.body.get(name):
            leave_out(f"`{name}`")


def chat_of(request: LoggedRequest, line: str, leave_out: Callable[[str], None]) -> Chat:
    """As release line `line` would. `leave_out` is told of each thing that is not followed. Raises TraceError."""
    fields: dict[str, Any] = request.body
    is_oldest = line == versions.LINES[0]
    try:
        if request.path == MESSAGES:
            fields = messages_api.as_chat(fields, line, leave_out)
        elif request.path == RESPONSES:
            fields = responses_api.as_chat(fields, is_oldest, leave_out)
    except msgspec.ValidationError as error:
        raise TraceError(f"line {request.line_number}: {str(error).replace('`$.', '`')}") from None
    except UnicodeError:
        raise TraceError(f"line {request.line_number}: a string holds half of a surrogate pair") from None
    body = convert(request.line_number, fields, _Body)
    arguments = dict(body.chat_template_kwargs or {})
    if arguments.pop("chat_template", None):
        leave_out("`chat_template`")
    if body.reasoning_effort is not None:
        arguments["reasoning_effort"] = body.reasoning_effort
        arguments.setdefault("enable_thinking", body.reasoning_effort != "none")
    if body.tools:
        arguments.setdefault("tools", [_as_the_template_gets(tool, is_oldest) for tool in body.tools])
    if body.documents is not None:
        arguments["documents"] = body.documents
    arguments.update(
        add_generation_prompt=body.add_generation_prompt, continue_final_message=body.continue_final_message
    )
    return Chat(fields["messages"], arguments, body.add_special_tokens)


def _as_the_template_gets(tool: _Tool, keeps_unknown_fields: bool) -> dict[str, object]:
    """vLLM puts a tool's fields into an order of its own."""
    given = {"defer_loading": tool.defer_loading} | tool.function
    function = {name: given.get(name) for name in ("name", "description", "parameters")}
    optional = ("defer_loading", *given) if keeps_unknown_fields else ("strict", "defer_loading")
    function |= {name: given[name] for name in optional if given.get(name) is not None}
    deferred = {} if tool.defer_loading is None else {"defer_loading": tool.defer_loading}
    return {"type": "function", "function": function, **deferred}
