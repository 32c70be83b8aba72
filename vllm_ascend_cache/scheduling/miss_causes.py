"""Gives each token of a prompt that did not hit its cause."""

from typing import NamedTuple

from vllm_ascend_cache.metrics.series import Misses


class Prospect(NamedTuple):
    """What the caches had of a prompt when its turn came. Each number is a length of its prefix, in tokens."""

    # A hit could reach this far, but for a hybrid model's states.
    usable: int = 0
    # The device or a tier held the attention blocks.
    held: int = 0
    # The device had held them at some time.
    seen: int = 0
    # Its own options kept it from a cache that may have had it.
    has_limited_hits: bool = False
    has_lacked_a_tier: bool = False


class Recalled(NamedTuple):
    """Of the tokens beyond `Prospect.seen`, how many an earlier prompt had."""

    # In the same place, in its last block.
    partial: int = 0
    # After some other beginning.
    changed: int = 0

    def without(self, num_hit: int) -> "Recalled":
        """After a hit that has ended so many tokens inside the first block."""
        return Recalled(max(0, self.partial - num_hit), max(0, self.changed - max(0, num_hit - self.partial)))


def causes_of(
    num_tokens: int, num_hit: int, prospect: Prospect, recalled: Recalled, *, unanswered: int, is_private: bool
) -> Misses:
    """They add up to the tokens that did not hit. `unanswered` is how far a tier that was down could have reached."""
    tokens = dict.fromkeys(Misses._fields, 0)
    position = num_hit

    def give(cause: str, end: int) -> None:
        nonlocal position
        end = max(position, min(end, num_tokens))
        tokens[cause] += end - position
        position = end

    if prospect.has_limited_hits:
        give("options", prospect.seen)
    give("no_state", prospect.usable)
    give("partial_block", prospect.held)
    give("tier_down" if prospect.has_lacked_a_tier else "evicted", prospect.seen)
    give("partial_block", position + recalled.partial)
    give("changed", position + recalled.changed)
    if prospect.has_lacked_a_tier:
        give("tier_down", unanswered)
    # Nothing is remembered of a private request, so nobody can know whether its text is new.
    give("options" if is_private else "new", num_tokens)
    return Misses(**tokens)
