"""A body for OpenAI's Responses API as one for chat completions."""

from collections.abc import Callable
from typing import Any

import msgspec

Message = dict[str, Any]
_UNFINISHED = ("in_progress", "incomplete")
_Content = str | list[dict[str, Any]] | None


class _Item(msgspec.Struct):
    type: str = "message"
    role: str | None = None
    status: str | None = None
    content: _Content = None
    summary: _Content = None
    output: _Content = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None


class _Body(msgspec.Struct):
    input: str | list[_Item]
    instructions: str | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    reasoning: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    truncation: str | None = None


def as_chat(fields: dict[str, Any], is_oldest_line: bool, leave_out: Callable[[str], None]) -> dict[str, Any]:
    """Raises msgspec.ValidationError."""
    body = msgspec.convert(fields, _Body)
    items = [_Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    messages: list[Message] = [{"role": "system", "content": body.instructions}] if body.instructions else []
    for item in items:
        if is_oldest_line and item.role == "assistant" and item.status is None:
            # 0.23 joins a text to the calls before it only if it is an answer as the server gave it.
            messages.append({"role": "assistant"})
        _add(item, messages, leave_out)
    if body.truncation == "auto":
        leave_out("`truncation`")
    functions = [tool for tool in body.tools or () if tool.get("type") == "function"]
    if len(functions) < len(body.tools or ()):
        leave_out("a tool that is no function")
    tools, arguments = [{"function": tool} for tool in functions], dict(body.chat_template_kwargs or {})
    if is_oldest_line:
        tools = []
        if functions and body.tool_choice != "none":
            arguments.setdefault("tools", [{"type": "function", "function": _dumped(tool)} for tool in functions])
    goes_on = bool(items) and items[-1].type in ("message", "reasoning") and items[-1].status in _UNFINISHED
    return {
        "messages": messages,
        "tools": tools,
        "chat_template_kwargs": arguments,
        "reasoning_effort": (body.reasoning or {}).get("effort"),
        "add_generation_prompt": not goes_on,
        "continue_final_message": goes_on,
    }


def _add(item: _Item, messages: list[Message], leave_out: Callable[[str], None]) -> None:
    if item.type == "function_call":
        call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}, "type": "function"}
        _answer(messages).setdefault("tool_calls", []).append(call)
    elif item.type == "function_call_output":
        messages.append({"role": "tool", "content": _in_chat_parts(item.output), "tool_call_id": item.call_id})
    elif item.type == "reasoning":
        _answer(messages, lacking="reasoning")["reasoning"] = _first_text(item.content or item.summary)
    elif item.type != "message":
        leave_out(f"an item of the type {item.type!r:.40}")
    elif item.role == "assistant":
        _answer(messages, lacking="content")["content"] = _first_text(item.content)
    else:
        messages.append({"role": item.role, "content": _in_chat_parts(item.content)})


def _answer(messages: list[Message], lacking: str = "") -> Message:
    """The reasoning, the text and the calls of one answer are items of their own, and become one message."""
    if not messages or messages[-1]["role"] != "assistant" or lacking in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]


def _in_chat_parts(content: _Content) -> _Content:
    return list(map(_as_chat_part, content)) if isinstance(content, list) else content


def _as_chat_part(part: dict[str, Any]) -> dict[str, Any]:
    if part.get("type") == "input_image":
        return {"type": "image_url", "image_url": {"url": part.get("image_url")}}
    return {"type": "text", "text": part["text"]} if "text" in part else part


def _first_text(content: _Content) -> object:
    return content[0].get("text", "") if content and isinstance(content, list) else content or ""


def _dumped(tool: dict[str, Any]) -> dict[str, Any]:
    """0.23 gives the template every field that its `openai` package knows."""
    from openai.types.responses import FunctionTool

    return FunctionTool.model_construct(**tool).model_dump(warnings=False)
