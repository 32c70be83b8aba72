"""How many free blocks to keep for the requests that have already started."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

# A hybrid model's blocks are enlarged to hold a recurrent state. Its requests grow no faster for that.
ATTENTION_BLOCK_SIZE = 128


def default_reserve(block_size: int) -> int:
    """Two blocks' worth of tokens."""
    return 2 * min(block_size, ATTENTION_BLOCK_SIZE)


class Growing(Protocol):
    """The part of vLLM's `Request` that says how far it can grow."""

    request_id: str
    num_prompt_tokens: int
    max_tokens: int
    # Tokens that a step in flight will add, under async scheduling.
    num_output_placeholders: int

    @property
    def num_tokens(self) -> int: ...


class Block(Protocol):
    # Whether this entry of a block table stands for no block.
    is_null: bool


class Group(NamedTuple):
    """The layers that share one block table for each request."""

    block_size: int
    # By request id. A table keeps an entry for a block that it has given back.
    tables: Mapping[str, Sequence[Block]]
    # A recurrent state or a sliding window gives blocks back as it advances, so it gains at most this many.
    max_growth: int
    # Entries beyond the last token: a recurrent state has one for each draft token.
    num_draft_blocks: int = 0
    is_state: bool = False

    @classmethod
    def of_states(cls, block_size: int, tables: Mapping[str, Sequence[Block]], num_draft_blocks: int) -> "Group":
        """At a block boundary the next state is written while the last one is still held, so two are enough."""
        return cls(block_size, tables, max_growth=1, num_draft_blocks=num_draft_blocks, is_state=True)

    def growth(self, num_entries: int, num_tokens: int) -> int:
        """The blocks that a table of `num_entries` takes from the pool on its way to holding `num_tokens`."""
        return max(0, min(self.num_entries(num_tokens) - num_entries, self.max_growth))

    def num_entries(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size) + self.num_draft_blocks


class DecodeReserve:
    """Promises each request room for the rest of its prompt and for its next `num_tokens` tokens."""

    def __init__(
        self, num_tokens: int, groups: Sequence[Group], max_model_len: int, num_speculative_slots: int = 0
    ) -> None:
        """`num_speculative_slots` is how far beyond its accepted tokens a request writes drafts."""
        self.num_tokens = num_tokens
        self.groups = groups
        self._max_model_len = max_model_len
        self._num_speculative_slots = num_speculative_slots

    def horizon(self, request: Growing) -> int:
        """The length up to which `request` is promised room."""
        horizon = request.num_tokens + request.num_output_placeholders + self.num_tokens
        # The last token is sampled and never fed back, so it takes no slot.
        last = request.num_prompt_tokens + request.max_tokens - 1
        # This runs for every request in a step, where two calls of min() would double its cost.
        horizon = (horizon if horizon < last else last) + self._num_speculative_slots
        return horizon if horizon < self._max_model_len else self._max_model_len

    def owed_to(self, requests: Iterable[Growing]) -> int:
        """The blocks that these started requests are promised and do not hold yet."""
        horizons = [(request.request_id, self.horizon(request)) for request in requests]
        total = 0
        for block_size, tables, max_growth, num_draft_blocks, is_state in self.groups:
            for request_id, horizon in horizons:
                table = tables.get(request_id, ())
                missing = num_draft_blocks - (-horizon // block_size) - len(table)
                if missing > 0 and not (is_state and _holds_two_states(table, num_draft_blocks)):
                    total += missing if missing < max_growth else max_growth
        return total

    def owed_after(self, request: Growing, num_slots: int) -> int:
        """What a waiting request would be owed once its first allocation had given it `num_slots`."""
        horizon = self.horizon(request)
        return sum(group.growth(group.num_entries(num_slots), horizon) for group in self.groups)


def _holds_two_states(table: Sequence[Block], num_draft_blocks: int) -> bool:
    return len(table) >= num_draft_blocks + 2 and not table[-num_draft_blocks - 2].is_null
