"""Gives a logged request's tokens, with the model's tokenizer and chat template."""

import re
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Annotated

import msgspec
from cachetools import LRUCache

from vllm_ascend_cache.tools.json_lines import TraceError, convert
from vllm_ascend_cache.tools.prompts import chat_form
from vllm_ascend_cache.tools.prompts.rendering import ChatRenderer
from vllm_ascend_cache.tools.request_log import COMPLETIONS, LoggedRequest
from vllm_ascend_cache.upstream import versions

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MOST_REMEMBERED_TOKENS = 32 << 20
_TokenId = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]


class _Completion(msgspec.Struct):
    prompt: str | list[str | _TokenId | list[_TokenId]]
    add_special_tokens: bool = True


class _Truncation(msgspec.Struct):
    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None


class LeftOut(Counter[str]):
    """What would change a prompt on a server, and is not followed here."""

    def add(self, what: str) -> None:
        self[what] += 1

    def warnings(self) -> list[str]:
        return [f"{what} changes a prompt, and is left out of {count:,}" for what, count in self.most_common(10)]


def completions_of(request: LoggedRequest) -> tuple[Sequence[str | list[int]], bool]:
    """Its prompts, and whether a text gets special tokens. Raises TraceError."""
    completion = convert(request.line_number, request.body, _Completion)
    items = [completion.prompt] if isinstance(completion.prompt, str) else completion.prompt
    if len(set(map(type, items))) != 1:
        raise TraceError(
            f"line {request.line_number}: `prompt` must be text, token ids, or a list of one of these kinds"
        )
    token_ids = [item for item in items if isinstance(item, int)]
    prompts = [token_ids] if token_ids else [item for item in items if not isinstance(item, int)]
    return prompts, completion.add_special_tokens


def truncated(request: LoggedRequest, tokens: Sequence[int], left_out: LeftOut) -> Sequence[int]:
    asked = convert(request.line_number, request.body, _Truncation)
    if not (length := asked.truncate_prompt_tokens):
        return tokens
    if length < 0:
        left_out.add("`truncate_prompt_tokens` of -1")
        return tokens
    return tokens[:length] if asked.truncation_side == "right" else tokens[-length:]


class LogTokenizer:
    """It follows the release line that is installed, or else the newest."""

    def __init__(self, load: Callable[[], "PreTrainedTokenizerBase"]) -> None:
        """`load` is called at the first prompt that is text."""
        self.left_out = LeftOut()
        self._load = load
        self._line = versions.release_line() or versions.LINES[-1]
        self._encoded: LRUCache[str, array[int]] = LRUCache(_MOST_REMEMBERED_TOKENS, lambda ids: len(ids) + 64)

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        return self._load()

    def warnings(self) -> list[str]:
        num_media = self._renderer.num_media if "_renderer" in vars(self) else 0
        of_media = [f"the tokens of {num_media:,} media item(s) are not counted"] if num_media else []
        return self.left_out.warnings() + of_media

    def chat_of(self, request: LoggedRequest) -> chat_form.Chat | None:
        """None for a completion. Raises TraceError."""
        chat_form.note_what_is_left_out(request, self.left_out.add)
        return None if request.path == COMPLETIONS else chat_form.chat_of(request, self._line, self.left_out.add)

    def prompts(self, request: LoggedRequest, chat: chat_form.Chat | None) -> list[Sequence[int]]:
        """Raises TraceError."""
        if chat is None:
            prompts, add_special_tokens = completions_of(request)
        else:
            prompts, add_special_tokens = [self._render(request.line_number, chat)], chat.add_special_tokens
        try:
            encoded = [self._encode(one, add_special_tokens) if isinstance(one, str) else one for one in prompts]
        except UnicodeError:
            raise TraceError(f"line {request.line_number}: its text holds half of a surrogate pair") from None
        return [truncated(request, tokens, self.left_out) for tokens in encoded]

    @cached_property
    def _renderer(self) -> ChatRenderer:
        return ChatRenderer(self.tokenizer)

    @cached_property
    def _before_a_mark(self) -> re.Pattern[str]:
        """No token reaches across the start of a special one, unless that strips the space before it."""
        added = self.tokenizer.added_tokens_decoder.values()
        marks = [one.content for one in added if one.special and not (one.lstrip or one.single_word or one.normalized)]
        # One that is part of a longer one might not be the token there.
        whole = [mark for mark in marks if sum(mark in one.content for one in added) == 1]
        return re.compile(f"(?={'|'.join(map(re.escape, whole))})" if whole else "(?!)")

    def _render(self, number: int, chat: chat_form.Chat) -> str:
        if not self.tokenizer.chat_template:
            raise TraceError(f"line {number}: it has `messages`, and the model has no chat template")
        try:
            return self._renderer.render(chat)
        except MemoryError:
            raise
        except Exception as error:
            cause = "".join(filter(str.isprintable, str(error)[:300]))
            raise TraceError(f"line {number}: the chat template refuses it: {cause}") from None

    def _encode(self, text: str, add_special_tokens: bool) -> Sequence[int]:
        """Each turn repeats the messages of the one before, so each message is encoded once."""
        text.encode()
        if add_special_tokens:
            return self.tokenizer.encode(text, add_special_tokens=True, verbose=False)
        tokens = array("i")
        for piece in filter(None, self._before_a_mark.split(text)):
            if (ids := self._encoded.get(piece)) is None:
                ids = array("i", self.tokenizer.encode(piece, add_special_tokens=False, verbose=False))
                if len(ids) < _MOST_REMEMBERED_TOKENS // 2:
                    self._encoded[piece] = ids
            tokens += ids
        return tokens
