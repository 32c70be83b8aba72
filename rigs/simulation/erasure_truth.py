"""What has been erased, and which host must know of it. It is worked out from the scenario alone, not from engines."""

from collections import defaultdict
from typing import NamedTuple

EVERYONE = object()


class Erasure(NamedTuple):
    # A salt, or `EVERYONE`.
    salt: object
    began_at: int
    in_the_store: bool

    def covers(self, salt):
        return self.salt is EVERYONE or self.salt == salt


class ErasureTruth:
    """Tiers and hosts are any hashable names. It errs towards knowing less, so that no check asks too much."""

    def __init__(self):
        self.made = []
        self._held = defaultdict(set)

    def add(self, erasure, tiers):
        self.made.append(erasure)
        for tier in tiers:
            self._held[tier].add(erasure)

    def forget(self, holder):
        """A store has lost its record, or an engine has stopped."""
        self._held.pop(holder, None)

    def learn(self, host, tiers):
        self._held[host].update(*(self._held[tier] for tier in tiers))

    def teach(self, host, tiers):
        for tier in tiers:
            self._held[tier] |= self._held[host]

    def known_before(self, host, salt):
        """The host knows that what this tenant sent before this time is erased."""
        return max((one.began_at for one in self._held[host] if one.covers(salt)), default=0)

    def erased_before(self, host, salt):
        """What it may not hit. With a salt, that includes what a store was told and the host never saw."""
        unseen = (one.began_at for one in self.made if salt and one.in_the_store and one.covers(salt))
        return max([self.known_before(host, salt), *unseen])
