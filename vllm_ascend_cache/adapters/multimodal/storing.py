"""Tells the renderer of a request's `cache_store`. vLLM processes the media before it looks at sampling options."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module

from vllm import SamplingParams
from vllm.v1.engine.input_processor import InputProcessor

from vllm_ascend_cache import request_options
from vllm_ascend_cache.upstream import compat, patches
from vllm_ascend_cache.upstream.patches import Function

# For the request that this task, or this thread, is rendering.
stores: ContextVar[bool] = ContextVar("stores", default=True)


def install() -> None:
    offline = import_module(f"vllm.entrypoints.{'offline_utils' if compat.is_before('0.35') else 'common.offline'}")
    patches.around(offline.OfflineInferenceMixin, "_render_and_add_requests", _for_each_prompt)
    patches.around(InputProcessor, "process_inputs", _for_a_raw_prompt)


def install_in_server() -> None:
    if compat.is_before("0.30"):
        chat_renderer = import_module("vllm.entrypoints.serve.render.serving").OpenAIServingRender
    else:
        chat_renderer = import_module("vllm.renderers.online_renderer").OnlineRenderer
    patches.around(chat_renderer, "preprocess_chat", _for_an_http_request)
    patches.around(compat.tokens_server().ServingTokens, "serve_tokens", _for_an_http_request)


@contextmanager
def _as_asked_in(extra_args: object) -> Iterator[None]:
    token = stores.set(request_options.of(extra_args).stores)
    try:
        yield
    finally:
        stores.reset(token)


def _extra_args(params: object) -> object:
    """Pooling options have none."""
    return params.extra_args if isinstance(params, SamplingParams) else None


async def _for_an_http_request(
    handle: Function, server: object, request: object, *args: object, **kwargs: object
) -> object:
    # Each route has its own class of request, with one of these fields or with neither.
    fields = vars(request)
    with _as_asked_in(fields.get("vllm_xargs") or _extra_args(fields.get("sampling_params"))):
        return await handle(server, request, *args, **kwargs)


def _for_each_prompt(
    add: Function, llm: object, prompts: Iterable[object], params: Sequence[object], **kwargs: object
) -> object:
    def rendered(rest: Iterator[object]) -> Iterator[object]:
        for one in params:
            with _as_asked_in(_extra_args(one)):
                prompt = next(rest, None)
            if prompt is not None:
                yield prompt
        yield from rest

    return add(llm, rendered(iter(prompts)), params, **kwargs)


def _for_a_raw_prompt(
    process: Function, processor: object, request_id: str, prompt: object, params: object, *args: object, **kw: object
) -> object:
    with _as_asked_in(_extra_args(params)):
        return process(processor, request_id, prompt, params, *args, **kw)
