"""Puts each item's owner into its identifier as a request leaves the front end, whichever scheduler is to serve it."""

from vllm.config import VllmConfig
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor

from vllm_ascend_cache import request_options
from vllm_ascend_cache.adapters.multimodal import front_end
from vllm_ascend_cache.multimodal.output_names import OutputName, new_nonce
from vllm_ascend_cache.upstream import compat, patches
from vllm_ascend_cache.upstream_fixes.requests.refusal import Refusal

# In a rendered prompt: the owner whose entries its media may have come from.
RENDERED_FOR = "ascend_cache_owner"


def install() -> None:
    patches.around(InputProcessor, "process_inputs", _naming)


def _naming(
    process: patches.Function, processor: InputProcessor, request_id: str, prompt: object, *args: object, **kw: object
) -> EngineCoreRequest:
    request: EngineCoreRequest = process(processor, request_id, prompt, *args, **kw)
    if not request.mm_features or not (ours := front_end.of(processor.renderer)):
        return request
    stores = request_options.of_request(request).stores
    _check(processor.vllm_config, bool(request.cache_salt), stores)
    # An encoder on another instance knows an item by its key alone.
    if processor.vllm_config.ec_transfer_config is None:
        access = ours.erasures.access_for(request.cache_salt)
        is_erased = isinstance(prompt, dict) and prompt.get(RENDERED_FOR, access.owner) != access.owner
        hits = access.hits and not is_erased
        nonce = "" if stores and hits else new_nonce()
        for item in request.mm_features:
            item.identifier = OutputName(item.identifier, access.owner, nonce, hits).identifier
    return request


def _check(config: VllmConfig, has_salt: bool, stores: bool) -> None:
    """These keep encoders' outputs where neither an erasure nor the end of a request can remove them."""
    if has_salt or not stores:
        option = "cache_salt" if has_salt else "cache_store"
        if config.ec_transfer_config is not None:
            raise Refusal.of(option, "cannot be honoured for media on a server with --ec-transfer-config")
        if not compat.is_before("0.30") and config.ec_manager_config.encoder_cache_manager_cls is not None:
            raise Refusal.of(option, "cannot be honoured for media on a server with its own encoder cache manager")
