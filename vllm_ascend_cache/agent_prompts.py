"""The only two changes that the plugin makes to a chat's messages. The server and the commands share them.

An agent adds a note or a tag to each request. Wherever that changes an earlier part of the prompt, the rest misses.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import deepcopy
from itertools import takewhile
from typing import Any

Message = Mapping[str, Any]
Render = Callable[[list[Message]], str]
Question = Callable[[str, Render], bool]

BILLING_TAG = "x-anthropic-billing-header"
NOTE_ROLES = ("system", "developer")
_TEXT_TYPES = ("text", "input_text")
_SEPARATOR = "\n\n"


def role_of(message: object) -> object:
    return message.get("role") if isinstance(message, Mapping) else None


def without_billing_tag(message: Message) -> Message:
    """The tag is the first line of a text, and differs in each request."""
    if role_of(message) not in NOTE_ROLES or not isinstance(content := message.get("content"), Iterable):
        return message
    if isinstance(content, str):
        return {**message, "content": _after_the_tag(content)}
    parts = []
    for part in content:
        if not (text := _text_of(part)) or not text.startswith(BILLING_TAG):
            parts.append(part)
        elif rest := _after_the_tag(text):
            parts.append(_with_text(part, rest))
    return {**message, "content": parts}


def num_leading(messages: Iterable[object]) -> int:
    """The messages of the system prompt. Any later one of their roles is a *note*."""
    return sum(1 for _ in takewhile(lambda message: role_of(message) in NOTE_ROLES, messages))


def may_follow_a_result(role: str, render: Render) -> bool:
    """Where roles must alternate, as in Mistral's templates, a tool's result counts as part of the answer."""
    call = {"id": "call00001", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    messages: list[Message] = [
        {"role": "user", "content": "A"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    messages.append({"role": "tool", "tool_call_id": call["id"], "name": "read", "content": "B"})
    return _tried(render, [*messages, {"role": role, "content": "C"}]) is not None or _tried(render, messages) is None


def stays_in_place(role: str, render: Render) -> bool:
    """Whether a template takes a note of this role. Some refuse it, some drop it, and some move it to the top."""
    roles = ["system", "user", "assistant", role, "user", role]
    texts = [f"Text{letter}" for letter in "ABCDEF"]
    prompt = _tried(render, [{"role": one, "content": text} for one, text in zip(roles, texts, strict=True)]) or ""
    places = [prompt.find(text) for text in texts[1:]]
    return min(places) >= 0 and places == sorted(places)


def with_notes_placed(messages: Sequence[Message], ask: Callable[[Question, str], bool]) -> list[Message]:
    """`ask` puts a question about a role to the template. A chat with no note asks none."""
    start = num_leading(messages)
    leading, rest = list(messages[:start]), messages[start:]
    forbidden = [role for role in NOTE_ROLES if role in map(role_of, rest) and not ask(stays_in_place, role)]
    if not forbidden:
        return list(messages)
    if "developer" in forbidden and start > 1:
        # vLLM merges these only while it sees a developer's message.
        texts = ("\n".join(filter(None, map(_text_of, _parts_of(one)))) for one in leading)
        leading = [{"role": "system", "content": _SEPARATOR.join(filter(None, texts))}]
    has_results = "tool" in map(role_of, rest)
    hosts = ("user", "tool") if has_results and not ask(may_follow_a_result, "user") else ("user",)
    return [*leading, *_in_the_users_turns(rest, forbidden, hosts)]


def _tried(render: Render, messages: list[Message]) -> str | None:
    try:
        return render(deepcopy(messages))
    except Exception:
        # A template is a program, and may raise anything.
        return None


def _in_the_users_turns(messages: Sequence[Message], roles: Collection[str], hosts: Collection[str]) -> list[Message]:
    """Each note joins the message before it if its role is in `hosts`, or else the user's next, or becomes one.

    Where a note goes never depends on a later turn, so the next request has the same prefix.
    """
    placed: list[Message] = []
    # They wait for the end of a tool's results, which must follow their call at once.
    notes: list[Message] = []

    def place_the_notes() -> None:
        for note in notes:
            if placed and role_of(placed[-1]) in hosts:
                placed[-1] = {**placed[-1], "content": _joined(placed[-1], note)}
            else:
                placed.append({"role": "user", "content": _parts_of(note)})
        notes.clear()

    for message in messages:
        if role_of(message) in roles:
            notes += [message] if message.get("content") else []
            continue
        if role_of(message) == "user" and notes and not (placed and role_of(placed[-1]) in hosts):
            place_the_notes()
            message = {**message, "content": _joined(placed.pop(), message)}
        elif role_of(message) != "tool":
            place_the_notes()
        placed.append(message)
    place_the_notes()
    return placed


def _joined(first: Message, second: Message) -> list[object]:
    """Two texts become one, so that no template's way with parts has a say."""
    before, after = _parts_of(first), _parts_of(second)
    if before and after and (one := _text_of(before[-1])) is not None and (other := _text_of(after[0])) is not None:
        return [*before[:-1], _with_text(before[-1], one + _SEPARATOR + other), *after[1:]]
    return [*before, *after]


def _parts_of(message: Message) -> list[object]:
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def _text_of(part: object) -> str | None:
    text = part.get("text") if isinstance(part, Mapping) and part.get("type") in _TEXT_TYPES else part
    return text if isinstance(text, str) else None


def _with_text(part: object, text: str) -> object:
    return {**part, "text": text} if isinstance(part, Mapping) else text


def _after_the_tag(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(BILLING_TAG) else text
