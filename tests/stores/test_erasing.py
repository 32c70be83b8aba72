"""`store stats` and `store clear`, on a disk and in a store, beside tiers that run."""

import json
import os
import signal
import subprocess
import sys
import time
from datetime import datetime
from typing import NamedTuple

import pytest

from rigs import servers
from rigs.waiting import wait_until
from tests.ut.kv_offload.support import NAMESPACE, Engine, Gated, chain, identity, payload, reads_back
from vllm_ascend_cache.storage import known_erasures
from vllm_ascend_cache.storage.disk.store import DiskStore
from vllm_ascend_cache.storage.tags import Tag, tenant_of
from vllm_ascend_cache.storage.valkey.store import ValkeyStore
from vllm_ascend_cache.tools.main import main

ENTRY, DAY = 8192, 86400
OTHER = bytes(reversed(NAMESPACE))
SALTS = ("Ann's sälz", "-bob\n", None)


class Place(NamedTuple):
    address: str
    server: servers.Valkey | None

    def open(self, directory=None):
        return ValkeyStore(self.address, 5, 30 * DAY) if self.server else DiskStore(directory)


@pytest.fixture(autouse=True)
def short_wait(monkeypatch):
    monkeypatch.setattr(known_erasures, "TRUSTED_SECONDS", 0.1)


@pytest.fixture(params=["disk", "store"])
def place(request, tmp_path):
    if request.param == "disk":
        yield Place(str(tmp_path), None)
    else:
        with servers.Valkey(tmp_path) as server:
            yield Place(server.url, server)


@pytest.fixture
def store(place, tmp_path):
    store = place.open(tmp_path)
    store.maintain()
    return store


@pytest.fixture
def command(place, capsys):
    def run(action, *options):
        status = main(["store", action, place.address, "--json", *options])
        out, err = capsys.readouterr()
        return json.loads(out) if status == 0 else (status, err)

    return run


def put(store, label, count, salt=None, namespace=NAMESPACE, is_tagged=True):
    names = [identity(f"{label} {number}", store.epoch(namespace), namespace) for number in range(count)]
    for name in names:
        store.write(name, payload(name), store.erasures().tag_for(tenant_of(salt)) if is_tagged else None)
    return names


def num_left(store, *groups):
    return [sum(reads_back(store, name) for name in names) for names in groups]


def removed(count, **more):
    return {"entries": count, "bytes": count * ENTRY, **more}


def test_stats_lists_each_namespace_with_its_model(store, command, place, capsys):
    store.name_model(NAMESPACE, ["/models/qwen", "qwen"])
    store.name_model(NAMESPACE, ["qwen", "[b]chat\x1b"])
    put(store, "old", 2)
    store.renew_epoch(NAMESPACE)
    put(store, "new", 3)
    put(store, "released", 1, namespace=OTHER, is_tagged=False)
    report = command("stats")
    assert all(
        abs(datetime.fromisoformat(one.pop("last_used")).timestamp() - time.time()) < 60 for one in report["namespaces"]
    )
    names = ["/models/qwen", "qwen", "[b]chat\x1b"]
    assert report == removed(6) | {
        "namespaces": [
            removed(5, namespace=NAMESPACE.hex(), models=names, stale_entries=2, untagged_entries=0),
            removed(1, namespace=OTHER.hex(), models=[], stale_entries=0, untagged_entries=1),
        ]
    }
    assert main(["store", "stats", place.address]) == 0
    assert r"/models/qwen, qwen, '[b]chat\x1b'" in capsys.readouterr().out


def test_a_salt_is_erased_for_every_model_and_untagged_entries_are_counted(store, command):
    groups = [put(store, salt, 2, salt) + put(store, salt, 1, salt, OTHER) for salt in SALTS]
    groups.append(put(store, "released", 4, is_tagged=False))
    assert command("clear", "--salt", SALTS[0], "--dry-run") == removed(3, unattributed=4, dry_run=True)
    assert num_left(store, *groups) == [3, 3, 3, 4] and not store.erasures().times
    assert command("clear", "--salt", SALTS[0]) == removed(3, unattributed=4)
    assert num_left(store, *groups) == [0, 3, 3, 4] and store.erasures().covers(Tag(tenant_of(SALTS[0])))
    again = put(store, "again", 1, SALTS[0])
    assert command("clear", "--stale") == removed(0)
    assert command("clear", "--salt", SALTS[0], f"--salt={SALTS[1]}") == removed(4, unattributed=4)
    assert command("clear", "--untagged") == removed(4)
    assert num_left(store, *groups, again) == [0, 0, 3, 0, 0]
    assert command("verify") == {"entries": 3, "damaged": []}


def test_a_salt_is_nowhere_in_the_clear(tmp_path):
    (store := DiskStore(tmp_path)).maintain()
    put(store, "kept", 1, "first-secret")
    assert main(["store", "clear", str(tmp_path), "--salt", "second-secret"]) == 0
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(files) > 3 and not any(b"secret" in os.fsencode(path.name) + path.read_bytes() for path in files)


@pytest.mark.parametrize("name", ["qwen", "/models/qwen/", NAMESPACE.hex()[:12].upper()])
def test_a_model_is_erased_by_any_of_its_names(store, command, name):
    store.name_model(NAMESPACE, ["/models/qwen", "qwen"])
    groups = [put(store, "a", 2), put(store, "b", 1, is_tagged=False), put(store, "c", 3, None, OTHER)]
    epoch = store.epoch(OTHER)
    status, message = command("clear", "--model", "qwe")
    assert status == 2 and f"There are: /models/qwen, {OTHER.hex()[:12]}, qwen" in message
    assert command("clear", "--model", name) == removed(3)
    assert num_left(store, *groups) == [0, 0, 3] and store.epoch(OTHER) == epoch


def test_old_entries_are_those_not_used_of_late(store, command, place, monkeypatch):
    store.name_model(NAMESPACE, ["qwen"])
    now = time.time
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now() - 8 * DAY)
        groups = [put(store, "used", 2), put(store, "unused", 3), put(store, "salted", 1, "s")]
        store.prioritize(groups[1], 100, 1000)
    for key in place.server.blocks() if place.server else ():
        place.server.client.expire(key, 22 * DAY)
    store.refresh(groups[0])
    assert command("clear", "--older-than", "9d") == removed(0)
    assert command("clear", "--older-than", "1w", "--salt", "s") == removed(1, unattributed=0)
    assert command("clear", "--older-than", "7d") == removed(3)
    assert num_left(store, *groups) == [2, 0, 0] and not store.erasures().times


def test_stale_entries_are_those_of_past_epochs(store, command):
    old, other = put(store, "old", 2), put(store, "other", 1, None, OTHER)
    store.renew_epoch(NAMESPACE)
    new = put(store, "new", 3)
    assert command("clear", "--stale") == removed(2)
    assert num_left(store, old, other, new) == [0, 1, 3]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--salt", ""], "it is empty"),
        (["--model", ""], "it is empty"),
        (["--older-than", "7"], "units"),
        (["--older-than=-1d"], "units"),
        (["--salt", "s", "--model", "m"], "every model"),
        (["--salt", "s", "--untagged"], "no known salt"),
    ],
)
def test_unclear_options_remove_nothing(tmp_path, capsys, options, cause):
    (store := DiskStore(tmp_path)).maintain()
    names = put(store, "a", 1, "s")
    with pytest.raises(SystemExit) as raised:
        sys.exit(main(["store", "clear", str(tmp_path), *options]))
    assert raised.value.code == 2 and cause in capsys.readouterr().err and num_left(store, names) == [1]


def test_a_full_store_is_erased_too(tmp_path, capsys):
    with servers.Valkey(tmp_path, "--maxmemory-policy", "noeviction") as server:
        store = ValkeyStore(server.url, 5, 600)
        erased, kept = put(store, "a", 200, "s"), put(store, "b", 1)
        server.client.config_set("maxmemory", server.client.info()["used_memory"] - 200_000)
        assert main(["store", "clear", server.url, "--salt", "s", "--json"]) == 0
        assert json.loads(capsys.readouterr().out) == removed(200, unattributed=0)
        assert num_left(store, erased, kept) == [0, 1] and store.erasures().covers(Tag(tenant_of("s")))


def test_an_erasure_that_is_killed_half_way_leaves_a_store_that_verifies(store, command, place):
    erased, kept = put(store, "a", 600, "s"), put(store, "b", 20)
    script = f"""
import os, signal, sys
from vllm_ascend_cache.tools.main import main
from {type(store).__module__} import {type(store).__name__} as Store

def remove(store, names, real=Store.remove, count=[0]):
    count[0] += len(names)
    os.kill(os.getpid(), signal.SIGKILL) if count[0] > 300 else real(store, names)

Store.remove = remove
main(sys.argv[1:])
"""
    arguments = [sys.executable, "-c", script, "store", "clear", place.address, "--salt", "s"]
    assert subprocess.run(arguments, check=False).returncode == -signal.SIGKILL
    left, num_kept = num_left(store, erased, kept)
    assert 300 <= left < 600 and num_kept == 20 and command("verify") == {"entries": left + 20, "damaged": []}
    assert command("clear", "--stale") == removed(left)


@pytest.mark.parametrize("options", [[], ["--salt", "s"]], ids=["everything", "salt"])
def test_a_write_that_the_sweep_has_passed_is_taken_back(store, command, options):
    gated = Gated(store, "write")
    with Engine(8, disk=gated) as engine:
        engine.serve(chain("a", 4), tag=Tag(tenant_of("s")))
        wait_until(lambda: "write" in gated.calls)
        assert command("clear", *options)["entries"] == 0
        gated.gate.set()
        wait_until(lambda: not engine.tiers.is_writing)
    assert gated.calls.count("write") == 1 and store.usage() == (0, 0)


def test_a_plain_clear_empties_the_host_tier_of_a_running_engine(store, command):
    with Engine(8, disk=store) as engine:
        engine.serve(hashes := chain("a", 4))
        engine.settle()
        assert engine.serve(hashes) == 4 and command("clear") == removed(4)
        engine.step_until(lambda: not len(engine.tiers.host))
        assert engine.serve(hashes) == 0


def test_an_external_reset_removes_the_bytes_of_its_model(store):
    other = put(store, "other", 2, None, OTHER)
    with Engine(8, disk=store) as engine:
        engine.serve(chain("a", 4))
        engine.settle()
        assert store.usage().num_entries == 6 and engine.tiers.reset()
        wait_until(lambda: store.usage().num_entries == 2)
    assert num_left(store, other) == [2]


@pytest.mark.parametrize("place", ["store"], indirect=True)
def test_an_idle_engine_carries_an_erasure_to_its_other_tier(store, command, tmp_path):
    (second := DiskStore(tmp_path / "second")).maintain()
    with Engine(8, disk=second, store=store) as engine:
        for salt in ("s", "t"):
            engine.serve(chain(salt, 3), tag=Tag(tenant_of(salt)))
        engine.settle()
        assert second.usage().num_entries == 6 and command("clear", "--salt", "s")["entries"] == 3
        wait_until(lambda: second.usage().num_entries == 3)
    assert second.erasures().times == store.erasures().times
