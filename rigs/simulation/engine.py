"""One engine with tiers: the real scheduler and both halves of the real connector, around a made-up worker."""

import os
import random
from contextlib import ExitStack
from unittest import mock

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.outputs import KVConnectorOutput

from rigs.scheduler import LAYOUTS, LINE, STATE, Rig
from rigs.simulation.worker import LABEL_BYTES, Label, LateTransfers, Model, PrivateKept
from vllm_ascend_cache import settings
from vllm_ascend_cache.adapters.connector import connector, opening
from vllm_ascend_cache.adapters.connector.messages import WorkerHandshake
from vllm_ascend_cache.adapters.connector.worker_side import WorkerSide
from vllm_ascend_cache.adapters.keys import namespace
from vllm_ascend_cache.kv_offload import tier_specs
from vllm_ascend_cache.kv_offload.layout import SlotLayout, group_of
from vllm_ascend_cache.kv_offload.region import Region
from vllm_ascend_cache.upstream import our_config

BLOCK = 16
TIMEOUT = 0.5


class SimulatedEngine(Rig):
    def __init__(
        self,
        runtime,
        num_blocks,
        num_slots,
        specs=(),
        *,
        rng=None,
        lag=0.0,
        role="kv_both",
        layout="dense",
        block_size=BLOCK,
        checks_kv=True,
        options=None,
        offload_prompt_only=False,
        **more,
    ):
        """`specs` are its secondary tiers, and `lag` is the chance that a copy takes one more step."""
        transfer = KVTransferConfig(
            kv_connector=our_config.CONNECTOR,
            kv_connector_module_path=connector.__name__,
            kv_role=role,
            kv_connector_extra_config={"offload_prompt_only": offload_prompt_only},
        )
        options = {"tier_timeout": TIMEOUT} | (options or {})
        states = tuple(group for group, kind in enumerate(LAYOUTS[layout]) if kind == STATE)
        shape = SlotLayout(block_size, LABEL_BYTES, (LABEL_BYTES,) * len(LAYOUTS[layout]), states)
        region = Region.create(shape, num_slots)
        with ExitStack() as stack:
            stack.enter_context(mock.patch.dict(os.environ, PYTHONHASHSEED="0"))
            super().__init__(
                num_blocks, layout=layout, block_size=block_size, options=options, kv_transfer_config=transfer, **more
            )
            stack.enter_context(mock.patch.object(settings, "current", lambda: settings.Settings(**options)))
            stack.enter_context(mock.patch.object(opening, "Runtime", lambda: runtime))
            stack.enter_context(mock.patch.object(tier_specs, "open_all", lambda _: list(specs)))
            stack.enter_context(mock.patch.object(namespace, "describe", lambda *_: {"weights": "0" * 64}))
            # It would wait at the interpreter's exit, for threads whose clock has stopped.
            stack.enter_context(mock.patch.object(connector, "flush_at_stop", lambda *_: None))
            handshake = WorkerHandshake(shape, [], region.address, {})
            self.scheduler.connector.set_xfer_handshake_metadata({0: handshake})
        self.runtime, self._region = runtime, region
        self.side = self.scheduler.connector.side
        self.tiers = self.side.tiers
        self.model = Model(block_size, states, self._num_drafts)
        self.copies = LateTransfers(self.model.device, region, rng or random.Random(0), lag)
        # The number of external resets so far, and how many of them this engine must know of.
        self.era = self.oldest_era = 0
        self._checks_kv = checks_kv
        self._worker = type(self.scheduler.connector)(self.config, KVConnectorRole.WORKER, self.kv_cache_config)
        self._worker.worker_side = WorkerSide(self.copies, handshake, None, 1)
        self._watch_admissions()

    @property
    def is_loading(self):
        return not all(is_store for is_store, _ in self.copies.jobs.values())

    def reload_weights(self, number):
        self.scheduler.keys.weight_versions.weights_change()
        self.model.weights = number

    def step(self, seconds=0.01):
        """As the engine core, it schedules only if it has requests."""
        batch = super().step() if self.scheduler.has_requests() else self.settle()
        self.runtime.sleep(seconds)
        return batch

    def overlaps(self, batch):
        return super().overlaps(batch) or self.scheduler.has_requests()

    def execute(self, batch):
        """In the order of this line's model runner."""
        worker = self._worker
        worker.handle_preemptions(batch.kv_connector_metadata)
        worker.bind_connector_metadata(batch.kv_connector_metadata)
        for block in batch.new_block_ids_to_zero or ():
            self.model.device.pop(block, None)
        if LINE == "0.23":
            worker.start_load_kv(None)
        self._compute(batch)
        if LINE != "0.23":
            worker.start_load_kv(None)
        worker.wait_for_save()
        _, loaded = worker.get_finished(batch.finished_req_ids)
        output = super().execute(batch)
        output.kv_connector_output = KVConnectorOutput(
            finished_recving=loaded or None,
            kv_connector_worker_meta=worker.build_connector_worker_meta(),
        )
        return output

    def leaks(self):
        """For an idle engine: whatever is still pinned, held or suspended."""
        scheduler, host, queue = self.scheduler, self.tiers.host, self.scheduler.retention_queue
        num_free = self.pool.get_num_free_blocks()
        ranking = getattr(scheduler.planner, "ranking", None)
        counts = {
            "device blocks": self.pool.num_gpu_blocks - 1 - num_free,
            "unranked device blocks": num_free - len(queue._blank) - len(queue._spare) - len(queue.policy),
            "requests": len(scheduler.requests) + len(scheduler._inflight_prefills),
            "options": len(scheduler.cache_options._options) + len(scheduler.invalidator._never_cached),
            "ranks": len(ranking.tickets) + len(ranking._lacking) if ranking else 0,
            "checkpoints": len(scheduler.checkpoints.positions),
            "suspended requests": self.tiers.metrics.values["suspended_requests"],
            "request states": len(self.side.states) + len(self.side._offers) + len(self.side._behind_loads),
            "loads": len(self.side._being_loaded) + len(scheduler.restores.abandoned_loads),
            "copies": len(self.copies.jobs) + len(self.side.jobs),
            "prefetches": len(self.tiers.prefetches.pending)
            + len(self.tiers.prefetches._leaders)
            + len(self.tiers.prefetches.queue._waiting),
            "pins": host.num_pinned_slots + self.tiers.prefetches.queue.num_pinned,
            "host slots": host.num_slots - len(host._free) - len(host._draining) - len(host),
            "unranked host blocks": len(host) - len(host._policy),
            "writes": self.tiers.is_writing,
            "tiers that are down": sum(not tier.metrics.values["up"] for tier in self.tiers.secondary),
        }
        return {name: count for name, count in counts.items() if count}

    def check_nothing_private(self):
        """For an idle engine: neither the device's cache nor the host has a block of a private request."""
        labels = [self.model.device.get(block.block_id, Label()) for block in self.pool.blocks if block.block_hash]
        for block in self.tiers.host._blocks.values():
            labels += map(Label.read, self._region.views(block.slot, group_of(block.key)))
        if any(label.is_private for label in labels):
            raise PrivateKept("a private request has left blocks")

    def _compute(self, batch):
        for copy in () if LINE == "0.23" else batch.kv_cache_block_copies or ():
            self.model.device[copy.dst_block_id] = self.model.device.get(copy.src_block_id, Label())
        for request_id, num_tokens in batch.num_scheduled_tokens.items() if self._checks_kv else ():
            self.model.compute(self.scheduler.requests[request_id], self.manager.get_block_ids(request_id), num_tokens)

    def _watch_admissions(self):
        update = self.scheduler.connector.update_state_after_alloc

        def admitting(request, *args):
            if not request.num_computed_tokens:
                self.model.admit(request, self.era, self.oldest_era)
            update(request, *args)

        self.scheduler.connector.update_state_after_alloc = admitting
