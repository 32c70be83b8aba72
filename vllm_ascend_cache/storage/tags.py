"""Whose an entry is. A tenant is the requests that have one `cache_salt`."""

from typing import NamedTuple

from blake3 import blake3

TENANT_BYTES, TIME_BYTES = 16, 6
NO_SALT = bytes(TENANT_BYTES)


class Tag(NamedTuple):
    tenant: bytes
    # When the tenant had last been erased, as far as the writer knew, in milliseconds since 1970. 0 for never.
    erased_at: int = 0

    @property
    def is_salted(self) -> bool:
        return self.tenant != NO_SALT


UNSALTED = Tag(NO_SALT)


def tenant_of(salt: str | None) -> bytes:
    """The salt cannot be read back from it."""
    if not salt:
        return NO_SALT
    text = salt.encode(errors="surrogatepass")
    return blake3(text, derive_key_context="vllm-ascend-cache tenant, version 1").digest(TENANT_BYTES)
