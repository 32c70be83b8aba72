"""Generated traffic for the retention benchmark. A prompt is a list of block ids; equal ids mean an equal prefix.

Several of these are hostile on purpose: LRU is already the best policy for them, or past hits mislead.
"""

import heapq
import itertools
import random
from collections.abc import Callable, Iterator

Prompt = list[int]
# As a multiple of a usual pause.
BREAK_LENGTH = 20


class Source:
    """Random numbers, and block ids that were never used before."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self._ids = itertools.count()

    def blocks(self, count: int) -> Prompt:
        return list(itertools.islice(self._ids, count))

    def about(self, median: float) -> Prompt:
        return self.blocks(max(1, round(median * self.random.lognormvariate(0, 0.7))))


def shared_documents(source: Source, num_documents: int = 3000, skew: float = 0.9) -> Iterator[Prompt]:
    """One-off questions about documents whose popularity follows Zipf's law."""
    system = source.blocks(2)
    documents = [source.about(20) for _ in range(num_documents)]
    popularity = list(itertools.accumulate(rank**-skew for rank in range(1, num_documents + 1)))
    while True:
        yield system + source.random.choices(documents, cum_weights=popularity)[0] + source.about(2)


def _sessions(source: Source, num_turns: Callable[[], int], pause: Callable[[], float]) -> Iterator[Prompt]:
    """Sessions start one time unit apart on average. Each turn extends the prompt of the turn before."""
    systems = [source.about(6) for _ in range(8)]
    due: list[tuple[float, int, Prompt]] = []
    start = 0.0
    while True:
        start += source.random.expovariate(1)
        heapq.heappush(due, (start, num_turns(), source.random.choice(systems) + source.about(5)))
        while due and due[0][0] <= start:
            now, turns_left, prompt = heapq.heappop(due)
            yield prompt
            if turns_left > 1:
                heapq.heappush(due, (now + pause(), turns_left - 1, prompt + source.about(2)))


def agent_loops(source: Source) -> Iterator[Prompt]:
    """Agents that add a tool's result on each of 3 to 25 turns, and then never return."""
    return _sessions(source, lambda: source.random.randint(3, 25), lambda: source.random.lognormvariate(1.5, 1))


def chats(source: Source) -> Iterator[Prompt]:
    """People who go on with the same probability after every turn, so that past hits say nothing."""
    return _sessions(source, lambda: 1 + int(source.random.expovariate(0.4)), lambda: source.random.expovariate(0.01))


def asked_twice(source: Source) -> Iterator[Prompt]:
    """Every session has two turns, so a hit means that a block is finished."""
    return _sessions(source, lambda: 2, lambda: source.random.lognormvariate(4.5, 1))


def coding_agents(
    source: Source, num_users: int = 16, first_prompt: int = 20, pause_spread: float = 0.6, break_chance: float = 0.02
) -> Iterator[Prompt]:
    """A fixed number of agents, each with a pace of its own. Now and then one takes a break, or compacts its prompt."""
    rng, system = source.random, source.blocks(2)

    def new_task(now: float) -> tuple[float, float, Prompt]:
        return now + rng.random(), rng.lognormvariate(0, 0.7), system + source.about(first_prompt)

    due = sorted(new_task(0) for _ in range(num_users))
    while True:
        now, pace, prompt = due[0]
        yield prompt
        pause = pace * rng.lognormvariate(0, pause_spread) * (BREAK_LENGTH if rng.random() < break_chance else 1)
        kept = prompt[: 2 + first_prompt // 2] if len(prompt) > 4 * first_prompt else prompt
        next_turn = now + pause, pace, kept + source.about(first_prompt / 12)
        heapq.heapreplace(due, new_task(now) if rng.random() < 0.04 else next_turn)


def scans(source: Source) -> Iterator[Prompt]:
    """Shared documents, interrupted by batch jobs that read long prompts once."""
    documents = shared_documents(source, num_documents=600)
    while True:
        yield from itertools.islice(documents, 700)
        yield from (source.about(40) for _ in range(300))


def cycle(source: Source) -> Iterator[Prompt]:
    """An evaluation set, read from start to end again and again."""
    for document in itertools.cycle([source.about(20) for _ in range(300)]):
        yield document + source.blocks(1)


def sudden_shift(source: Source) -> Iterator[Prompt]:
    """Shared documents, all of which are replaced every 2,500 requests."""
    while True:
        yield from itertools.islice(shared_documents(source, num_documents=400, skew=0.6), 2500)


def changing_habits(source: Source) -> Iterator[Prompt]:
    """The kind of traffic changes every 2,000 requests, so that what was learnt becomes wrong."""
    for kind in itertools.cycle([shared_documents, asked_twice, agent_loops, cycle, chats]):
        yield from itertools.islice(kind(source), 2000)


TRAFFIC: dict[str, Callable[[Source], Iterator[Prompt]]] = {
    kind.__name__.replace("_", " "): kind
    for kind in (
        shared_documents,
        agent_loops,
        coding_agents,
        scans,
        sudden_shift,
        chats,
        asked_twice,
        cycle,
        changing_habits,
    )
}


def generate(name: str, num_requests: int, seed: int) -> list[Prompt]:
    return list(itertools.islice(TRAFFIC[name](Source(seed)), num_requests))
