"""Adds to vLLM's block hashes what decides a block's KV and is missing there. Any other block keeps its hash."""

from types import SimpleNamespace

import torch
from vllm.v1.core import kv_cache_utils
from vllm.v1.request import Request

from vllm_ascend_cache.multimodal.output_names import OutputName
from vllm_ascend_cache.upstream import patches

_POSITION_DELTA = "mrope_position_delta"


def install() -> None:
    """In the engine core, before its first request."""
    patches.around(kv_cache_utils, "_gen_mm_extra_hash_keys", _with_every_item)
    patches.around(kv_cache_utils, "generate_block_hash_extra_keys", _with_other_inputs)


def _with_every_item(
    keys_of: patches.Function, request: Request, start: int, end: int, first_item: int
) -> tuple[list[object], int]:
    """0.23 sees only the last item when it hashes on from mid-request. Every line skips one that lies in another."""
    keys = []
    for item in request.mm_features:
        if item.mm_position.offset < end and start < item.mm_position.offset + item.mm_position.length:
            # The first block's hash covers the salt, and stored blocks have no owner in theirs.
            unowned = SimpleNamespace(identifier=OutputName.parse(item.identifier).key, mm_position=item.mm_position)
            keys += keys_of(SimpleNamespace(mm_features=[unowned]), start, end, 0)[0]
    return keys, 0


def _with_other_inputs(
    keys_of: patches.Function, request: Request, start: int, end: int, first_item: int
) -> tuple[tuple[object, ...] | None, int]:
    keys, next_item = keys_of(request, start, end, first_item)
    more = [] if request.prompt_embeds is None else _embedding_keys(request, request.prompt_embeds, start, end)
    if not start:
        more += position_keys(request)
    return ((*(keys or ()), *more) if more else keys), next_item


def _embedding_keys(request: Request, embeddings: torch.Tensor, start: int, end: int) -> list[object]:
    """vLLM hashes only their bytes. Each key has three parts and no number, unlike any of vLLM's."""
    keys: list[object] = []
    rows = embeddings[start:end]
    # No block of float16 has as many bytes as a whole one of float32.
    if len(rows) and rows.dtype != torch.float16 and (rows.dtype != torch.float32 or len(rows) < end - start):
        keys.append(("prompt_embeds", "dtype", str(rows.dtype)))
    if any(is_token := (request.prompt_is_token_ids or [])[start:end]):
        keys.append(("prompt_embeds", "is_token_id", bytes(map(bool, is_token))))
    return keys


def position_keys(request: Request) -> list[object]:
    """With a connector, 0.35 shifts all the positions of a prompt without media by what its client says."""
    params = request.kv_transfer_params
    delta = params.get(_POSITION_DELTA) if isinstance(params, dict) else None
    if not delta or any(item.modality != "prompt_embeds" for item in request.mm_features):
        return []
    return [("kv_transfer_params", _POSITION_DELTA, repr(delta))]
