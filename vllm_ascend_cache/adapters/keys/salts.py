"""The endings that we give a request's salt and its media's identifiers. Stored entries' keys depend on each byte."""

from vllm.v1.request import Request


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


def rehash(request: Request) -> None:
    request.block_hashes.clear()
    request.update_block_hashes()
