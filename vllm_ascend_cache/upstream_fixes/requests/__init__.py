"""Refuses, in the front end and by name, the requests that would kill the engine or be served wrongly."""

from typing import TYPE_CHECKING, Any

from vllm_ascend_cache.upstream import patches

if TYPE_CHECKING:
    from vllm import PoolingParams, SamplingParams
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.input_processor import InputProcessor


def install() -> None:
    """Wrap vLLM's input processor. The platform's `validate_request` is not told the model's vocabulary."""
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.input_processor import InputProcessor

    from vllm_ascend_cache.upstream_fixes import table
    from vllm_ascend_cache.upstream_fixes.requests import statuses

    patches.wrap(InputProcessor, "_validate_params", _checking_options)
    patches.wrap(InputProcessor, "_validate_model_input", _checking_prompt)
    patches.wrap(InputProcessor, "process_inputs", _checking_message)
    patches.wrap(AsyncLLM, "generate", statuses.checking_at_once)
    patches.wrap(AsyncLLM, "__init__", _patching_the_server)
    # An engine that is forked inherits this. One that is spawned gets it from our scheduler.
    table.install(table.Place.ENGINE_CORE)


def _patching_the_server(init: patches.Function) -> patches.Function:
    """Not earlier, because `LLM` has no need to import the HTTP server."""
    from vllm_ascend_cache.upstream_fixes.requests import media, statuses

    def patching_init(*args: Any, **kwargs: Any) -> None:
        media.install_in_server()
        statuses.install_in_server()
        init(*args, **kwargs)

    return patching_init


def _checking_options(validate: patches.Function) -> patches.Function:
    from vllm_ascend_cache.upstream_fixes.requests import options, transport
    from vllm_ascend_cache.upstream_fixes.requests.refusal import as_refusals

    def validate_params(
        processor: "InputProcessor", params: "SamplingParams | PoolingParams", *args: Any, **kwargs: Any
    ) -> Any:
        # First, so that the other checks can rely on the types.
        transport.check_params(params)
        options.check(params, processor.vllm_config, processor.tokenizer is not None)
        with as_refusals():
            return validate(processor, params, *args, **kwargs)

    return validate_params


def _checking_prompt(validate: patches.Function) -> patches.Function:
    from vllm_ascend_cache.upstream_fixes.requests import prompts

    def validate_model_input(processor: "InputProcessor", prompt: dict[str, Any], prompt_type: str) -> None:
        if prompt_type == "decoder":
            prompts.check(prompt, processor.vllm_config)
        validate(processor, prompt, prompt_type)

    return validate_model_input


def _checking_message(process: patches.Function) -> patches.Function:
    from vllm_ascend_cache.upstream_fixes.requests import lora, media, options, prompts, transport

    def process_inputs(
        processor: "InputProcessor", request_id: str, prompt: object, *args: Any, **kwargs: Any
    ) -> "EngineCoreRequest":
        request = process(processor, request_id, prompt, *args, **kwargs)
        if request.lora_request:
            lora.check(request.lora_request, processor.vllm_config)
        media.key_by_contents(request, prompt, processor.vllm_config)
        options.finish(request, processor.vllm_config)
        prompts.finish(request, processor.vllm_config)
        transport.check_request(request)
        return request

    return process_inputs
