"""Where a check runs in vLLM's input processor. The platform's `validate_request` is not told the vocabulary."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from vllm import PoolingParams, SamplingParams
from vllm.config import VllmConfig
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor

from vllm_ascend_cache.upstream.patches import Function, around
from vllm_ascend_cache.upstream_fixes.requests.refusal import as_refusals

Params = SamplingParams | PoolingParams
# A rendered prompt, of any of vLLM's kinds, whose values may be of any type until they are checked.
Prompt = Mapping[str, Any]


@cache
def before_options(check: Callable[[Params, InputProcessor], None]) -> None:
    def validate(stock: Function, processor: InputProcessor, params: Params, *args: object, **kwargs: object) -> object:
        check(params, processor)
        with as_refusals():
            return stock(processor, params, *args, **kwargs)

    around(InputProcessor, "_validate_params", validate)


@cache
def before_prompt(check: Callable[[Prompt, VllmConfig], None]) -> None:
    def validate(stock: Function, processor: InputProcessor, prompt: Prompt, prompt_type: str) -> None:
        if prompt_type == "decoder":
            check(prompt, processor.vllm_config)
        stock(processor, prompt, prompt_type)

    around(InputProcessor, "_validate_model_input", validate)


@cache
def after_request(finish: Callable[[EngineCoreRequest, VllmConfig, object], None]) -> None:
    """`finish` also gets the prompt that the request was made from."""

    def process(
        stock: Function, processor: InputProcessor, request_id: str, prompt: object, *args: object, **kwargs: object
    ) -> EngineCoreRequest:
        request = stock(processor, request_id, prompt, *args, **kwargs)
        finish(request, processor.vllm_config, prompt)
        return request

    around(InputProcessor, "process_inputs", process)
