"""Gives every refusal the status 400.

vLLM checks a streamed request when the stream is first read. By then the server has sent the status 200.
"""

import inspect
from typing import Any

from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from vllm_ascend_cache.upstream import compat, patches


def install_in_server() -> None:
    from vllm.entrypoints.generate.beam_search.online import BeamSearchOnlineMixin
    from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses

    patches.wrap(BeamSearchOnlineMixin, "beam_search", _checking_beam_search_at_once)
    patches.wrap(OpenAIServingResponses, "_generate_with_builtin_tools", _checking_response_at_once)
    if compat.is_before("0.30"):
        from vllm.entrypoints.anthropic.serving import AnthropicServingMessages

        patches.wrap(AnthropicServingMessages, "create_messages", _returning_refusals)


def checking_at_once(generate: patches.Function) -> patches.Function:
    signature = inspect.signature(generate)

    def checked_generate(engine: AsyncLLM, *args: Any, **kwargs: Any) -> object:
        given = signature.bind(engine, *args, **kwargs).arguments
        _check(engine, given["prompt"], given["sampling_params"], given)
        return generate(engine, *args, **kwargs)

    return checked_generate


def _checking_response_at_once(generate: patches.Function) -> patches.Function:
    """/v1/responses does not even call the engine until its stream is read."""

    def generate_with_builtin_tools(serving: Any, **given: Any) -> object:
        _check(serving.engine_client, given["engine_input"], given["sampling_params"], given)
        return generate(serving, **given)

    return generate_with_builtin_tools


def _checking_beam_search_at_once(search: patches.Function) -> patches.Function:
    """Nor does a beam search, which then asks for one token at a time."""
    signature = inspect.signature(search)

    def beam_search(serving: Any, *args: Any, **kwargs: Any) -> object:
        given = signature.bind(serving, *args, **kwargs).arguments
        params = SamplingParams(max_tokens=1, output_kind=RequestOutputKind.DELTA)
        _check(serving.engine_client, given["prompt"], params, given)
        return search(serving, *args, **kwargs)

    return beam_search


def _returning_refusals(create: patches.Function) -> patches.Function:
    """This line's /v1/messages answers every exception with a 500."""

    async def create_messages(serving: Any, *args: Any, **kwargs: Any) -> object:
        try:
            return await create(serving, *args, **kwargs)
        except ValueError as error:
            return serving.create_error_response(error)

    return create_messages


def _check(engine: AsyncLLM, prompt: object, params: SamplingParams, given: dict[str, Any]) -> None:
    """A trial run of what the engine does first. A prompt that has yet to be rendered comes from no HTTP route."""
    is_rendered = isinstance(prompt, dict) and "type" in prompt
    if is_rendered and params.output_kind == RequestOutputKind.DELTA:
        names = ("lora_request", "trace_headers", "priority", "data_parallel_rank", "session_id")
        options = {name: given[name] for name in names if given.get(name) is not None}
        engine.input_processor.process_inputs(given["request_id"], prompt, params, ("generate",), **options)
