"""Copies blocks from the host to one lower tier, and looks after that tier's storage."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty, Full, Queue
from typing import NamedTuple

from vllm_ascend_cache.kv_offload.layout import Key
from vllm_ascend_cache.kv_offload.scheduler.secondary import SecondaryTier
from vllm_ascend_cache.storage.format import StorageKey

logger = logging.getLogger("vllm.ascend_cache")

_MAX_JOBS = 4096
_SECONDS_PER_PROBE = 0.5
# After a pause, this many seconds' worth may be written at once.
_BURST_SECONDS = 4


class Job(NamedTuple):
    namespace: bytes
    # The host's, so that no block from after a reset or a change of weights is written under an older name.
    generation: int
    keys: Sequence[Key]
    # False for a prefix that is only to be marked as used, and completed if the host has what is missing.
    is_new: bool


class Writer:
    """A block that waits its turn holds no slot. If the storage is so slow that the host evicts it, it is dropped."""

    def __init__(self, tier: SecondaryTier, bytes_per_second: float | None = None) -> None:
        self.tier = tier
        self._rate = bytes_per_second
        self._paid_until = -float("inf")
        self._jobs: Queue[Job | None] = Queue(_MAX_JOBS)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"kv-{tier.name}-write", daemon=True)
        self._thread.start()

    @property
    def is_idle(self) -> bool:
        return not self._jobs.unfinished_tasks

    def submit(self, job: Job) -> None:
        try:
            self._jobs.put_nowait(job)
        except Full:
            self._dropped(job, len(job.keys))

    def reset(self, namespace: bytes) -> None:
        """The tier is not used until its store has confirmed this, for as long as that takes."""
        self.tier.pending_resets.add(namespace)
        self._wake()

    def begin_closing(self) -> None:
        """What is queued is now written at full speed."""
        self._closing.set()
        self._wake()

    def join(self, seconds: float) -> None:
        self._thread.join(seconds)
        if self._thread.is_alive():
            logger.warning("KV tier %r had not finished its writes at shutdown.", self.tier.name)

    def _wake(self) -> None:
        with suppress(Full):
            self._jobs.put_nowait(None)

    def _run(self) -> None:
        self._maintain()
        while not (self._closing.is_set() and self._jobs.empty()):
            try:
                job = self._jobs.get(timeout=_SECONDS_PER_PROBE)
            except Empty:
                if self.tier.is_down or self.tier.pending_resets:
                    self._maintain()
                continue
            if self.tier.pending_resets or (self.tier.is_down and self._jobs.empty()):
                self._maintain()
            if job:
                self._write_all(job)
            self._jobs.task_done()
        self.tier.store.close()

    def _maintain(self) -> None:
        tier = self.tier
        with tier.counting_failure("get its storage ready"):
            for namespace in tuple(tier.pending_resets):
                tier.store.renew_epoch(namespace)
                tier.pending_resets.discard(namespace)
            if usage := tier.store.maintain():
                tier.metrics.set(used_bytes=usage.num_bytes)
            if tier.is_down:
                tier.is_down = False
                logger.info("KV tier %r is back.", tier.name)
        tier.metrics.set(up=not (tier.is_down or tier.pending_resets))

    def _write_all(self, job: Job) -> None:
        tier, num_left, has_written = self.tier, len(job.keys), False
        if job.generation != tier.host.generation:
            return
        if not (tier.is_down or tier.pending_resets):
            with tier.counting_failure("write a block, and drops it"):
                epoch = tier.store.epoch(job.namespace)
                identities = [StorageKey(job.namespace, epoch, key) for key in job.keys]
                for identity, is_there in zip(identities, tier.store.refresh(identities), strict=True):
                    was_written = not is_there and self._write(identity, job.generation)
                    has_written |= was_written
                    num_left -= is_there or was_written
                if has_written and not job.is_new:
                    tier.store.refresh(identities)
        self._dropped(job, num_left)
        if has_written:
            self._maintain()

    def _write(self, identity: StorageKey, generation: int) -> bool:
        """False if the host no longer has the block."""
        tier = self.tier
        entry = tier.host.pin_if_ready(identity.key, generation)
        if entry is None:
            return False
        try:
            started, payload = time.perf_counter(), tier.payload(entry)
            tier.store.write(identity, payload)
        finally:
            tier.host.unpin((entry,))
        size = sum(map(len, payload))
        tier.metrics.add(written_bytes=size, write_seconds=time.perf_counter() - started)
        self._pay_for(size, generation)
        return True

    def _pay_for(self, size: int, generation: int) -> None:
        if self._rate:
            self._paid_until = max(self._paid_until, time.monotonic() - _BURST_SECONDS) + size / self._rate
            while (wait := self._paid_until - time.monotonic()) > 0 and generation == self.tier.host.generation:
                if self._closing.wait(min(wait, _SECONDS_PER_PROBE)):
                    return

    def _dropped(self, job: Job, count: int) -> None:
        if job.is_new and count:
            self.tier.metrics.add(dropped_blocks=count)
