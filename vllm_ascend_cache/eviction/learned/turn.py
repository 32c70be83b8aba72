"""Follows a conversation from turn to turn: cuts the blocks that a request releases into runs."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from vllm_ascend_cache.eviction.learned.run import History, Run


@dataclass(slots=True)
class Stretch:
    """The blocks from `start` to `stop` of a request, which are to become one run."""

    history: History
    start: int
    stop: int
    # The run that its last blocks came from. None if they are new, or shared with another request.
    source: Run | None
    # Its blocks that were never hit.
    num_new: int
    is_next_turn: bool = False


def split(histories: Iterable[History]) -> list[Stretch]:
    """`histories` has one for each block, head first.

    A prompt that holds all of an earlier one is the next turn of its conversation, and what it adds joins that run,
    with its hits and its reuse interval. Anywhere else that prompts have parted, runs stay apart.
    """
    stretches: list[Stretch] = []
    stop = 0
    for history, same in itertools.groupby(histories):
        start, stop = stop, stop + len(list(same))
        num_new = 0 if history.hits else stop - start
        last = stretches[-1] if stretches and stretches[-1].history.is_answer == history.is_answer else None
        if last and history.source is last.source and history.hits == last.history.hits:
            last.stop = stop
        elif last and _goes_on(last, history):
            last.stop, last.source, last.num_new, last.is_next_turn = stop, history.source, last.num_new + num_new, True
        else:
            stretches.append(Stretch(history, start, stop, history.source, num_new))
    return stretches


def left_behind(stretch: Stretch) -> list[Run]:
    """The rest of the earlier prompt that it has parted from, and the answer to that, as far as they are remembered."""
    earlier = stretch.history.source
    if earlier is None or not earlier.ends_prompt:
        return []
    return [run for run in (earlier.answer, earlier) if run is not None and run.keys]


def _goes_on(stretch: Stretch, after: History) -> bool:
    earlier = stretch.history.source
    if earlier is None or not earlier.ends_prompt or earlier.keys:
        return False
    return not after.hits or (after.source is not None and after.source is earlier.answer)
