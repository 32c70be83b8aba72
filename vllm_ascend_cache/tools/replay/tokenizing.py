"""Turns logged requests into a trace's lines, with the model's tokenizer and chat template."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import starmap
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from vllm_ascend_cache.tools.json_lines import Line, TraceError, convert
from vllm_ascend_cache.tools.replay import Refusal
from vllm_ascend_cache.tools.request_log import CHAT, LoggedRequest, read_request

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class _Scope(msgspec.Struct, frozen=True):
    """Requests that differ here share no block. Another model's name is taken for a LoRA adapter's."""

    model: str | None = None
    cache_salt: str | None = None


class _Completion(msgspec.Struct):
    prompt: str | list[str | int | list[int]]
    add_special_tokens: bool = True


class _Message(msgspec.Struct):
    role: str
    content: str | list[str | dict[str, object]] | None = None
    tool_calls: list[dict[str, object]] | None = None


class _Chat(msgspec.Struct):
    messages: list[_Message]
    tools: list[dict[str, object]] | None = None
    documents: list[dict[str, object]] | None = None
    chat_template_kwargs: dict[str, object] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False


class LogTokenizer:
    """The defaults and the preparation of messages are those of vLLM's server."""

    def __init__(self, load: Callable[[], "PreTrainedTokenizerBase"], block_size: int) -> None:
        """`load` is called at the first prompt that is text."""
        self._tokenizer = cache(load)
        self._block_size = block_size
        # Images and the like. Each tells prompts apart, but only a processor could count its tokens.
        self.num_media = 0
        self.model_names: set[str | None] = set()

    def trace_lines(self, lines: Iterable[Line]) -> Iterator[Line]:
        """One for each prompt. Raises TraceError."""
        size = self._block_size
        for request in starmap(read_request, lines):
            scope = convert(request.line_number, request.body, _Scope)
            self.model_names.add(scope.model)
            for tokens in self.prompts(request):
                ids = [hash((scope, *tokens[end - size : end])) for end in range(size, len(tokens) + 1, size)]
                fields = dict(block_size=size, timestamp=request.timestamp, input_length=len(tokens), hash_ids=ids)
                yield request.line_number, fields

    def prompts(self, request: LoggedRequest) -> list[list[int]]:
        number = request.line_number
        if request.path == CHAT:
            chat = convert(number, request.body, _Chat)
            return [self._encode(number, self._render(request, chat), chat.add_special_tokens)]
        completion = convert(number, request.body, _Completion)
        items = [completion.prompt] if isinstance(completion.prompt, str) else completion.prompt
        if len(set(map(type, items))) != 1:
            raise TraceError(f"line {number}: `prompt` must be text, token ids, or a list of one of these kinds")
        if token_ids := [item for item in items if isinstance(item, int)]:
            return [token_ids]
        texts = [self._encode(number, item, completion.add_special_tokens) for item in items if isinstance(item, str)]
        return texts or [item for item in items if isinstance(item, list)]

    def _encode(self, number: int, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeError:
            raise TraceError(f"line {number}: its text holds half of a surrogate pair") from None
        return self._tokenizer().encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def _render(self, request: LoggedRequest, chat: _Chat) -> str:
        tokenizer = self._tokenizer()
        if not tokenizer.chat_template:
            raise TraceError(f"line {request.line_number}: it has `messages`, and the model has no chat template")
        options = (chat.chat_template_kwargs or {}) | dict(
            tools=chat.tools or None,
            documents=chat.documents,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            tokenize=False,
        )
        # A server does not run a client's template either, unless it is told to.
        options.pop("chat_template", None)
        logged = convert(request.line_number, request.body["messages"], list)
        try:
            messages = list(map(self._prepare, logged, chat.messages))
            return tokenizer.apply_chat_template(messages, **options)
        except MemoryError:
            raise
        except Exception as error:  # A template is a program, and may raise anything.
            raise TraceError(f"line {request.line_number}: the chat template refuses it: {error}") from None

    def _prepare(self, fields: dict[str, object], message: _Message) -> dict[str, object]:
        content = message.content or ""
        prepared = {name: value for name, value in fields.items() if value is not None and name != "tool_calls"}
        prepared["content"] = content if isinstance(content, str) else "\n".join(map(self._text_of, content))
        if message.tool_calls:
            prepared["tool_calls"] = list(map(_with_parsed_arguments, message.tool_calls))
        if "reasoning" in prepared:
            prepared["reasoning_content"] = prepared["reasoning"]
        return prepared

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
        with suppress(KeyError, TypeError, ValueError):
            return call | {"function": function | {"arguments": json.loads(function["arguments"] or "{}")}}
    return call


def load_tokenizer(model: str | None) -> "PreTrainedTokenizerBase":
    if model is None:
        raise TraceError("a request log with text needs --model, for its tokenizer")
    path = Path(model).expanduser()
    place = str(path.parent if path.is_file() else path) if path.exists() else model
    # Transformers imports torch, which would load torch_npu, and that fails where there is no driver.
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    # Prompts come one at a time, and the stacks of a thread for each core would count against the memory limit.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    try:
        import jinja2  # noqa: F401
        from transformers import AutoTokenizer, PretrainedConfig
    except ImportError:
        raise Refusal("a request log with text needs `pip install transformers jinja2`") from None
    try:
        try:
            tokenizer = AutoTokenizer.from_pretrained(place, trust_remote_code=False)
        except ImportError:
            # Some models' classes of configuration import torchvision, which fails beside another build of torch.
            model_type = PretrainedConfig.get_config_dict(place)[0].get("model_type", "")
            config = PretrainedConfig(model_type=model_type, name_or_path=place)
            tokenizer = AutoTokenizer.from_pretrained(place, config=config, trust_remote_code=False)
    except MemoryError:
        raise
    except Exception as error:  # Each kind of tokenizer, and each release of the hub's client, raises its own.
        cause = str(error).strip().partition("\n")[0]
        raise Refusal(f"--model {model}: its tokenizer cannot be loaded: {cause}") from None
    # From a config.json alone, Transformers builds a tokenizer that knows no word.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise Refusal(f"--model {model}: it has no tokenizer files")
    return tokenizer
