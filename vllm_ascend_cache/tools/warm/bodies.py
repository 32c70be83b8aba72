"""From a logged request to the ones that compute its prompt, and nothing more."""

from collections.abc import Iterator, Mapping

from vllm_ascend_cache.request_options import DEVICE
from vllm_ascend_cache.tools.json_lines import TraceError
from vllm_ascend_cache.tools.request_log import COMPLETIONS, LoggedRequest

# None of these changes the prompt's tokens.
_DROPPED = {
    # These ask for more output, or for output in another form.
    *("max_completion_tokens", "min_tokens", "n", "best_of", "use_beam_search", "stream", "stream_options"),
    # Logprobs of the prompt make the server compute it again, even if it is cached.
    *("echo", "prompt_logprobs", "logprobs", "top_logprobs", "logprob_token_ids"),
    # These belong to the request that was logged.
    *("request_id", "kv_transfer_params", "ec_transfer_params"),
}


def options_of(request: LoggedRequest) -> dict[str, object]:
    """Its `vllm_xargs`. Raises TraceError."""
    options = request.body.get("vllm_xargs") or {}
    if not isinstance(options, dict):
        raise TraceError(f"line {request.line_number}: `vllm_xargs` must be a JSON object")
    return options


def warming_bodies(request: LoggedRequest, model: object, options: Mapping[str, int]) -> Iterator[dict[str, object]]:
    """One for each prompt, since a server reports the hits of only one. Raises TraceError."""
    body = {name: value for name, value in request.body.items() if name not in _DROPPED}
    # The device is the nearest, so this skips no cache, and makes the server say what each one gave.
    body.update(model=model, max_tokens=1, vllm_xargs={**options_of(request), **options, "cache_from": DEVICE})
    prompt = body.get("prompt")
    if request.path == COMPLETIONS and isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        yield from (body | {"prompt": one} for one in prompt)
    else:
        yield body
