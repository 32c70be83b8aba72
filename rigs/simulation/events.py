"""Checks that the device's and the host's contents can be rebuilt from an engine's KV events."""

from rigs.events import Consumer, ids_of
from rigs.scheduler import LINE
from rigs.simulation.engine import BLOCK
from vllm_ascend_cache.kv_offload.layout import group_of, hash_of


class WrongEvents(AssertionError):
    pass


def _not_for_the_router(request, hashes):
    """The hashes of its blocks that depend on more than their tokens."""
    if request.cache_salt:
        return hashes
    return hashes[request.mm_features[0].mm_position.offset // BLOCK :] if request.mm_features else ()


def _is_whole(block):
    return block.block_hash and (LINE == "0.23" or not block.block_hash_num_tokens % BLOCK)


class EventWatch:
    def __init__(self, engine, is_for_router, requests):
        """`requests` grows to all that any engine is sent."""
        self._engine, self._is_for_router, self._requests = engine, is_for_router, requests
        self._attention = engine.tiers.layout.attention_groups[0]
        self._hashes_of = engine.side.whole_blocks.hashes
        self.consumer = Consumer().listen_to(engine.scheduler)

    def check_contents(self):
        """For an engine that has just taken a step's results."""
        unannounced = {
            one for request in self._requests for one in _not_for_the_router(request, self._hashes_of(request))
        }
        contents = {
            "GPU": [block.block_hash for block in self._engine.pool.blocks if _is_whole(block)],
            "CPU": [
                key for key, block in self._engine.tiers.host._blocks.items() if block.is_ready and not block.tail_of
            ],
        }
        for medium, keys in contents.items():
            if self._is_for_router:
                keys = [key for key in keys if group_of(key) == self._attention and hash_of(key) not in unannounced]
            groups = [0 if self._is_for_router else group_of(key) for key in keys]
            expected, held = set(zip(groups, ids_of(map(hash_of, keys)), strict=True)), self.consumer.held[medium]
            if held != expected and not self._engine.scheduler.events.ledger.withheld:
                raise WrongEvents(f"{medium}: {len(expected - held)} blocks are missing, {len(held - expected)} stale")

    def check_history(self):
        truth = {}
        for request in self._requests:
            ids, tokens = ids_of(self._hashes_of(request)), request.all_token_ids
            for index, parent in enumerate([None, *ids][:-1]):
                truth[ids[index]] = parent, tokens[index * BLOCK : (index + 1) * BLOCK]
        if any(truth[block] != description for block, description in self.consumer.blocks.items()):
            raise WrongEvents("a block was announced with other tokens or another parent")
        if self.consumer.num_repeats or (self._is_for_router and self.consumer.orphans):
            raise WrongEvents("an event was no news, or came before its parent's")
