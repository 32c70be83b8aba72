"""Refuses, in the front end and by name, the requests that would kill the engine or be served wrongly."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vllm_ascend_cache.adapters import compat, patches, scheduler

if TYPE_CHECKING:
    from vllm import PoolingParams, SamplingParams
    from vllm.config import VllmConfig
    from vllm.v1.engine.input_processor import InputProcessor

# Comfortably within float32, which is what the device's buffers hold.
_LARGEST = 1e30


def install() -> None:
    """Wrap `InputProcessor._validate_params`. The platform's `validate_request` is not told the model's vocabulary."""
    from vllm.v1.engine.input_processor import InputProcessor

    patches.wrap(InputProcessor, "_validate_params", _checking)


def _checking(validate: patches.Function) -> patches.Function:
    from vllm import SamplingParams
    from vllm.exceptions import VLLMValidationError

    def validate_params(
        processor: "InputProcessor", params: "SamplingParams | PoolingParams", *args: Any, **kwargs: Any
    ) -> Any:
        if isinstance(params, SamplingParams):
            for option, problem in _problems(params, processor.vllm_config, processor.tokenizer is not None):
                raise VLLMValidationError(f"{option} {problem}.", parameter=option)
        try:
            scheduler.check_request(params)
        except ValueError as error:
            raise VLLMValidationError(str(error), parameter="vllm_xargs") from None
        return validate(processor, params, *args, **kwargs)

    return validate_params


def _problems(params: "SamplingParams", config: "VllmConfig", has_tokenizer: bool) -> Iterator[tuple[str, str]]:
    if params.seed is not None:
        # vLLM gives the n answers the seeds seed, seed + 1, ..., and takes -1 for no seed.
        first, last = params.seed, params.seed + params.n - 1
        if first < -(2**63) or last >= 2**64:
            yield "seed", f"must fit in 64 bits, and so must seed + n - 1; got {first}"
        if first < -1 <= last:
            yield "seed", f"{first} with n={params.n} would give one answer the seed -1, which means no seed"

    for option in ("temperature", "repetition_penalty"):
        if not getattr(params, option) <= _LARGEST:
            yield option, f"must be a number no larger than {_LARGEST:g}; got {getattr(params, option)}"
    if not all(abs(bias) <= _LARGEST for bias in (params.logit_bias or {}).values()):
        yield "logit_bias", f"must hold numbers between -{_LARGEST:g} and {_LARGEST:g}"

    vocab = config.model_config.get_vocab_size()
    for option in ("allowed_token_ids", "stop_token_ids") if params.min_tokens else ("allowed_token_ids",):
        if outside := [token for token in getattr(params, option) or () if not 0 <= token < vocab]:
            yield option, f"holds {outside[0]}, but the model's token ids run from 0 to {vocab - 1}"

    if params.prompt_logprobs is not None and config.lora_config:
        # vllm-ascend's LoRA layers know the adapter of the sampled rows only, and read out of bounds for the others.
        yield "prompt_logprobs", "(or echo with logprobs) is not supported with --enable-lora on the Ascend 310P"
    if params.bad_words and not has_tokenizer:
        yield "bad_words", "needs a tokenizer, and the engine was started with --skip-tokenizer-init"
    # vllm-ascend accepts these on the 310P, and then ignores them.
    if params.thinking_token_budget is not None:
        yield "thinking_token_budget", "is not supported on the Ascend 310P"
    if compat.trace_decode_token_ids(params):
        yield "trace_decode_token_ids", "is not supported on the Ascend 310P"
