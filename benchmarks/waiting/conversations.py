"""Makes conversations of a trace in Mooncake's format, so that each turn can wait for the answer before it."""

import gzip
import itertools
import json
import random
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path

# The time between two turns of a trace includes the first one's answer, at about this speed.
TRACED_SECONDS_PER_TOKEN = 0.02
SHORTEST_PAUSE, LONGEST_PAUSE = 1.0, 300.0
LONGEST_ANSWER = 2000
# A shorter common prefix is taken for a system prompt.
FEWEST_SHARED_TOKENS = 1024
# A block consists of its id, repeated. These keep the ids apart from the sampled token, and from each other.
FIRST_BLOCK_ID, FIRST_TAIL_ID = 100, (1 << 30) + 1


@dataclass(eq=False)
class Turn:
    # One for each full block, and a last one for the tail.
    block_ids: list[int]
    block_size: int
    num_tokens: int
    num_output_tokens: int
    sent_at: float
    # Seconds after the end of this user's last answer.
    pause: float = 0.0
    # How much of the last answer this prompt repeats.
    num_answer_tokens: int = 0

    def prompt(self) -> list[int]:
        tokens: list[int] = []
        for block_id in self.block_ids:
            tokens += [block_id] * min(self.block_size, self.num_tokens - len(tokens))
        return tokens

    def follow(self, last: "Turn") -> None:
        thinking = self.sent_at - last.sent_at - last.num_output_tokens * TRACED_SECONDS_PER_TOKEN
        self.pause = min(max(thinking, SHORTEST_PAUSE), LONGEST_PAUSE)
        num_full = len(last.block_ids) - 1
        if self.num_tokens < last.num_tokens or self.block_ids[:num_full] != last.block_ids[:num_full]:
            return
        # A trace cannot tell whether two tails are equal. A prompt that has all the full blocks is given the tail too.
        if len(self.block_ids) == len(last.block_ids):
            self.block_ids = last.block_ids
        else:
            last.block_ids[num_full] = self.block_ids[num_full]
        self.num_answer_tokens = min(last.num_output_tokens, self.num_tokens - last.num_tokens - 1)


Conversation = list[Turn]


def read_conversations(path: Path, longest_prompt: int, seed: int) -> list[Conversation]:
    """Shuffled by `seed`, and without the prompts that are too long."""
    conversations: list[Conversation] = []
    latest_with: dict[int, Conversation] = {}
    for turn in _read_turns(path, longest_prompt):
        full = turn.block_ids[:-1]
        known = list(itertools.takewhile(latest_with.__contains__, full))
        earlier = latest_with[known[-1]] if len(known) * turn.block_size >= FEWEST_SHARED_TOKENS else None
        if earlier and 2 * len(known) >= len(earlier[-1].block_ids):
            turn.follow(earlier[-1])
            earlier.append(turn)
        else:
            earlier = [turn]
            conversations.append(earlier)
        latest_with.update(dict.fromkeys(full, earlier))

    rng = random.Random(seed)
    rng.shuffle(conversations)
    pauses = [turn.pause for _, *later in conversations for turn in later]
    for first, *_ in conversations:
        first.pause = rng.choice(pauses or [SHORTEST_PAUSE])
    return conversations


def _read_turns(path: Path, longest_prompt: int) -> list[Turn]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as lines:
        records = [json.loads(line) for line in lines if line.strip()]
    records = [record for record in records if 0 < record["input_length"] <= longest_prompt]
    turns = []
    for tail_id, record in enumerate(sorted(records, key=itemgetter("timestamp")), FIRST_TAIL_ID):
        block_size, num_tokens = record.get("block_size", 512), record["input_length"]
        block_ids = [FIRST_BLOCK_ID + one for one in record["hash_ids"][: num_tokens // block_size]]
        num_output_tokens = max(1, min(record["output_length"], LONGEST_ANSWER))
        turns.append(Turn([*block_ids, tail_id], block_size, num_tokens, num_output_tokens, record["timestamp"] / 1000))
    return turns


class PerfectCache:
    """It forgets nothing, and hits to the token."""

    def __init__(self) -> None:
        self._num_tokens_of: dict[int, int] = {}

    def serve(self, turn: Turn) -> int:
        """Returns the tokens that hit."""
        lengths, size = self._num_tokens_of, turn.block_size
        num_hit = 0
        for block_id in turn.block_ids:
            num_hit += lengths.get(block_id, 0)
            if lengths.get(block_id, 0) < size:
                break
        for index, block_id in enumerate(turn.block_ids):
            lengths[block_id] = max(lengths.get(block_id, 0), min(size, turn.num_tokens - index * size))
        return min(num_hit, turn.num_tokens - 1)
