"""Where tokens come from: a tokenizer here, or a server's."""

from collections.abc import Sequence
from functools import partial
from typing import Protocol, cast

from vllm_ascend_cache.tools.client import Client, RequestError
from vllm_ascend_cache.tools.json_lines import TraceError
from vllm_ascend_cache.tools.prompts import chat_form
from vllm_ascend_cache.tools.prompts.chat_form import Chat
from vllm_ascend_cache.tools.prompts.loading import load_tokenizer
from vllm_ascend_cache.tools.prompts.tokenizing import LeftOut, LogTokenizer, completions_of, truncated
from vllm_ascend_cache.tools.request_log import COMPLETIONS, LoggedRequest
from vllm_ascend_cache.upstream import versions


class Source(Protocol):
    async def prompts(self, request: LoggedRequest) -> tuple[Chat | None, list[Sequence[int]]]:
        """Raises TraceError."""

    async def text(self, tokens: list[int]) -> str: ...

    def warnings(self) -> list[str]: ...


class Local:
    def __init__(self, model: str) -> None:
        self._tokenizer = LogTokenizer(partial(load_tokenizer, model))

    async def prompts(self, request: LoggedRequest) -> tuple[Chat | None, list[Sequence[int]]]:
        chat = self._tokenizer.chat_of(request)
        return chat, self._tokenizer.prompts(request, chat)

    async def text(self, tokens: list[int]) -> str:
        return cast(str, self._tokenizer.tokenizer.decode(tokens))

    def warnings(self) -> list[str]:
        return self._tokenizer.warnings()


class Remote:
    """It uses /tokenize and /detokenize, which every release line has and which generate nothing."""

    def __init__(self, client: Client, model: str, version: str | None) -> None:
        self._client, self._model = client, model
        lines = (line for line in versions.LINES if (version or "").startswith(f"{line}."))
        self._line = next(lines, versions.LINES[-1])
        self._left_out = LeftOut()

    async def prompts(self, request: LoggedRequest) -> tuple[Chat | None, list[Sequence[int]]]:
        chat_form.note_what_is_left_out(request, self._left_out.add)
        chat, prompts = None, []
        if request.path == COMPLETIONS:
            given, add_special_tokens = completions_of(request)
            for one in given:
                body: dict[str, object] = {"prompt": one, "add_special_tokens": add_special_tokens}
                prompts.append(await self._tokens(request, body) if isinstance(one, str) else one)
        else:
            chat = chat_form.chat_of(request, self._line, self._left_out.add)
            prompts.append(await self._tokens(request, _body_of(chat)))
        return chat, [truncated(request, tokens, self._left_out) for tokens in prompts]

    async def text(self, tokens: list[int]) -> str:
        try:
            return await self._client.detokenize(self._model, tokens)
        except RequestError:
            return str(tokens)

    def warnings(self) -> list[str]:
        return self._left_out.warnings()

    async def _tokens(self, request: LoggedRequest, body: dict[str, object]) -> list[int]:
        # The server would otherwise keep a request's media in its processor cache, and under no salt.
        private = {"model": self._model, "cache_store": 0}
        try:
            return await self._client.tokenize(body | private)
        except RequestError as error:
            raise TraceError(f"line {request.line_number}: {error}") from None


def _body_of(chat: Chat) -> dict[str, object]:
    arguments = dict(chat.arguments)
    own = {name: arguments.pop(name) for name in ("add_generation_prompt", "continue_final_message")}
    fields = {"messages": chat.messages, "add_special_tokens": chat.add_special_tokens}
    return fields | own | {"chat_template_kwargs": arguments}
