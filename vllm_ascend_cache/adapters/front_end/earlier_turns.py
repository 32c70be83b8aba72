"""A response that continues a stored one has the earlier turns in its prompt, so it inherits their privacy."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from vllm_ascend_cache.request_options import STORE, Given, current
from vllm_ascend_cache.upstream import patches

if TYPE_CHECKING:
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
    from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses

# By the response's id. Like vLLM's own store of responses, it lasts as long as the process.
_of_stored: dict[str, Given] = {}


def install() -> None:
    from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses

    patches.around(OpenAIServingResponses, "create_responses", _remembering)


def inherited_by(body: Mapping[str, object]) -> Given:
    earlier = body.get("previous_response_id")
    return _of_stored.get(earlier, Given()) if isinstance(earlier, str) else Given()


def _remembering(
    create: patches.Function,
    serving: "OpenAIServingResponses",
    request: "ResponsesRequest",
    *args: object,
    **kw: object,
) -> object:
    given = current.get()
    if serving.enable_store and request.store and (given.salt or not given.stores):
        _of_stored[request.request_id] = Given(given.salt, {} if given.stores else {STORE: 0})
    return create(serving, request, *args, **kw)
