"""Reads the cache options of a call of `LLM`, which renders a prompt and its media before it looks at parameters."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import import_module
from typing import Any

from vllm.entrypoints.generate.beam_search.offline import BeamSearchOfflineMixin
from vllm.entrypoints.pooling.offline import PoolingOfflineMixin
from vllm.renderers.inputs.preprocess import prompt_to_seq

from vllm_ascend_cache.adapters.front_end import reading
from vllm_ascend_cache.adapters.front_end.prompts import places_in, with_fields
from vllm_ascend_cache.request_options import SALT, applying
from vllm_ascend_cache.upstream import compat, patches
from vllm_ascend_cache.upstream.patches import Function


def install() -> None:
    offline = import_module(f"vllm.entrypoints.{'offline_utils' if compat.is_before('0.35') else 'common.offline'}")
    patches.around(offline.OfflineInferenceMixin, "_render_and_add_requests", _generating)
    patches.around(BeamSearchOfflineMixin, "beam_search", _searching)
    patches.around(PoolingOfflineMixin, "encode", _pooling)
    patches.around(PoolingOfflineMixin, "score", _scoring)


def _generating(
    add: Function, llm: object, prompts: Iterable[object], params: Sequence[object], **kw: object
) -> object:
    """`generate` and `chat` render each prompt when it is taken from `prompts`."""

    def rendered(rest: Iterator[object]) -> Iterator[object]:
        for one in params:
            with applying(reading.from_objects(*places_in(params=one))):
                prompt = next(rest, None)
            if prompt is not None:
                yield prompt
        yield from rest

    return add(llm, rendered(iter(prompts)), params, **kw)


def _searching(
    search: Function, llm: object, prompts: list[object], params: object, *args: object, **kw: object
) -> object:
    """`BeamSearchParams` has no field for options, but takes any attribute, such as `extra_args`."""
    for prompt in prompts:
        # It refuses a salt that the parameters contradict.
        reading.from_objects(*places_in(prompt), vars(params))
    with applying(reading.from_objects(vars(params))):
        return search(llm, prompts, params, *args, **kw)


def _pooling(encode: Function, llm: object, prompts: Any, pooling_params: object = None, **kw: object) -> object:
    """`embed` and `classify` come here too. All prompts are rendered together, so each takes its options along."""
    if isinstance(prompts, Mapping) and "data" in prompts:
        # An IO processor plugin makes the prompts.
        with applying(reading.from_objects(*places_in(prompts, pooling_params))):
            return encode(llm, prompts, pooling_params, **kw)
    each = prompt_to_seq(prompts)
    params = pooling_params if isinstance(pooling_params, Sequence) else [pooling_params] * len(each)
    if len(params) == len(each):
        prompts = list(map(_with_what_rendering_needs, each, params))
    return encode(llm, prompts, pooling_params, **kw)


def _with_what_rendering_needs(prompt: object, params: object) -> object:
    given = reading.from_objects(*places_in(prompt, params))
    fields: dict[str, object] = {SALT: given.salt} if given.salt else {}
    if given.options and isinstance(prompt, Mapping) and prompt.get("multi_modal_data"):
        fields[reading.XARGS] = dict(given.options)
    return with_fields(prompt, fields) if fields else prompt


def _scoring(score: Function, llm: object, queries: object, documents: object, /, **kw: object) -> object:
    """A prompt may be made of a query and a document, so the options of any of them are those of the call."""
    inputs = [one for side in (queries, documents) for one in (side if isinstance(side, list) else [side])]
    with applying(reading.from_objects(*inputs, *places_in(params=kw.get("pooling_params")))):
        return score(llm, queries, documents, **kw)
