"""A body for Anthropic's Messages API as one for chat completions."""

import json
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any

import msgspec

from vllm_ascend_cache.agent_prompts import BILLING_TAG, without_billing_tag
from vllm_ascend_cache.upstream import versions

Message = dict[str, Any]
_NO_THINKING = ("disabled", "between_tools")


class _Block(msgspec.Struct):
    type: str
    text: str | None = None
    thinking: str | None = None
    source: dict[str, Any] | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: "str | list[_Block] | None" = None


class _Turn(msgspec.Struct):
    role: str
    content: str | list[_Block]


class _Tool(msgspec.Struct):
    name: str
    input_schema: dict[str, Any]
    description: str | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class _Body(msgspec.Struct):
    messages: list[_Turn]
    system: str | list[_Block] | None = None
    tools: list[_Tool] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    output_config: dict[str, Any] | None = None
    thinking: dict[str, Any] | None = None


def as_chat(fields: dict[str, Any], line: str, leave_out: Callable[[str], None]) -> dict[str, Any]:
    """Raises msgspec.ValidationError."""
    body, is_oldest = msgspec.convert(fields, _Body), line == versions.LINES[0]
    leading = [turn.content for turn in takewhile(lambda turn: turn.role == "system", body.messages)]
    texts = [_system_text(content) for content in (body.system, *leading) if content]
    if len(texts) > 1 and not is_oldest:
        leave_out("whether the template takes a second system message at the start")
    has_a_system_prompt = any(texts) or (isinstance(body.system, str) and body.system)
    messages: list[Message] = [{"role": "system", "content": "".join(texts)}] if has_a_system_prompt else []
    for turn in body.messages[len(leading) :]:
        if turn.role != "system":
            messages += _messages_of(turn, leave_out)
        elif text := _system_text(turn.content):
            messages.append({"role": "system", "content": text})
    effort = (body.output_config or {}).get("effort")
    if versions.numbers(line) >= versions.numbers("0.35") and (body.thinking or {}).get("type") in _NO_THINKING:
        effort = "none"
    return {
        "messages": messages,
        "tools": [_function(tool, is_oldest) for tool in body.tools or ()],
        "chat_template_kwargs": body.chat_template_kwargs,
        "reasoning_effort": effort,
    }


def _system_text(content: str | list[_Block]) -> str:
    if isinstance(content, str):
        return without_billing_tag({"role": "system", "content": content})["content"]
    return "".join(block.text for block in content if block.text and not block.text.startswith(BILLING_TAG))


def _messages_of(turn: _Turn, leave_out: Callable[[str], None]) -> Iterator[Message]:
    """A tool's result is a message of its own, before the rest of its turn."""
    if isinstance(turn.content, str):
        yield {"role": turn.role, "content": turn.content}
        return
    message: Message = {"role": turn.role}
    for block in turn.content:
        if block.type == "tool_result":
            yield from _result(block, leave_out)
        elif block.type == "tool_use":
            function = {"name": block.name or "", "arguments": json.dumps(block.input or {})}
            message.setdefault("tool_calls", []).append({"id": block.id, "type": "function", "function": function})
        elif block.type == "thinking":
            message["reasoning"] = message.get("reasoning", "") + (block.thinking or "")
        elif part := _part(block, leave_out):
            message.setdefault("content", []).append(part)
    if "content" in message or turn.role != "user":
        yield message


def _result(block: _Block, leave_out: Callable[[str], None]) -> Iterator[Message]:
    blocks = [_Block("text", block.content)] if isinstance(block.content, str) else block.content or []
    text = "\n".join(one.text or "" for one in blocks if one.type == "text")
    yield {"role": "tool", "tool_call_id": block.tool_use_id or "", "content": text}
    if images := [part for one in blocks if one.type != "text" and (part := _part(one, leave_out))]:
        yield {"role": "user", "content": images}


def _part(block: _Block, leave_out: Callable[[str], None]) -> dict[str, Any] | None:
    if block.type == "text":
        return {"type": "text", "text": block.text} if block.text else None
    if block.type == "image" and (source := block.source):
        data = f"data:{source.get('media_type', 'image/jpeg')};base64,{source.get('data', '')}"
        return {"type": "image_url", "image_url": {"url": source.get("url", data)}}
    # The server leaves that one out too.
    if block.type != "redacted_thinking":
        leave_out(f"a block of the type {block.type!r:.40}")
    return None


def _function(tool: _Tool, is_oldest: bool) -> dict[str, Any]:
    schema = tool.input_schema | ({} if "type" in tool.input_schema else {"type": "object"})
    function = {"name": tool.name, "description": tool.description, "parameters": schema}
    return {"function": function | {"strict": None if is_oldest else tool.strict, "defer_loading": tool.defer_loading}}
