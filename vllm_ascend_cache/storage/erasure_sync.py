"""Keeps one tier's record of erasures, and what a process knows, in agreement."""

from collections.abc import Callable
from contextlib import suppress
from math import inf

from vllm_ascend_cache.common.log import logger
from vllm_ascend_cache.storage import erasing
from vllm_ascend_cache.storage.base import StorageBackend
from vllm_ascend_cache.storage.erasures import EVERY_SALT, Erasures, row_of_new_mark
from vllm_ascend_cache.storage.known_erasures import STORE, TRUSTED_SECONDS, KnownErasures

# For what storage may refuse for as long as it is full or read-only.
REPEAT_SECONDS = 10


class ErasureSync:
    """One thread calls `read` and then `pass_on`, again and again. Another calls `sweep` after `request_sweep`."""

    def __init__(
        self,
        name: str,
        storage: StorageBackend,
        known: KnownErasures,
        unix_time: Callable[[], float],
        request_sweep: Callable[[], None],
    ) -> None:
        self._name, self._storage, self._known = name, storage, known
        self._unix_time = unix_time
        self._request_sweep = request_sweep
        self._stored = Erasures()
        # What the process knew when the storage last had all of it, and when a sweep was last requested.
        self._passed_on: Erasures | None = None
        self._swept_for: Erasures | None = None
        self._was_whole = True
        self._record_again_at = -inf
        self._sweep_again_at = inf
        self._num_failed_sweeps = 0

    def read(self) -> None:
        known, name = self._known, self._name
        # A store is judged by the marks that the other tiers hold, so those must have been read.
        can_judge = name != STORE or all(at > -inf for tier, at in known.read_at.items() if tier != name)
        asked_at, marks = known.now(), known.latest.marks
        if (stored := self._storage.erasures()) is not self._stored:
            known.add(stored)
            self._stored, self._passed_on, self._swept_for = stored, None, None
        if not can_judge:
            return
        if known.read_at[name] == -inf and self._storage.due_sweep():
            self._request_sweep()
        is_whole = not stored.is_damaged and (name != STORE or marks <= stored.marks)
        has_watched = known.now() - known.read_at[name] <= TRUSTED_SECONDS
        # What it lacked before the gap may since have come from a write of ours that was held up.
        if not (has_watched or (is_whole and self._was_whole)):
            self._doubt_every_salt()
        # A store that takes no mark could lose its record unnoticed.
        self._was_whole, known.read_at[name] = is_whole and (name != STORE or bool(stored.marks)), asked_at

    def pass_on(self) -> None:
        """Give the storage what came through another tier, or what it has lost. Call only after a `read` has ended."""
        known, now = self._known.latest, self._known.now()
        if now >= self._sweep_again_at:
            self._sweep_again_at = inf
            self._request_sweep()
        if known is self._passed_on or self._known.read_at[self._name] == -inf:
            return
        if known is not self._swept_for or now >= self._record_again_at:
            self._record(known)

    def sweep(self, is_cancelled: Callable[[], bool]) -> None:
        """Remove the bytes of all that is known to be erased, whether or not the storage could record that."""
        try:
            erasing.sweep(self._storage, self._known.latest, is_cancelled)
        except Exception:
            self._sweep_again_at = self._known.now() + REPEAT_SECONDS * 2**self._num_failed_sweeps
            self._num_failed_sweeps += 1
            raise
        self._record_again_at, self._num_failed_sweeps = -inf, 0

    def _record(self, known: Erasures) -> None:
        # Only the news. If the record is lost just now, a write of all of it would hide that.
        news = known.beyond(self._stored)
        if is_first_contact := self._name == STORE and not known.marks:
            news = news.merged_with(Erasures({row_of_new_mark(): round(1000 * self._unix_time())}))
        needs_sweep = news.erases_anything and known is not self._swept_for
        self._swept_for, self._record_again_at = known, self._known.now() + REPEAT_SECONDS
        try:
            if needs_sweep:
                with suppress(OSError):
                    self._storage.order_sweep()
            if news.times or self._stored.is_damaged:
                self._storage.add_erasures(news)
                self._known.add(news)
                self._was_whole |= is_first_contact
            self._passed_on, self._record_again_at = known, -inf
        except OSError:
            # A directory that cannot be written takes no mark, and that is no fault.
            if news.erases_anything:
                raise
        finally:
            if needs_sweep:
                self._request_sweep()

    def _doubt_every_salt(self) -> None:
        logger.warning(
            "KV tier %r has lost its record of erasures, unseen. All that was cached with a cache_salt is dropped, "
            "once. A store with persistence keeps the record: see docs/erasing.md.",
            self._name,
        )
        self._known.add(Erasures({EVERY_SALT: self._known.latest.time_after(self._unix_time())}))
