"""The name of an encoder's output. vLLM's cache on the device knows an output by one string, its item's identifier."""

import re
import secrets
from typing import NamedTuple

from vllm_ascend_cache.multimodal.owners import NO_OWNER, Owner
from vllm_ascend_cache.storage.tags import Tag

_HEX, _TIME = "((?:[0-9a-f]{2})*)", "([0-9]{1,20})"
# The key comes last, since endings are added to it.
_IDENTIFIER = re.compile(f"owner:{_HEX}:{_TIME}:{_HEX}:{_TIME}:{_HEX}:([01]):(.*)", re.DOTALL)


class OutputName(NamedTuple):
    # The identifier that vLLM would use. Only this part is in the hashes of KV blocks.
    key: str
    owner: Owner = NO_OWNER
    # Not empty for an output that serves one request, and goes with it.
    nonce: str = ""
    # Whether such an output may be copied from its owner's.
    hits: bool = True

    @classmethod
    def parse(cls, identifier: str) -> "OutputName":
        if not (match := _IDENTIFIER.fullmatch(identifier)):
            return cls(identifier)
        tenant, erased_at, namespace, reset_time, nonce, hits, key = match.groups()
        owner = Owner(Tag(bytes.fromhex(tenant), int(erased_at)), bytes.fromhex(namespace), int(reset_time))
        return cls(key, owner, nonce, hits == "1")

    @property
    def identifier(self) -> str:
        if self == OutputName(self.key) and not _IDENTIFIER.fullmatch(self.key):
            return self.key
        (tenant, erased_at), namespace, reset_time = self.owner
        return f"owner:{tenant.hex()}:{erased_at}:{namespace.hex()}:{reset_time}:{self.nonce}:{self.hits:d}:{self.key}"

    @property
    def shared(self) -> "OutputName":
        """The name that its owner's other requests have for the same item."""
        return OutputName(self.key, self.owner)


def new_nonce() -> str:
    return secrets.token_hex(16)
