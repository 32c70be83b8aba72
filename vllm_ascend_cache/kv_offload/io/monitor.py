"""Keeps one tier's storage and this engine in agreement about resets and erasures, and notices its return."""

from collections import deque
from contextlib import suppress
from functools import partial
from math import inf
from queue import Empty, SimpleQueue
from typing import NamedTuple

from vllm_ascend_cache.kv_offload.io.link import Completion, Scope, StorageLink
from vllm_ascend_cache.kv_offload.io.sweeper import Sweeper
from vllm_ascend_cache.storage.epochs import reset_time_of
from vllm_ascend_cache.storage.erasure_sync import REPEAT_SECONDS, ErasureSync
from vllm_ascend_cache.storage.erasures import Erasures, row_of_model
from vllm_ascend_cache.storage.known_erasures import POLL_SECONDS


class _Order(NamedTuple):
    scope: Scope
    # Only for a reset that this engine was asked for.
    on_confirmed: Completion | None = None


class Monitor:
    """The latest reset wins. If the storage shows a later one, the engine learns of it; if an earlier, it is reset."""

    def __init__(self, link: StorageLink, scope: Scope, model_names: list[str]) -> None:
        self._link = link
        self._scope = scope
        self._model_names = model_names
        self._named_at = -inf
        self._has_epoch = False
        self.sweeper = Sweeper(link)
        self._sync = ErasureSync(link.name, link.storage, link.erasures, link.runtime.unix_time, self.sweeper.sweep)
        self._orders: SimpleQueue[_Order | None] = link.runtime.new_queue()
        self._resets: deque[tuple[Scope, Completion]] = deque()

    def start(self, on_started: Completion, on_closed: Completion) -> None:
        self.sweeper.start(self._sync, partial(self._link.post, on_closed))
        self._link.runtime.start_thread(f"kv-{self._link.name}-monitor", partial(self._run, on_started))

    def follow(self, scope: Scope) -> None:
        self._orders.put(_Order(scope))

    def reset(self, scope: Scope, on_confirmed: Completion) -> None:
        """It is tried again for as long as it takes."""
        self._orders.put(_Order(scope, on_confirmed))

    def close(self) -> None:
        """The storage is still given what the engine has learned last."""
        self._orders.put(None)

    def _run(self, on_started: Completion) -> None:
        self._check()
        self._link.post(on_started)
        while order := self._next_order():
            if order.scope.namespace != self._scope.namespace:
                self._named_at = -inf
            self._scope = order.scope
            if order.on_confirmed:
                self._resets.append((order.scope, order.on_confirmed))
            # A call to storage that is down can take a whole timeout, and orders must not pile up behind those.
            if self._orders.empty():
                self._check()
        if not self._link.health.is_down:
            self._check()
        self.sweeper.close()

    def _next_order(self) -> _Order | None:
        try:
            return self._orders.get(timeout=POLL_SECONDS)
        except Empty:
            return _Order(self._scope)

    def _check(self) -> None:
        link, has_read = self._link, False
        with link.health.timing("check its storage"):
            if link.health.is_down:
                link.storage.maintain()
            self._sync.read()
            link.health.is_resetting, link.health.is_down, has_read = bool(self._resets), False, True
            self._apply_resets()
            if self._read_epoch() < (known := link.erasures.reset_time(self._scope.namespace)):
                self._renew_epoch(self._scope.namespace, known)
        link.health.is_resetting = bool(self._resets)
        link.health.report()
        if has_read and not link.health.is_down:
            with link.health.counting_failure("record an erasure, and will try again"):
                self._sync.pass_on()
            self._name_model()

    def _name_model(self) -> None:
        """Storage that has lost the epoch may have lost the names, by which `store clear` finds this engine."""
        link, namespace = self._link, self._scope.namespace
        # Only the `store` command reads them, and a write of a block reports the same fault.
        with suppress(Exception):
            is_due = link.runtime.now() > self._named_at + REPEAT_SECONDS
            if self._model_names and (is_due or not (self._has_epoch or link.storage.model(namespace).names)):
                self._named_at = link.runtime.now()
                link.storage.name_model(namespace, self._model_names)

    def _apply_resets(self) -> None:
        while self._resets:
            (namespace, reset_time), on_confirmed = self._resets[0]
            # Another engine's clock may be ahead of ours.
            stored = reset_time_of(self._link.storage.find_epoch(namespace))
            reset_time = stored + 1 if stored > reset_time else reset_time
            self._link.erasures.add(Erasures({row_of_model(namespace): reset_time}))
            self._renew_epoch(namespace, reset_time)
            self._resets.popleft()
            self._link.post(on_confirmed)

    def _read_epoch(self) -> int:
        """Returns its reset's time. An engine of 0.1.0 records a reset only there."""
        link, namespace = self._link, self._scope.namespace
        epoch = link.storage.find_epoch(namespace)
        self._has_epoch = epoch is not None
        if (stored := reset_time_of(epoch)) > link.erasures.reset_time(namespace):
            link.erasures.add(Erasures({row_of_model(namespace): stored}))
        return stored

    def _renew_epoch(self, namespace: bytes, reset_time: int) -> None:
        self._link.storage.renew_epoch(namespace, reset_time)
        self.sweeper.sweep()
