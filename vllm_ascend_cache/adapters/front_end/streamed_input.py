"""A request whose input is streamed keeps the salt and the `cache_store` that it starts with."""

from collections.abc import AsyncGenerator, AsyncIterable

from vllm.engine.protocol import StreamingInput
from vllm.v1.engine.async_llm import AsyncLLM

from vllm_ascend_cache.adapters.front_end import reading
from vllm_ascend_cache.adapters.front_end.prompts import places_in
from vllm_ascend_cache.request_options import SALT, STORE, applying, current
from vllm_ascend_cache.upstream import patches
from vllm_ascend_cache.upstream_fixes.requests.refusal import Refusal


def install() -> None:
    patches.around(AsyncLLM, "_add_streaming_input_request", _adding)


async def _adding(
    add: patches.Function,
    engine: AsyncLLM,
    request_id: str,
    chunks: AsyncIterable[StreamingInput],
    params: object,
    *args: object,
    **kwargs: object,
) -> object:
    """The task that reads the chunks starts here, so the options hold also for a chunk with its own `params`."""
    with applying(reading.from_objects(*places_in(params=params))):
        return await add(engine, request_id, _unchanging(chunks), params, *args, **kwargs)


async def _unchanging(chunks: AsyncIterable[StreamingInput]) -> AsyncGenerator[StreamingInput, None]:
    first = None
    async for chunk in chunks:
        own = reading.from_objects(*places_in(chunk.prompt, chunk.sampling_params))
        first = first or current.get().over(own)
        if own.salt not in (None, first.salt):
            raise Refusal.of(SALT, "cannot change while a request's input is streamed")
        if first.stores and not own.stores:
            raise Refusal.of(STORE, "must be given with the first part of a streamed input")
        yield chunk
