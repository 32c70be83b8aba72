"""Whose a media entry is. Every cache keeps an item under its owner and its key, so no other owner finds it."""

from typing import NamedTuple

from vllm_ascend_cache.storage.erasures import EVERY_MODEL, Erasures
from vllm_ascend_cache.storage.tags import NO_SALT, Tag


class Owner(NamedTuple):
    """A tenant, between two erasures. The default is every request that has no salt, where nothing can be erased."""

    tag: Tag = Tag(NO_SALT)
    # What `store clear` erases this model's media by, and when it last did.
    namespace: bytes = b""
    reset_time: int = 0

    @classmethod
    def after(cls, erasures: Erasures, tenant: bytes, namespace: bytes) -> "Owner":
        return cls(erasures.tag_for(tenant), namespace, _reset_time(erasures, namespace))

    @property
    def has_salt(self) -> bool:
        return self.tag.tenant != NO_SALT

    def is_erased(self, erasures: Erasures) -> bool:
        is_reset = bool(self.namespace) and self.reset_time < _reset_time(erasures, self.namespace)
        return is_reset or erasures.covers(self.tag)


NO_OWNER = Owner()


class Access(NamedTuple):
    """What one request may do in the processor cache."""

    owner: Owner = NO_OWNER
    # False while its owner may have been erased unseen.
    hits: bool = True
    stores: bool = True
    # Whether its salt has been hashed into the ids that its client gave.
    has_salted_ids: bool = False

    def shared_key(self, key: str, is_from_an_id: bool) -> str:
        """In a directory, where a reset changes the epoch instead. What is private already keeps its released key."""
        tenant, erased_at = self.owner.tag
        if not self.owner.has_salt or (is_from_an_id and self.has_salted_ids and not erased_at):
            return key
        return f"{tenant.hex()} {erased_at} {key}"


def _reset_time(erasures: Erasures, namespace: bytes) -> int:
    return max(erasures.reset_time(namespace), erasures.times.get(EVERY_MODEL, 0))
