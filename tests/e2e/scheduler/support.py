"""A rig that remembers what each KV slot holds, and a connector that takes its time."""

import itertools
from unittest import mock

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata, SupportsHMA
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.outputs import KVConnectorOutput

from rigs.scheduler import SAMPLED_TOKEN, Rig
from vllm_ascend_cache.upstream_fixes import table

BLOCK = 16

_fresh = itertools.count(1000)


def prompt(num_blocks, extra=1):
    """Tokens that no other call returns. The extra one keeps the last block from being recomputed for its logits."""
    return [next(_fresh)] * (num_blocks * BLOCK + extra)


def flood(rig, num_pools=3):
    """Serve prompts that never come again, enough to fill the pool several times."""
    for _ in range(num_pools * rig.pool.num_gpu_blocks // 4):
        rig.serve(prompt(4))


def without_fix(name):
    """Schedulers that are built within this lack that one of `upstream_fixes/scheduler`."""
    others = tuple(fix for fix in table.FIXES if fix.module != f"scheduler.{name}")
    assert len(others) < len(table.FIXES)
    return mock.patch.object(table, "FIXES", others)


def stats(rig):
    return rig.scheduler.metrics.block_stats()


class SlowConnector(KVConnectorBase_V1, SupportsHMA):
    """Has the first `stored` tokens of a request that says so, and needs some steps to load or to store."""

    STEPS = 3

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.loading, self.storing = {}, {}

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        stored = (request.sampling_params.extra_args or {}).get("stored", 0)
        return max(stored - num_computed_tokens, 0), stored > num_computed_tokens

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            self.loading[request.request_id] = self.STEPS

    def request_finished_all_groups(self, request, block_ids):
        delay = request.num_output_tokens > 0 and request.request_id not in self.loading
        if delay:
            self.storing[request.request_id] = self.STEPS
        return delay, None

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()

    def _worker_side(self, *args, **kwargs):
        raise AssertionError("The rig has no worker.")

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _worker_side


def _advance(transfers):
    for request_id in transfers:
        transfers[request_id] -= 1
    done = {request_id for request_id, steps in transfers.items() if not steps}
    for request_id in done:
        del transfers[request_id]
    return done


class CheckedRig(Rig):
    """Fails as soon as a request attends to a slot that does not hold its own prefix."""

    def __init__(self, num_blocks, connector=False, **options):
        if connector:
            options["kv_transfer_config"] = KVTransferConfig(
                kv_connector="SlowConnector", kv_connector_module_path=__name__, kv_role="kv_both"
            )
        super().__init__(num_blocks, **{"block_size": BLOCK} | options)
        groups = self.manager.coordinator.single_type_managers
        self._attention = next(group for group in groups if isinstance(group, FullAttentionManager))
        self._memory = {}

    @property
    def is_busy(self):
        connector = self.scheduler.connector
        return super().is_busy or bool(connector and (connector.loading or connector.storing))

    def forget(self, block_id):
        self._memory = {slot: value for slot, value in self._memory.items() if slot[0] != block_id}

    def execute(self, batch):
        result = super().execute(batch)
        for source, target in getattr(batch, "kv_cache_block_copies", None) or ():
            self._memory |= {(target, slot): self._memory.get((source, slot)) for slot in range(BLOCK)}
        if connector := self.scheduler.connector:
            loaded = _advance(connector.loading)
            for request_id in loaded:
                self._memory.update(self._slots(request_id))
            result.kv_connector_output = KVConnectorOutput(
                finished_recving=loaded, finished_sending=_advance(connector.storing)
            )
        slots = {request_id: self._slots(request_id) for request_id in batch.num_scheduled_tokens}
        for request_id, num_tokens in batch.num_scheduled_tokens.items():
            self._memory.update(slots[request_id][-num_tokens:])
        for request_id, expected in slots.items():
            wrong = [position for position, (slot, value) in enumerate(expected) if self._memory.get(slot) != value]
            assert not wrong, f"request {request_id} reads KV that is not its own, from position {wrong[0]}"
        return result

    def _slots(self, request_id):
        """Each slot that the request has been scheduled to fill, with a digest of the prefix that belongs there."""
        request, blocks = self.scheduler.requests[request_id], self._attention.req_to_blocks[request_id]
        tokens = itertools.chain(request.all_token_ids, itertools.repeat(SAMPLED_TOKEN))
        digest, slots = hash(request.cache_salt), []
        for position, token in zip(range(request.num_computed_tokens), tokens, strict=False):
            digest = hash((digest, token))
            slots.append(((blocks[position // BLOCK].block_id, position % BLOCK), digest))
        return slots
