"""A tier below the host, as the scheduler sees it."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from vllm_ascend_cache.kv_events.ledger import StorageClaims
from vllm_ascend_cache.kv_offload.io.link import Scope, StorageLink
from vllm_ascend_cache.kv_offload.io.monitor import Monitor
from vllm_ascend_cache.kv_offload.io.readers import Lookup, Readers
from vllm_ascend_cache.kv_offload.io.write_back import WriteJob, Writer
from vllm_ascend_cache.kv_offload.layout import Key
from vllm_ascend_cache.kv_offload.scheduler.host import HostBlock, HostTier
from vllm_ascend_cache.storage.erasures import Erasures
from vllm_ascend_cache.storage.tags import Tag


class SecondaryTier:
    """Its storage may be slow, full or gone, so every method only queues a job for the tier's own threads."""

    def __init__(
        self,
        link: StorageLink,
        host: HostTier,
        scope: Scope,
        model_names: list[str],
        write_rate: float | None,
        claims: StorageClaims | None,
    ) -> None:
        self.name = link.name
        self.metrics = link.metrics
        self.health = link.health
        self.storage = link.storage
        self.num_reads = 0
        self.num_pending_resets = 0
        # The storage has been asked for its last reset, and has answered or failed.
        self.has_started = False
        # After `close`: its writer, and its monitor with any sweep, have ended.
        self.has_written = self.has_swept = False
        self._host = host
        self._scope = scope
        self._claims = claims
        self._monitor = Monitor(link, scope, model_names)
        self._readers = Readers(link)
        self.writer = Writer(link, write_rate, self._written)

    @property
    def is_usable(self) -> bool:
        return not self.num_pending_resets and self.health.is_usable

    @property
    def is_writing(self) -> bool:
        return not self.writer.is_idle

    def start(self) -> None:
        self._monitor.start(self._started, self._swept)

    def find(self, keys: Sequence[Key]) -> Lookup:
        return self._readers.find(self._scope, keys)

    def read(self, block: HostBlock) -> None:
        """Fill a block that the host has just added."""
        self._claim([block])
        self._readers.read(self._scope, block.lease_for(self.name), partial(self._has_read, block))

    def write(self, keys: Sequence[Key], is_new: bool, tag: Tag | None, priority: tuple[int, float]) -> None:
        blocks = [block for block in map(self._host.get, keys) if block and block.is_ready]
        leases = {block.key: block.lease_for(self.name) for block in blocks}
        # Now, since an idle engine would not take the completion.
        self._claim(blocks if self.is_usable else ())
        on_missing = self.found_missing if self._claims else None
        self.writer.submit(WriteJob(self._scope, keys, leases, is_new, on_missing, tag, priority))

    def found_missing(self, keys: Iterable[Key]) -> None:
        if self._claims:
            self._claims.remove(keys)

    def erase(self, erasures: Erasures) -> Iterator[None]:
        return self._claims.erase(erasures) if self._claims else iter(())

    def follow(self, scope: Scope) -> None:
        self._enter(scope)
        self._monitor.follow(scope)

    def reset(self, scope: Scope) -> None:
        """The tier is not read until its storage has confirmed this."""
        self._enter(scope)
        self.num_pending_resets += 1
        self._monitor.reset(scope, self._reset_confirmed)

    def close(self) -> None:
        self._monitor.close()
        self._readers.close()
        self.writer.close()

    def abandon(self) -> None:
        """After `close`, once the time is up. The next engine to start ends an unfinished sweep."""
        self._monitor.sweeper.cancel()
        if self.has_written and self.has_swept:
            self.storage.close()

    def _enter(self, scope: Scope) -> None:
        self._scope = scope
        if self._claims:
            self._claims.forget_all()

    def _claim(self, blocks: Iterable[HostBlock]) -> None:
        if self._claims:
            for block in blocks:
                if block.label:
                    self._claims.add(block.key, block.label)

    # Completions.

    def _has_read(self, block: HostBlock, success: bool) -> None:
        self.num_reads += success
        self._host.filled(block, success)
        if not success:
            self.found_missing([block.key])

    def _started(self) -> None:
        self.has_started = True

    def _reset_confirmed(self) -> None:
        self.num_pending_resets -= 1

    def _written(self) -> None:
        self.has_written = True

    def _swept(self) -> None:
        self.has_swept = True
