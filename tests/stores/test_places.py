"""`store clear` over several tiers at once, and a store that fails or forgets."""

import base64
import json
import sys
import threading
import zlib
from pathlib import Path

import pytest

from rigs import servers
from rigs.waiting import wait_until
from tests.stores.test_erasing import num_left, put, removed, short_wait  # noqa: F401
from tests.ut.kv_offload.support import NAMESPACE, Engine, chain, identity, reads_back
from vllm_ascend_cache.storage import known_erasures
from vllm_ascend_cache.storage.disk.store import DiskStore
from vllm_ascend_cache.storage.erasure_watch import ErasureWatch
from vllm_ascend_cache.storage.tags import Tag, tenant_of
from vllm_ascend_cache.storage.valkey.store import ValkeyStore
from vllm_ascend_cache.tools.main import main

ERASED = Tag(tenant_of("s"))
PASSWORD = "made-up-hunter2"


@pytest.fixture
def server(tmp_path):
    with servers.Valkey(tmp_path / "valkey") as server:
        yield server


@pytest.fixture
def tiers(server, tmp_path):
    """By address."""
    tiers = {str(tmp_path / name): DiskStore(tmp_path / name) for name in ("disk", "media")}
    return tiers | {f"{server.url}/0": ValkeyStore(server.url, 5, 600)}


@pytest.mark.parametrize("is_named", [True, False])
def test_every_place_is_erased_at_one_time_and_listed(tiers, is_named, monkeypatch, capsys):
    groups = {tier: (put(tier, "a", 2, "s"), put(tier, "b", 1, "t")) for tier in tiers.values()}
    for name, address in zip(("DISK_DIR", "PROCESSOR_DIR", "STORE_URL"), () if is_named else tiers, strict=False):
        monkeypatch.setenv(f"VLLM_ASCEND_CACHE_{name}", address)
    arguments = ["store", "clear", *(tiers if is_named else ()), "--salt", "s"]
    assert main([*arguments, "--dry-run"]) == 0
    text = capsys.readouterr().out
    assert all(f"{address}: 2 entries" in text for address in tiers)
    assert main([*arguments, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert {one.pop("place"): one for one in report.pop("places")} == dict.fromkeys(tiers, removed(2))
    assert report == removed(6, unattributed=0)
    assert [num_left(tier, *names) for tier, names in groups.items()] == [[0, 1]] * 3
    assert len({tier.erasures().tag_for(ERASED.tenant) for tier in groups} - {ERASED}) == 1


def test_a_place_that_is_down_fails_the_command_and_the_others_are_erased(tiers, server, capsys):
    (disk_address, disk), _, (url, _) = tiers.items()
    names = put(disk, "a", 2, "s")
    server.kill()
    assert main(["store", "clear", url, disk_address, "--salt", "s"]) == 2
    assert f"{url} is not cleared" in capsys.readouterr().err
    assert num_left(disk, names) == [0]


def test_a_mistyped_place_removes_nothing(tmp_path, capsys):
    names = put(disk := DiskStore(tmp_path), "a", 2)
    assert main(["store", "clear", str(tmp_path), str(tmp_path / "typo")]) == 2
    assert "holds no KV store" in capsys.readouterr().err
    assert num_left(disk, names) == [2]


@pytest.mark.parametrize(("absent", "status"), [("PROCESSOR_DIR", 0), ("DISK_DIR", 2)])
def test_only_the_processor_directory_may_be_unused(tmp_path, monkeypatch, absent, status):
    names = put(disk := DiskStore(tmp_path), "a", 2)
    for name in ("DISK_DIR", "PROCESSOR_DIR"):
        monkeypatch.setenv(f"VLLM_ASCEND_CACHE_{name}", str(tmp_path / "none" if name == absent else tmp_path))
    assert main(["store", "clear"]) == status
    assert num_left(disk, names) == [0]


def test_a_model_that_one_place_knows_is_erased_in_all(tiers):
    (disk_address, disk), _, (url, store) = tiers.items()
    disk.name_model(NAMESPACE, ["qwen"])
    assert main(["store", "clear", disk_address, url, "--model", "qwen"]) == 0
    assert store.erasures().reset_time(NAMESPACE) == disk.erasures().reset_time(NAMESPACE) > 0


@pytest.mark.parametrize("json_flag", [[], ["--json"]])
def test_clearing_by_age_says_that_it_is_no_erasure(tmp_path, capsys, json_flag):
    put(DiskStore(tmp_path), "a", 1, "s")
    assert main(["store", "clear", str(tmp_path), "--salt", "s", "--older-than", "0s", *json_flag]) == 0
    assert "engines still hit" in capsys.readouterr()[len(json_flag)]


@pytest.mark.parametrize(
    "arguments",
    [
        ["stats", f"valkey:/:{PASSWORD}@127.0.0.1:1"],
        ["clear", f"{PASSWORD}@127.0.0.1:1"],
        ["clear", "valkey://127.0.0.1:PORT", "--model", f"redis://:{PASSWORD}@127.0.0.1"],
        ["clear", f"valkey://:{PASSWORD}@127.0.0.1:PORT"],
        ["stats", f"valkey://:{PASSWORD}/x@127.0.0.1:PORT"],
        ["stats", ".", f"valkey://:{PASSWORD}@127.0.0.1:PORT"],
        ["clear", f"--url=valkeys://127.0.0.1:PORT?ssl_password={PASSWORD}"],
        ["clear", f"--older-than=valkey://:{PASSWORD}\\@127.0.0.1:PORT"],
        [f"valkey://:{PASSWORD}@127.0.0.1:PORT"],
    ],
)
def test_no_error_prints_the_password(arguments, server, capsys):
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(["store", *(one.replace("PORT", str(server.port)) for one in arguments)]))
    out, err = capsys.readouterr()
    assert err
    assert PASSWORD not in out + err


def test_clearing_a_store_that_was_just_flushed_erases_the_engines_copies(tiers, server):
    disk, _, store = tiers.values()
    with Engine(8, disk=disk, store=store) as engine:
        engine.serve(hashes := chain("a", 4))
        engine.settle()
        assert engine.serve(hashes) == 4
        server.client.flushall()
        assert main(["store", "clear", server.url]) == 0
        wait_until(lambda: not disk.usage().num_entries)
        assert engine.serve(hashes) == 0


def test_the_command_writes_an_erasure_again_that_a_flush_overtakes(tiers, server, monkeypatch):
    *_, store = tiers.values()
    monkeypatch.setattr(known_erasures, "TRUSTED_SECONDS", 1)
    (command := threading.Thread(target=main, args=[["store", "clear", server.url, "--salt", "s"]])).start()
    wait_until(lambda: store.erasures().covers(ERASED))
    server.client.flushall()
    command.join()
    assert store.erasures().covers(ERASED)


def test_a_watch_carries_an_erasure_to_the_other_places(tiers, request):
    disk, media, store = tiers.values()
    names = put(media, "a", 2, "s"), put(media, "b", 1, "t")
    watch = ErasureWatch({"disk": disk, "store": store, "processor": media})
    request.addfinalizer(watch.close)
    watch.wait(10)
    assert main(["store", "clear", list(tiers)[-1], "--salt", "s"]) == 0
    wait_until(lambda: num_left(media, *names) == [0, 1] and disk.erasures().covers(ERASED))


def test_a_store_of_the_last_release_is_trusted_and_its_erasures_hold(tiers, server):
    """456a1eb wrote the fixture: a reset, three tenants, an erasure that was not swept, and one later entry."""
    keys = json.loads((Path(__file__).parents[1] / "ut" / "fixtures" / "store-v1-tags.json").read_text())

    def unpacked(text):
        return zlib.decompress(base64.b64decode(text))

    for key, value in keys.items():
        if isinstance(value, dict):
            server.client.hset(key, mapping={field: unpacked(text) for field, text in value.items()})
        else:
            server.client.set(key, unpacked(value))
    disk, _, store = tiers.values()
    with Engine(8, disk=disk, store=store) as engine:
        assert engine.tiers.scope.reset_time == 1_790_000_000_000
        assert engine.tiers.erasures.latest.tag_for(tenant_of("sälz")).erased_at == 1_795_000_000_000
        assert engine.tiers.erasures.latest.tag_for(tenant_of("other")).erased_at == 0
    assert store.models() == {NAMESPACE: ["Qwen/Qwen3-8B"]}
    assert main(["store", "clear", server.url, "--stale"]) == 0
    names = [identity(number, store.epoch(NAMESPACE)) for number in range(4)]
    assert [reads_back(store, name, 64, 16) for name in names] == [True, True, False, True]
