"""A consumer of KV events, which rebuilds an engine's contents from the bytes that it would be sent."""

from collections import defaultdict

import msgspec
from vllm.distributed import kv_events
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

# For a `Rig` whose events `Consumer.listen_to` is to take.
UNPUBLISHED = {"publisher": "null"}


def decode(payload):
    """A batch's events as dicts, from maps or from 0.23's arrays."""
    return [
        event
        if isinstance(event, dict)
        else dict(zip(("type", *getattr(kv_events, event[0]).__struct_fields__), event, strict=False))
        for event in msgspec.msgpack.decode(payload)[1]
    ]


def ids_of(block_hashes):
    return list(map(maybe_convert_block_hash, block_hashes))


class Consumer:
    def __init__(self):
        self.events = []
        # By medium: pairs of a group and a block's id.
        self.held = defaultdict(set)
        # By id: the parent's id, and the tokens. As vllm-router, it forgets none.
        self.blocks = {}
        # Events that changed nothing, and pairs that came before their parent was known.
        self.num_repeats = 0
        self.orphans = set()

    def receive(self, payload):
        for event in decode(payload):
            self.events.append(event)
            if event["type"] == "AllBlocksCleared":
                self.held.clear()
                continue
            held, pairs = self.held[event["medium"]], {(event["group_idx"], one) for one in event["block_hashes"]}
            if event["type"] == "BlockRemoved":
                self.num_repeats += not pairs <= held
                held -= pairs
                continue
            self.num_repeats += not pairs.isdisjoint(held)
            held |= pairs
            parent, size, tokens = event["parent_block_hash"], event["block_size"], event["token_ids"]
            assert len(tokens) == size * len(pairs)
            if parent is not None and parent not in self.blocks:
                self.orphans |= pairs
            for index, block in enumerate(event["block_hashes"]):
                description = parent, tokens[index * size : (index + 1) * size]
                assert self.blocks.setdefault(block, description) == description
                parent = block

    def listen_to(self, scheduler):
        scheduler.kv_event_publisher.publish = lambda batch: self.receive(msgspec.msgpack.encode(batch))
        return self
