"""Copies blocks from host slots to one tier's storage."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from queue import Empty, SimpleQueue
from typing import NamedTuple

from vllm_ascend_cache.kv_offload.io.lease import Lease
from vllm_ascend_cache.kv_offload.io.link import Completion, Scope, StorageLink
from vllm_ascend_cache.kv_offload.layout import Key
from vllm_ascend_cache.storage.format import StorageKey
from vllm_ascend_cache.storage.tags import Tag

_MAX_JOBS = 4096
# After a pause, this many seconds' worth may be written at once.
BURST_SECONDS = 4


class WriteJob(NamedTuple):
    scope: Scope
    keys: Sequence[Key]
    # For those of the keys that the host has.
    leases: Mapping[Key, Lease]
    # False for a prefix that is only to be marked as used, and completed if the host has what is missing.
    is_new: bool
    # A completion, for the keys that the storage is left without.
    on_missing: Callable[[Collection[Key]], None] | None = None
    tag: Tag | None = None
    # The priority that the keys get, and for how many seconds.
    priority: tuple[int, float] = (0, 0)

    @property
    def is_salted(self) -> bool:
        return self.tag is not None and self.tag.is_salted


class Writer:
    """A block that waits its turn pins no slot. If the storage is so slow that the host evicts it, it is dropped."""

    def __init__(self, link: StorageLink, bytes_per_second: float | None, on_closed: Completion) -> None:
        self._link = link
        self._rate = bytes_per_second
        self._on_closed = on_closed
        self._paid_until = -inf
        self._jobs: SimpleQueue[WriteJob | None] = link.runtime.new_queue()
        # Ends a wait for the write rate.
        self._closing: SimpleQueue[None] = link.runtime.new_queue()
        # The scheduler's thread counts the first, and the writer's the second.
        self._num_submitted = self._num_done = 0
        # They count new blocks in the same way. One that the storage had already counts as saved.
        self.num_offered = self.num_saved = 0
        link.runtime.start_thread(f"kv-{link.name}-write", self._run)

    @property
    def is_idle(self) -> bool:
        return self._num_done == self._num_submitted

    def submit(self, job: WriteJob) -> None:
        self.num_offered += len(job.keys) if job.is_new else 0
        if self._num_submitted - self._num_done >= _MAX_JOBS:
            self._report_missing(job, job.keys)
            return
        self._num_submitted += 1
        self._jobs.put(job)

    def hurry(self) -> None:
        """From now on, blocks are written at full speed."""
        self._closing.put(None)

    def close(self) -> None:
        """What is queued is still written."""
        self._jobs.put(None)

    def _run(self) -> None:
        self._maintain()
        while job := self._jobs.get():
            self._write_all(job)
            self._num_done += 1
        self._link.post(self._on_closed)

    def _maintain(self) -> None:
        with self._link.health.counting_failure("get its storage ready"):
            if usage := self._link.storage.maintain():
                self._link.metrics.set(used_bytes=usage.num_bytes)

    def _write_all(self, job: WriteJob) -> None:
        link, missing, has_written = self._link, dict.fromkeys(job.keys), False
        with link.health.counting_failure("write a block, and drops it"):
            # If a reset follows this, what is written under this epoch is out of reach.
            epoch = None if link.health.is_down else link.storage.epoch(job.scope.namespace)
            if epoch and job.scope.matches(epoch):
                names = [StorageKey(job.scope.namespace, epoch, key) for key in job.keys]
                for name, is_there in zip(names, link.storage.refresh(names), strict=True):
                    if not self._may_keep(job):
                        break
                    if not is_there and name.key in job.leases and self._write(name, job.leases[name.key], job.tag):
                        if self._is_erased(name, job):
                            link.storage.remove([name.name])
                            break
                        has_written = is_there = True
                    if is_there:
                        del missing[name.key]
                        self.num_saved += job.is_new
                if all(job.priority):
                    link.storage.prioritize(names, *job.priority)
                elif has_written and not job.is_new:
                    link.storage.refresh(names)
        self._report_missing(job, missing)
        if has_written:
            self._maintain()

    def _may_keep(self, job: WriteJob) -> bool:
        known = self._link.erasures
        if job.is_salted and (known.latest.covers(job.tag) or not known.would_notice_a_loss):
            return False
        return known.reset_time(job.scope.namespace) <= job.scope.reset_time

    def _is_erased(self, name: StorageKey, job: WriteJob) -> bool:
        """Asked of the storage after the write, since a sweep may have passed by just before it."""
        link = self._link
        if job.is_salted and (erasures := link.storage.erasures()).covers(job.tag):
            link.erasures.add(erasures)
        return not self._may_keep(job) or link.storage.find_epoch(name.namespace) != name.epoch

    def _write(self, name: StorageKey, lease: Lease, tag: Tag | None) -> bool:
        """False if the host no longer has the block."""
        link = self._link
        with lease.borrowed() as is_held:
            if not is_held:
                return False
            started, payload = link.runtime.now(), link.payload(lease)
            link.storage.write(name, payload, tag)
        size = sum(map(len, payload))
        link.metrics.add(written_bytes=size, write_seconds=link.runtime.now() - started)
        self._pay_for(size)
        return True

    def _pay_for(self, size: int) -> None:
        if not self._rate:
            return
        now = self._link.runtime.now()
        self._paid_until = max(self._paid_until, now - BURST_SECONDS) + size / self._rate
        if self._paid_until > now:
            with suppress(Empty):
                self._closing.get(timeout=self._paid_until - now)
                self._rate = None

    def _report_missing(self, job: WriteJob, keys: Collection[Key]) -> None:
        if job.is_new and keys:
            self._link.metrics.add(dropped_blocks=len(keys))
        if job.on_missing and keys:
            self._link.post(partial(job.on_missing, keys))
