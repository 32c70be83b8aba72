"""A render route answers with a request for /inference/v1/generate, which must still have the client's cache options.

Cohere's route has no fields for them.
"""

from typing import Any, cast

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

from vllm_ascend_cache.request_options import current
from vllm_ascend_cache.upstream import compat, patches


def install() -> None:
    if not compat.is_before("0.30"):
        from vllm.entrypoints.scale_out.render.serving import ServingRender

        patches.around(ServingRender, "render_chat_request", _with_options)


def _with_options(
    render: patches.Function, serving: object, request: ChatCompletionRequest, *args: object, **kw: object
) -> object:
    given = current.get()
    request.cache_salt = given.salt or request.cache_salt
    if given.options:
        request.vllm_xargs = {**(request.vllm_xargs or {}), **cast(Any, given.options)}
    return render(serving, request, *args, **kw)
