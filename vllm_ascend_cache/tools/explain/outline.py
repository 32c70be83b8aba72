"""Names a change by the part of the request that it is in. Changes with equal names are one cause."""

import json
import re
import sys
from bisect import bisect_left
from typing import NamedTuple

from vllm_ascend_cache.agent_prompts import NOTE_ROLES, without_billing_tag
from vllm_ascend_cache.tools.prompts.chat_form import Chat

_LANDMARK_LENGTH = 24
# With the comma, the full stop and the colon of Chinese.
_BETWEEN_WORDS = re.compile(r"[\s\uff0c\u3002\uff1a]+")
_THINKING = re.compile(r"<think>.*?</think>\s*", re.DOTALL)
_MESSAGES = {
    "user": "An earlier message of the user",
    "assistant": "An earlier answer",
    "tool": "An earlier result of a tool",
}


class _Message(NamedTuple):
    role: str
    # Only a system message's is kept.
    text: str
    digest: int
    digest_without_reasoning: int


class Outline(NamedTuple):
    messages: tuple[_Message, ...] = ()
    tools: tuple[int, ...] = ()
    tools_in_any_order: tuple[int, ...] = ()
    arguments: int = 0
    # A completion's prompt, if it is text.
    text: str = ""

    @classmethod
    def of_chat(cls, chat: Chat) -> "Outline":
        arguments = dict(chat.arguments)
        given = arguments.pop("tools", None)
        tools = given if isinstance(given, list) else []
        return cls(
            tuple(map(_outline_of, chat.messages)),
            tuple(hash(json.dumps(tool)) for tool in tools),
            tuple(sorted(hash(json.dumps(tool, sort_keys=True)) for tool in tools)),
            hash(json.dumps(arguments, sort_keys=True)),
        )


def cause_of(earlier: Outline, later: Outline) -> str:
    if not (earlier.messages and later.messages):
        return f"The prompt changes{_landmark(earlier.text, later.text)}"
    pairs = enumerate(zip(earlier.messages, later.messages, strict=False))
    index, (old, new) = next(((i, pair) for i, pair in pairs if pair[0] != pair[1]), (-1, (None, None)))
    if old and new and old.role in NOTE_ROLES and new.role in NOTE_ROLES:
        return f"{'A system note' if index else 'The system prompt'} changes{_landmark(old.text, new.text)}"
    if earlier.tools != later.tools:
        is_reordered = earlier.tools_in_any_order == later.tools_in_any_order
        return "The tools, or their fields, are reordered" if is_reordered else "The tools change"
    if not (old and new):
        if earlier.arguments != later.arguments:
            return "The template's arguments change"
        return "The template renders an earlier turn differently, as when it strips reasoning"
    if old.digest_without_reasoning == new.digest_without_reasoning:
        return "Reasoning is stripped from an earlier answer, or changes"
    if new in earlier.messages[index:]:
        return "Earlier messages are removed"
    if old in later.messages[index:]:
        return "A message is put in before earlier ones"
    return f"{_MESSAGES.get(old.role, 'An earlier message')} changes"


def _outline_of(message: dict[str, object]) -> _Message:
    role, content = str(message["role"]), without_billing_tag(message).get("content") or []
    parts = [content] if isinstance(content, str) else content
    texts = (part.get("text", part) if isinstance(part, dict) else part for part in parts)
    text, calls = "\n".join(map(str, texts)), str(message.get("tool_calls"))
    reasoning = str(message.get("reasoning") or message.get("reasoning_content") or "")
    digests = hash((role, text, calls, reasoning)), hash((role, _THINKING.sub("", text), calls))
    return _Message(role, sys.intern(text) if role in NOTE_ROLES else "", *digests)


def _landmark(one: str, other: str) -> str:
    if not (one and other):
        return ""
    length = bisect_left(range(len(one)), True, key=lambda count: not other.startswith(one[: count + 1]))
    # The word in which the change begins goes, as do the words with digits before it: all of a date or an id.
    *words, _ = _BETWEEN_WORDS.split(one[max(0, length - 200) : length])
    while words and (not words[-1] or any(map(str.isdigit, words[-1]))):
        words.pop()
    before = " ".join(words).strip()
    return f" after {before[-_LANDMARK_LENGTH:]!r}" if before else ""
