"""The kind that a block's history gives it when it is released."""

from bisect import bisect_right

from vllm_ascend_cache.eviction.learned.run import History

_HIT_GRADES = (1, 2, 4, 8, 16)
_LENGTH_GRADES = (2, 8, 32, 128)
# A turn that adds this many blocks brings a document or a tool's result, and not just a sentence.
_LONG_TURN = _LENGTH_GRADES[1]

# The first kind of each sort.
_NEW = 0
_ANSWER = _NEW + 2 * (len(_LENGTH_GRADES) + 1)
_LEFT_BEHIND = _ANSWER + 2
_HIT = _LEFT_BEHIND + 2
# Before any evidence, a block is taken to return in proportion to its hits, unless its conversation has left it.
PRIOR_ODDS = [1.0] * _LEFT_BEHIND + [1.0, 0.25] + [2.0 * hits for hits in _HIT_GRADES for _ in range(2)]


def kind_of(history: History, num_new_blocks: int, parent_hits: int) -> int:
    """For a run that comes behind a block with `parent_hits`."""
    if history.hits:
        return _HIT + 2 * (bisect_right(_HIT_GRADES, history.hits) - 1) + (num_new_blocks >= _LONG_TURN)
    if history.is_answer:
        return _ANSWER + (parent_hits > 0)
    # A few hits suggest one user's prefix, and many a system prompt.
    return _NEW + 2 * bisect_right(_LENGTH_GRADES, num_new_blocks) + (0 < parent_hits < _HIT_GRADES[-1])


def kind_left_behind(history: History) -> int:
    """A first prompt is often left by another user who shares its start, and its own user may still return."""
    return _LEFT_BEHIND + (history.hits > 0 or history.is_answer)
