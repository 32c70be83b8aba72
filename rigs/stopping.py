"""Stopping an engine whose disk has not taken its blocks yet."""

import fcntl
import re
from contextlib import contextmanager

import httpx
import psutil

from rigs.waiting import wait_until

WRITING = "KV tier 'disk' at shutdown: writing"


@contextmanager
def stalled(directory):
    """Meanwhile no block reaches this disk tier, since every write takes its lock."""
    wait_until(lambda: any(directory.glob("*/lock")))
    with next(directory.glob("*/lock")).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def accounts(log):
    """What engines have logged of their disk tier: blocks saved, blocks lost, and the seconds allowed."""
    pattern = r"'disk' at shutdown: (\d+) queued block\(s\) saved and (\d+) lost, in \S+ s of the (\S+) s allowed"
    return [(int(saved), int(lost), float(seconds)) for saved, lost, seconds in re.findall(pattern, log)]


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def turns_away(server):
    """Whether a router would see that the server is neither healthy nor willing."""
    try:
        health = server.client.get("/health")
        return health.is_server_error and server.post("/v1/completions", prompt=[1], max_tokens=1).is_server_error
    except (httpx.NetworkError, httpx.RemoteProtocolError):
        return True


def listeners(server):
    """The ids of the server's processes that hold its port open."""
    parent, port = psutil.Process(server.pid), server.client.base_url.port
    return [
        process.pid
        for process in (parent, *parent.children(recursive=True))
        if any(one.status == psutil.CONN_LISTEN and one.laddr.port == port for one in process.net_connections())
    ]
