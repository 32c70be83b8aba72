"""Keeps one tier's storage and this engine in agreement about resets and erasures, and notices its return."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from queue import Empty, SimpleQueue
from typing import NamedTuple

from vllm_ascend_cache.kv_offload.io.link import Completion, Scope, StorageLink
from vllm_ascend_cache.kv_offload.io.sweeper import Sweeper
from vllm_ascend_cache.storage.epochs import reset_time_of
from vllm_ascend_cache.storage.erasures import Erasures

POLL_SECONDS = 0.25
# For writes that storage may refuse for as long as it is full or read-only.
_REPEAT_SECONDS = 10


class _Order(NamedTuple):
    scope: Scope
    # Only for a reset that this engine was asked for.
    on_confirmed: Completion | None = None


class Monitor:
    """The latest reset wins. If the storage shows a later one, the engine is told; if an earlier one, it is reset."""

    def __init__(
        self,
        link: StorageLink,
        scope: Scope,
        model_names: list[str],
        on_started: Completion,
        on_reset_seen: Callable[[Scope], None],
    ) -> None:
        self._link = link
        self._scope = scope
        self._model_names = model_names
        self._named_at = self._refused_at = -inf
        # What the storage has, and what the engine knew when the storage last had all of that.
        self._stored = self._passed_on = Erasures()
        self._sweeper = Sweeper(link)
        self._on_started = on_started
        self._on_reset_seen = on_reset_seen
        self._orders: SimpleQueue[_Order | None] = link.runtime.new_queue()
        self._resets: deque[tuple[Scope, Completion]] = deque()
        link.runtime.start_thread(f"kv-{link.name}-monitor", self._run)

    def follow(self, scope: Scope) -> None:
        self._orders.put(_Order(scope))

    def reset(self, scope: Scope, on_confirmed: Completion) -> None:
        """It is tried again for as long as it takes."""
        self._orders.put(_Order(scope, on_confirmed))

    def close(self) -> None:
        self._sweeper.close()
        self._orders.put(None)

    def _run(self) -> None:
        self._check()
        self._link.post(self._on_started)
        while True:
            try:
                order = self._orders.get(timeout=POLL_SECONDS)
            except Empty:
                order = _Order(self._scope)
            if order is None:
                return
            if order.scope.namespace != self._scope.namespace:
                self._named_at = -inf
            self._scope = order.scope
            if order.on_confirmed:
                self._resets.append((order.scope, order.on_confirmed))
            # A call to storage that is down can take a whole timeout, and orders must not pile up behind those.
            if self._orders.empty():
                self._check()

    def _check(self) -> None:
        link = self._link
        with link.health.timing("check its storage"):
            if link.health.is_down:
                link.storage.maintain()
            self._apply_resets()
            self._read_erasures()
            self._compare_reset_times()
            link.health.is_down = False
        link.health.is_resetting = bool(self._resets)
        link.health.report()
        if not link.health.is_down:
            self._pass_on_erasures()
            self._name_model()

    def _read_erasures(self) -> None:
        if (stored := self._link.storage.erasures()) is not self._stored:
            self._link.erasures.add(stored)
            self._stored = self._passed_on = stored

    def _pass_on_erasures(self) -> None:
        """Those that came through another tier, or that the storage has lost."""
        link, known = self._link, self._link.erasures.latest
        if known is self._passed_on or link.runtime.now() < self._refused_at + _REPEAT_SECONDS:
            return
        with link.health.counting_failure("record an erasure"):
            if self._stored.merged_with(known) is not self._stored:
                link.storage.add_erasures(known)
                self._sweeper.sweep()
            self._passed_on = known
        if known is not self._passed_on:
            self._refused_at = link.runtime.now()

    def _name_model(self) -> None:
        if self._model_names and (now := self._link.runtime.now()) > self._named_at + _REPEAT_SECONDS:
            self._named_at = now
            # Only the `store` command reads it, and a write of a block reports the same fault.
            with suppress(Exception):
                self._link.storage.name_model(self._scope.namespace, self._model_names)

    def _apply_resets(self) -> None:
        while self._resets:
            (namespace, reset_time), on_confirmed = self._resets[0]
            # Another engine's clock may be ahead of ours.
            self._link.storage.renew_epoch(namespace, max(reset_time, self._reset_time(namespace) + 1))
            self._resets.popleft()
            self._sweeper.sweep()
            self._link.post(on_confirmed)

    def _compare_reset_times(self) -> None:
        namespace, known = self._scope
        stored = self._reset_time(namespace)
        if stored < known:
            self._link.storage.renew_epoch(namespace, known)
            self._sweeper.sweep()
        elif stored > known:
            self._scope = Scope(namespace, stored)
            self._link.post(partial(self._on_reset_seen, self._scope))

    def _reset_time(self, namespace: bytes) -> int:
        return reset_time_of(self._link.storage.find_epoch(namespace))
