"""The endings that we give a request's salt and its media's identifiers. Stored entries' keys depend on each byte."""

from vllm.v1.request import Request

from vllm_ascend_cache.multimodal.output_names import OutputName, new_nonce
from vllm_ascend_cache.storage.tags import NO_SALT, Tag


def add_erasure(request: Request, erased_at: int) -> None:
    """No earlier block has the new hashes, on any device or in any tier, whether or not it has a tag."""
    request.cache_salt = f"{request.cache_salt}\0{erased_at}"
    rehash(request)


def add_adapter(request: Request, version: str) -> None:
    """No salt that a client sends can pass for this one, since every request with an adapter gets such an ending."""
    request.cache_salt = f"{request.cache_salt or ''}\0{version}"
    rehash(request)


def has_salt_of_client(request: Request) -> bool:
    """For a request that has been scheduled, and so has its adapter's ending."""
    salt = request.cache_salt or ""
    return bool(salt.rpartition("\0")[0] if request.lora_request else salt)


def rename_media(request: Request, version: str) -> None:
    """Only for a request that holds no encoder output."""
    for item in request.mm_features or ():
        item.identifier = f"{item.identifier}\0{version}"


def give_media_to(request: Request, tag: Tag, stores: bool) -> None:
    """Our front end has done this, as far as it knows the request and the erasures. No block's hash changes."""
    for item in request.mm_features or ():
        name = OutputName.parse(item.identifier)
        if tag.tenant not in (NO_SALT, name.owner.tag.tenant):
            name = name._replace(owner=name.owner._replace(tag=tag))
        if not name.nonce and (not stores or name.owner.tag.erased_at < tag.erased_at):
            name = name._replace(nonce=new_nonce())
        item.identifier = name.identifier


def rehash(request: Request) -> None:
    request.block_hashes.clear()
    request.update_block_hashes()
