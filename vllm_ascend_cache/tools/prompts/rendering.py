"""A chat as text, with the messages prepared as vLLM's server prepares them for a template."""

import hashlib
import json
from contextlib import suppress
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, cast

from vllm_ascend_cache import agent_prompts
from vllm_ascend_cache.agent_prompts import Message
from vllm_ascend_cache.tools.prompts.chat_form import Chat

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_KEPT = ("role", "name", "tool_call_id", "reasoning")


class ChatRenderer:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        # Images and the like. Each tells prompts apart, but only a processor could count its tokens.
        self.num_media = 0
        self._ask = cache(lambda question, role: question(role, self._text))

    def render(self, chat: Chat) -> str:
        """A template is a program, and may raise anything."""
        untagged = list(map(agent_prompts.without_billing_tag, chat.messages))
        return self._text(agent_prompts.with_notes_placed(untagged, self._ask), **chat.arguments)

    def _text(self, messages: list[Message], **arguments: Any) -> str:
        prepared = list(map(self._prepare, self._without_developers(messages)))
        return cast(str, self._tokenizer.apply_chat_template(prepared, **arguments | {"tokenize": False}))

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether the template goes through a message's parts itself."""
        message = {"role": "user", "content": [{"type": "text", "text": "TextA"}]}
        with suppress(Exception):
            text = self._tokenizer.apply_chat_template([message], tokenize=False)
            return "TextA" in text and "'type'" not in text and '"type"' not in text
        return False

    def _without_developers(self, messages: list[Message]) -> list[Message]:
        template = str(self._tokenizer.chat_template)
        if "developer" not in map(agent_prompts.role_of, messages) or "'developer'" in template.replace('"', "'"):
            return messages
        messages = [{**one, "role": "system"} if one["role"] == "developer" else one for one in messages]
        if (count := agent_prompts.num_leading(messages)) < 2:
            return messages
        texts = ("\n".join(self._texts_of(one)) for one in messages[:count])
        return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *messages[count:]]

    def _prepare(self, message: Message) -> dict[str, Any]:
        prepared = {name: message[name] for name in _KEPT if message.get(name) is not None}
        texts = self._texts_of(message)
        in_parts = self._takes_parts and message["role"] != "tool"
        prepared["content"] = [{"type": "text", "text": text} for text in texts] if in_parts else "\n".join(texts)
        if message.get("tool_calls"):
            prepared["tool_calls"] = list(map(_with_parsed_arguments, message["tool_calls"]))
        if (reasoning := message.get("reasoning") or message.get("reasoning_content")) is not None:
            prepared["reasoning"] = prepared["reasoning_content"] = reasoning
        return prepared

    def _texts_of(self, message: Message) -> list[str]:
        content = message.get("content")
        return [content] if isinstance(content, str) else list(map(self._text_of, content or ()))

    def _text_of(self, part: str | dict[str, object]) -> str:
        if isinstance(part, str):
            return part
        for name in ("text", "refusal", "thinking"):
            if isinstance(text := part.get(name), str):
                return text
        self.num_media += 1
        return hashlib.blake2s(json.dumps(part, sort_keys=True).encode(), digest_size=8).hexdigest()


def _with_parsed_arguments(call: dict[str, object]) -> dict[str, object]:
    """Clients send them as JSON text, and templates expect an object."""
    if isinstance(function := call.get("function"), dict):
        with suppress(KeyError, TypeError, ValueError, RecursionError):
            return call | {"function": function | {"arguments": json.loads(function["arguments"] or "{}")}}
    return call
