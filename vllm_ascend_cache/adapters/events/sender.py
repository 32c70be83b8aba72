"""Sends events through the publisher that `--kv-events-config` has set up."""

import time
from collections.abc import Callable, Iterable

import msgspec
import zmq
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import (
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    EventPublisher,
    KVEventBatch,
    ZmqEventPublisher,
)

from vllm_ascend_cache import settings
from vllm_ascend_cache.adapters.events.replay_buffer import Origin, ReplayBuffer
from vllm_ascend_cache.kv_offload.scheduler.manager import TierManager
from vllm_ascend_cache.storage.tags import Tag
from vllm_ascend_cache.upstream import compat, patches

Event = BlockStored | BlockRemoved | AllBlocksCleared

# vllm-router drops a message of more than 4,096 events or 16 MiB, and with it all that it knows of the engine.
_MAX_EVENTS = 4096
_MAX_TOKENS = 1 << 20
_SECONDS_PER_CHECK = 0.1


class EventSender:
    def __init__(self, publisher: EventPublisher, config: KVEventsConfig, is_for_router: bool) -> None:
        self._publisher = publisher
        self._needs_maps = is_for_router and compat.is_before("0.30")
        self._monitor: zmq.Socket | None = None
        self._has_published = self._has_connection = False
        self._next_check = 0.0
        self._num_to_replay = config.buffer_steps if config.replay_endpoint else 0
        self._before_publishing: Callable[[list[Tag | None]], None] = lambda tags: None
        if isinstance(publisher, ZmqEventPublisher):
            # Its thread leaves the socket alone until there is an event. Each data-parallel engine has its own port.
            socket, endpoint = publisher._pub, publisher._endpoint
            assert socket is not None and endpoint is not None
            self._monitor = socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED)
            if settings.current().event_bind and endpoint.startswith("tcp://") and not _is_bound(config.endpoint):
                _bind_instead(socket, endpoint)

    def follow_erasures(self, tiers: TierManager) -> None:
        if isinstance(self._publisher, ZmqEventPublisher):
            buffer = ReplayBuffer(self._num_to_replay, tiers.erasures)
            patches.replace(self._publisher, "_buffer", buffer)
            self._before_publishing = lambda tags: buffer.expect(Origin(*tiers.scope, tags))

    def has_new_subscriber(self) -> bool:
        """One that has missed events. A connection is reported one check late, by when its subscription has come."""
        if self._monitor is None or (now := time.monotonic()) < self._next_check:
            return False
        self._next_check = now + _SECONDS_PER_CHECK
        has_subscriber, self._has_connection = self._has_connection, False
        while self._monitor.poll(0):
            self._monitor.recv_multipart()
            self._has_connection = self._has_published
        return has_subscriber

    def send(self, events: Iterable[tuple[Event, Tag | None]]) -> None:
        """Each comes with the tag of the tokens that it holds."""
        batch: list[tuple[Event, Tag | None]] = []
        num_tokens = 0
        for event, tag in events:
            batch.append((event, tag))
            num_tokens += len(event.token_ids) if isinstance(event, BlockStored) else 0
            if len(batch) == _MAX_EVENTS or num_tokens >= _MAX_TOKENS:
                self._send_batch(batch)
                batch, num_tokens = [], 0
        if batch:
            self._send_batch(batch)

    def close(self) -> None:
        if self._monitor is not None:
            self._monitor.close(linger=0)

    def _send_batch(self, batch: list[tuple[Event, Tag | None]]) -> None:
        events = [event for event, _ in batch]
        self._before_publishing([tag for _, tag in batch])
        if self._needs_maps:
            events = [{"type": type(event).__name__, **msgspec.structs.asdict(event)} for event in events]  # type: ignore[misc]
        self._has_published = True
        self._publisher.publish(KVEventBatch(ts=time.time(), events=events))


def _is_bound(endpoint: str) -> bool:
    return "*" in endpoint or "::" in endpoint


def _bind_instead(socket: zmq.Socket, endpoint: str) -> None:
    """vLLM connects to an endpoint that names a host, and listens only on all addresses at once."""
    socket.disconnect(endpoint)
    try:
        socket.bind(endpoint)
    except zmq.ZMQError as error:
        raise settings.SettingError(
            f"{settings.variable('event_bind')}=1 cannot listen on {endpoint} for KV events: {error.strerror}."
        ) from None
