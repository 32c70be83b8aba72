"""Users who hold one conversation after another, and send each turn when they have read the last answer."""

import heapq
import itertools
import random
from collections import Counter
from math import inf

from benchmarks.waiting.chip import STEP_SECONDS, Chip
from benchmarks.waiting.conversations import Conversation, PerfectCache, Turn
from benchmarks.waiting.figures import Record
from benchmarks.waiting.server import Server

# Users join one after another, or all their cold first prompts would come at once.
SECONDS_PER_NEW_USER = 60
IDLE_CHUNK_TOKENS = 2048


def first_turns(conversations: list[Conversation], count: int) -> list[Turn]:
    return list(itertools.islice(itertools.chain.from_iterable(conversations), count))


def new_record(chip: Chip, cache: PerfectCache, turn: Turn, arrived_at: float) -> Record:
    num_known = cache.serve(turn)
    num_steps = -(-(turn.num_tokens - num_known) // IDLE_CHUNK_TOKENS)
    fixed_seconds = num_steps * (STEP_SECONDS + chip.read_seconds(num_known))
    return Record(turn, arrived_at, num_known, fixed_seconds + chip.prefill_seconds(num_known, turn.num_tokens))


def serve(
    server: Server, chip: Chip, conversations: list[Conversation], num_users: int, num_requests: int
) -> list[Record]:
    """The records of the first `num_requests` turns. The users go on until all of those have ended."""
    measured, records = set(first_turns(conversations, num_requests)), []
    cache, rng, unstarted = PerfectCache(), random.Random(0), iter(conversations)
    # A heap of each user's next turn: its time, a tie-breaker, and the conversation from there on.
    agenda = [
        (SECONDS_PER_NEW_USER * (user + rng.random()), rng.random(), turns)
        for user, turns in zip(range(num_users), unstarted, strict=False)
    ]
    turns_after: dict[Record, Conversation] = {}
    while len(records) < len(measured):
        if not server.is_busy:
            server.now = max(server.now, agenda[0][0])
        while agenda and agenda[0][0] <= server.now:
            sent_at, _, turns = heapq.heappop(agenda)
            record = new_record(chip, cache, turns[0], sent_at)
            turns_after[record] = turns[1:]
            server.add(record)
        for record in server.step(agenda[0][0] if agenda else inf):
            if record.turn in measured:
                records.append(record)
            if turns := turns_after.pop(record) or next(unstarted, None):
                heapq.heappush(agenda, (server.now + turns[0].pause, rng.random(), turns))
    server.close()
    return records


def serve_at_the_limit(chip: Chip, conversations: list[Conversation], num_requests: int) -> list[Record]:
    """Each turn has a perfect cache, and a chip to itself."""
    cache = PerfectCache()
    records = [new_record(chip, cache, turn, 0.0) for turn in first_turns(conversations, num_requests)]
    for record in records:
        turn = record.turn
        gap, num_gaps = STEP_SECONDS + chip.decode_seconds(turn.num_tokens), turn.num_output_tokens - 1
        record.ttft, record.last_token_at = record.idle_ttft, record.idle_ttft + gap * num_gaps
        record.num_computed_tokens = turn.num_tokens - record.num_known_tokens + num_gaps
        record.gaps += Counter({gap: num_gaps})
    return records
