"""The shared store against real servers, with no engine."""

import json
import re
import subprocess
from importlib import metadata
from pathlib import Path
from unittest.mock import ANY

import pytest

from rigs import servers
from rigs.waiting import wait_until
from tests.ut.kv_offload.support import NAMESPACE, Engine, chain, identity, payload, reads_back
from vllm_ascend_cache import settings
from vllm_ascend_cache.kv_offload import tier_specs
from vllm_ascend_cache.storage.disk.store import DiskStore
from vllm_ascend_cache.storage.format import Damaged
from vllm_ascend_cache.storage.valkey.store import PREFIX, ValkeyStore
from vllm_ascend_cache.tools.main import main

A = chain("a", 6)
MIB = 1 << 20
SECRET = "s3cr@t/pw"
IN_URL = "s3cr%40t%2Fpw"


def opened(url, timeout=5, ttl=600):
    return ValkeyStore(url, timeout, ttl)


def engine(url, timeout=5):
    return Engine(40, timeout=timeout, store=opened(url, timeout))


def publish(url, hashes):
    with engine(url) as one:
        one.serve(hashes)


def check(url):
    tier_specs.check(settings.parse({"VLLM_ASCEND_CACHE_STORE_URL": url}))


@pytest.fixture
def server(tmp_path):
    with servers.Valkey(tmp_path) as running:
        yield running


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with servers.cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


def test_a_block_of_20_mb_passes_tight_server_limits(tmp_path):
    limits = ["--proto-max-bulk-len", "1mb", "--client-query-buffer-limit", "8mb"]
    with servers.Valkey(tmp_path, *limits, "--client-output-buffer-limit", "normal", "8mb", "0", "0") as server:
        store = opened(server.url)
        store.write(identity(0), payload(identity(0), 20 * MIB, 2 * MIB))
        assert reads_back(store, identity(0), 20 * MIB, 5 * MIB) and not reads_back(store, identity(1))


def test_every_key_but_the_erasures_expires_and_use_prolongs_it(server):
    publish(server.url, A)
    keys = server.client.keys()
    keys.remove(erasures := b"vllm-ascend-cache:v1:erasures")
    assert server.client.ttl(erasures) == -1
    assert len(keys) == 7 and all(0 < server.client.ttl(key) <= 600 for key in keys)
    for key in keys:
        server.client.expire(key, 50)
    publish(server.url, A)
    assert all(server.client.ttl(key) > 50 for key in keys)


def test_keys_of_format_version_1_are_read(server):
    """Written here field by field, from the files of the disk's fixture."""
    root = DiskStore(Path(__file__).parents[1] / "ut/fixtures/disk-v1").root
    server.client.set(f"vllm-ascend-cache:v1:epoch:{NAMESPACE.hex()}", (root / "epochs" / NAMESPACE.hex()).read_bytes())
    for file in root.glob("blocks/*/*"):
        data = file.read_bytes()
        fields = {"header": data[:4096], "0": data[4096:4100], "1": data[4100:]}
        server.client.hset(f"vllm-ascend-cache:v1:block:{{{file.name}}}", mapping=fields)
    store = opened(server.url)
    assert all(reads_back(store, identity(number, store.epoch(NAMESPACE)), 64, 16) for number in range(2))


def test_the_disk_is_asked_first_and_takes_a_copy_of_what_the_store_gave(server, tmp_path):
    publish(server.url, A)
    disk = DiskStore(tmp_path, MIB)
    for tier in ("store", "disk"):
        with Engine(40, disk=disk, store=opened(server.url)) as one:
            assert one.serve(A) == 6 and one.count(tier, "hits") == 6 * 16


DAMAGE = {
    "changed": lambda client, key: client.hset(key, "1", b"x" * client.hstrlen(key, "1")),
    "short": lambda client, key: client.hdel(key, "1"),
    "holed": lambda client, key: client.hdel(key, "0"),
    "headless": lambda client, key: client.hdel(key, "header"),
    "long": lambda client, key: client.hset(key, "2", b"x"),
    "no hash": lambda client, key: client.set(key, b"text"),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_value_is_removed(server, damage):
    store = opened(server.url)
    store.write(identity(0), payload(identity(0)))
    damage(server.client, *server.blocks())
    with pytest.raises(Damaged):
        reads_back(store, identity(0))
    assert not server.client.keys()


def recovers(one, url, name):
    one.step_until(lambda: one.tiers.secondary[0].is_usable)
    publish(url, hashes := chain(name, 6))
    wait_until(lambda: one.serve(hashes, store=False) == 6)
    wait_until(lambda: one.count("store", "up"))


def test_a_killed_server_is_a_miss_until_it_is_back(server):
    with engine(server.url) as one:
        recovers(one, server.url, "before")
        server.kill()
        assert one.serve(A) == 0 and not one.count("store", "up")
        # The breaker is open, so nobody waits.
        assert one.begin(other := chain("other", 3)).restore(other)
        server.start()
        recovers(one, server.url, "after")


def test_a_frozen_server_costs_one_timeout_in_all(server):
    publish(server.url, A)
    with engine(server.url, timeout=0.5) as one:
        with server.frozen():
            assert one.serve(A, store=False) == 0
            wait_until(lambda: not one.count("store", "up"))
            assert one.begin(A).restore(A) and one.count("store", "timeouts") <= 1
        recovers(one, server.url, "after")


def test_a_full_server_drops_writes_and_is_still_read(server):
    publish(server.url, A)
    server.client.config_set("maxmemory", 1)
    with engine(server.url) as one:
        assert one.serve(chain("new", 4)) == 0
        one.settle()
        assert one.count("store", "dropped_blocks") == 4 and one.serve(A) == 6 and len(server.client.keys()) == 8
        server.client.config_set("maxmemory", 0)
        recovers(one, server.url, "after")


@pytest.mark.parametrize("policy", ["volatile-lru", "allkeys-lru", "allkeys-random"])
def test_a_server_that_evicts_loses_whole_blocks(tmp_path, policy):
    with servers.Valkey(tmp_path, "--maxmemory", "30mb", "--maxmemory-policy", policy) as server:
        store, blocks = opened(server.url), [identity(number) for number in range(12)]
        for block in blocks:
            try:
                store.write(block, payload(block, 5 * MIB, MIB))
            except OSError as error:
                assert "evicted" in str(error) or "no such key" in str(error)
        assert 0 < sum(reads_back(store, block, 5 * MIB) for block in blocks) < 7
        assert not server.client.keys(f"{PREFIX}part:*")


def test_a_reset_while_the_store_is_down_takes_effect_before_it_is_read_again(server, monkeypatch):
    # Or the entries might be missed only because they are gone.
    monkeypatch.setattr("vllm_ascend_cache.kv_offload.io.sweeper.Sweeper.sweep", lambda _: None)
    publish(server.url, A)
    with engine(server.url, timeout=0.3) as one:
        with server.frozen():
            assert not one.tiers.reset()
        one.step_until(lambda: one.tiers.secondary[0].is_usable)
        assert one.serve(A, store=False) == 0 and len(server.blocks()) == 6


def test_a_cluster_spreads_a_prefix_over_its_nodes_and_survives_the_loss_of_one(nodes):
    publish(nodes[0].url, long := chain("long", 30))
    assert all(node.blocks() for node in nodes)
    with engine(nodes[1].url) as one:
        assert one.serve(long) == 30
        nodes[1].kill()
        assert one.serve(chain("lost", 30)) == 0
        wait_until(lambda: not one.count("store", "up"))
        nodes[1].start()
        wait_until(lambda: servers.is_healthy(nodes))
        recovers(one, nodes[0].url, "after")


def test_a_cluster_whose_nodes_announce_no_address_is_reached_on_the_urls_host(nodes):
    for node in nodes:
        node.client.config_set("cluster-preferred-endpoint-type", "unknown-endpoint")
    store = opened(nodes[0].url)
    hosts = [client.get_connection_kwargs()["host"] for client in store.nodes.primaries()]
    for node in nodes:
        node.client.config_set("cluster-preferred-endpoint-type", "ip")
    assert hosts == ["127.0.0.1"] * 3


def command(capsys, *arguments):
    return main(["store", *arguments, "--json"]), json.loads(capsys.readouterr().out)


def test_the_command_works_on_a_cluster_and_leaves_other_keys(nodes, capsys):
    store = opened(url := nodes[0].url)
    store.clear()
    publish(url, chain("command", 20))
    store.nodes.client_for("foreign").set("foreign", "mine")
    assert command(capsys, "stats", url) == (0, {"entries": 20, "bytes": 20 * 8192, "namespaces": [ANY]})
    DAMAGE["changed"](nodes[2].client, nodes[2].blocks()[0])
    status, report = command(capsys, "verify", url)
    assert (status, report["entries"], len(report["damaged"])) == (1, 20, 1)
    assert command(capsys, "clear", url) == (0, {"entries": 19, "bytes": 19 * 8192})
    records = [b"epoch"], [b"erasures"]
    assert [key for node in nodes for key in node.client.scan_iter() if key.split(b":")[2:3] not in records] == [
        b"foreign"
    ]


def documented_acl():
    """The rules for an engine, the further ones for a cluster, and those for the `store` command."""
    manual = (Path(__file__).parents[2] / "docs/scaling-out.md").read_text()
    (row,) = re.findall(r"^\| ACL \|.*", manual, re.MULTILINE)
    return [rules.replace("\\|", "|").split() for rules in re.findall("`([~+].*?)`", row)]


@pytest.mark.parametrize("place", ["database 0", "database 3", "cluster"])
def test_an_acl_user_needs_only_the_documented_permissions(request, place, caplog, capsys):
    rules, for_a_cluster, for_the_command = documented_acl()
    is_cluster = place == "cluster"
    running = request.getfixturevalue("nodes") if is_cluster else [request.getfixturevalue("server")]
    for node in running:
        node.client.flushall()
        node.client.config_set("maxmemory", "1gb", "maxmemory-policy", "volatile-lru")

    def allow(*more):
        for node in running:
            node.client.execute_command("ACL", "SETUSER", "kv", *more)

    allow("on", f">{SECRET}", *rules, *(for_a_cluster if is_cluster else ()))
    url = running[0].url.replace("//", f"//kv:{IN_URL}@") + ("/3" if place == "database 3" else "")
    check(url)
    publish(url, hashes := chain(place, 6))
    with engine(url) as one:
        assert one.serve(hashes) == 6 and one.tiers.reset()
        wait_until(lambda: not any(node.blocks() for node in running))
        assert one.serve(hashes) == 0
    assert not caplog.text
    for has_times in (False, True):
        status, report = command(capsys, "stats", url)
        assert (status, report["entries"], bool(report["namespaces"][0]["last_used"])) == (0, 6, has_times)
        allow(*for_the_command)
    assert command(capsys, "clear", url, "--salt", "s") == (0, {"entries": 0, "bytes": 0, "unattributed": 6})
    assert command(capsys, "verify", url) == (0, {"entries": 6, "damaged": []})
    assert command(capsys, "clear", url) == (0, {"entries": 6, "bytes": 6 * 8192})


def test_a_user_that_may_not_scan_can_still_reset_and_is_told_of_the_bytes(server, caplog):
    server.client.execute_command("ACL", "SETUSER", "kv", "on", f">{SECRET}", *documented_acl()[0], "-scan")
    with engine(server.url.replace("//", f"//kv:{IN_URL}@")) as one:
        one.serve(A)
        one.settle()
        assert one.tiers.reset()
        wait_until(lambda: "store clear --stale" in caplog.text)
        assert one.serve(A) == 0
        one.settle()
    assert len(server.blocks()) == 12 and "is suspended" not in caplog.text


@pytest.mark.parametrize("credentials", ["", f":{IN_URL}x@", f"nobody:{IN_URL}@", f"blind:{IN_URL}@"])
def test_wrong_credentials_stop_start_up_and_are_not_shown(server, credentials, capsys):
    server.client.execute_command("ACL", "SETUSER", "blind", "on", f">{SECRET}", "+@all")
    server.client.config_set("requirepass", SECRET)
    check(server.url.replace("//", f"//:{IN_URL}@"))
    url = server.url.replace("//", f"//{credentials}")
    with pytest.raises(settings.SettingError, match=r"STORE_URL was refused.*password") as raised:
        check(url)
    assert "s3cr" not in str(raised.getrepr(style="native")).replace(__file__, "") + repr(raised.value)
    if "blind" not in credentials:
        assert main(["store", "stats", url]) == 2 and "s3cr" not in str(capsys.readouterr())


@pytest.mark.parametrize(
    "url",
    [
        f"http://:{IN_URL}@127.0.0.1",
        f"redis://:{SECRET}@127.0.0.1",
        "redis://:s3cr#t@127.0.0.1",
        f"redis://:{IN_URL}@127.0.0.1:port",
        "redis://127.0.0.1?password=s3cr",
        f"redis://:{IN_URL}@",
        "s3cr",
    ],
)
def test_a_malformed_url_is_refused_and_not_shown(url):
    with pytest.raises(settings.SettingError, match="STORE_URL is not allowed") as raised:
        check(url)
    assert "s3cr" not in str(raised.value)
    assert "s3cr" not in repr(settings.parse({"VLLM_ASCEND_CACHE_STORE_URL": url}))


def test_sentinel_is_refused_by_name(tmp_path):
    with servers.Valkey(tmp_path, is_sentinel=True) as sentinel:
        for url in (sentinel.url, f"redis+sentinel://:{IN_URL}@127.0.0.1:{sentinel.port}/primary"):
            with pytest.raises(settings.SettingError, match="Sentinel is not supported") as raised:
                check(url)
            assert "s3cr" not in str(raised.value)


@pytest.mark.parametrize("version", ["5.1.1", "6.0.2", "6.1.0", "7.0.0b1", "10.0.0"])
def test_a_client_of_another_version_is_refused(server, monkeypatch, version):
    for supported in ("6.1.1", "6.10.0"):
        monkeypatch.setattr(metadata, "version", {"valkey": supported}.get)
        check(server.url)
    monkeypatch.setattr(metadata, "version", {"valkey": version}.get)
    with pytest.raises(settings.SettingError, match=rf"version {version} of the valkey client.*>=6\.1\.1,<7"):
        check(server.url)


def test_a_store_that_is_down_at_start_up_is_a_warning(server, caplog):
    server.kill()
    check(server.url.replace("//", f"//:{IN_URL}@"))
    assert "The KV store is down" in caplog.text and "s3cr" not in caplog.text


@pytest.mark.parametrize(
    ("policy", "harm"),
    [
        ("noeviction", "takes no new blocks"),
        *((f"allkeys-{order}", "record of erasures") for order in ("lru", "lfu", "random")),
        *((f"volatile-{order}", "writes fail") for order in ("ttl", "lfu", "random")),
    ],
)
def test_a_harmful_policy_is_named_with_the_right_one(server, caplog, policy, harm):
    server.client.config_set("maxmemory", "1gb", "maxmemory-policy", "volatile-lru")
    check(server.url)
    assert not caplog.text
    server.client.config_set("maxmemory-policy", policy)
    check(server.url)
    assert re.search(f"{policy}, so .*{harm}.*; use volatile-lru", caplog.text)


@pytest.mark.parametrize(("lane", "num_lanes"), [(256 << 10, 72), (MIB, 4), (96 << 10, 7), (32 << 10, 8)])
def test_the_server_takes_little_more_memory_than_the_payload(server, lane, num_lanes):
    store, size = opened(server.url), lane * num_lanes
    for number in range(4):
        store.write(identity(number), payload(identity(number), size, lane))
    assert size <= sum(server.client.memory_usage(key, samples=0) for key in server.blocks()) / 4 <= 1.03 * size
    assert reads_back(store, identity(0), size, lane)


@pytest.mark.parametrize("cut", [1000, 1024, 4096])
def test_fields_that_were_cut_elsewhere_are_read_without_the_clients_parser(server, cut, monkeypatch):
    store, data = opened(server.url), b"".join(payload(identity(0)))
    store.write(identity(0), payload(identity(0)))
    (key,) = server.blocks()
    fields = {str(index): data[start : start + cut] for index, start in enumerate(range(0, len(data), cut))}
    fields["header"] = server.client.hget(key, "header")
    server.client.delete(key)
    server.client.hset(key, mapping=fields)
    monkeypatch.delattr("vllm_ascend_cache.storage.valkey.store._fields")
    assert reads_back(store, identity(0))


def test_looking_at_the_entries_does_not_count_as_using_them(server, capsys):
    publish(server.url, A)
    can_spare_them = tuple(map(int, server.client.info()["redis_version"].split("."))) >= (7, 2)
    for key in server.blocks():
        server.client.restore(key, 600_000, server.client.dump(key), replace=True, idletime=500)
    for arguments in (["stats"], ["verify"], ["clear", "--salt", "nobody"]):
        assert command(capsys, arguments[0], server.url, *arguments[1:])[0] == 0
    assert [server.client.object("idletime", key) >= 500 for key in server.blocks()] == [can_spare_them] * len(A)
    with engine(server.url) as one:
        assert one.serve(A) == len(A)
    assert all(server.client.object("idletime", key) < 500 for key in server.blocks())


def test_tls_checks_the_certificate_and_the_name_in_it(tmp_path):
    certificate, key, port = tmp_path / "certificate.pem", tmp_path / "key.pem", servers.free_port()
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=store -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    flags = [
        "--tls-port",
        port,
        "--tls-cert-file",
        certificate,
        "--tls-key-file",
        key,
        "--tls-ca-cert-file",
        certificate,
    ]
    options = f"?ssl_ca_certs={certificate}&ssl_certfile={certificate}&ssl_keyfile={key}"
    with servers.Valkey(tmp_path, *flags):
        publish(url := f"valkeys://127.0.0.1:{port}{options}", A)
        with engine(url.replace("valkeys", "rediss")) as one:
            assert one.serve(A) == 6
        for untrusted in (url.partition("?")[0], url.replace("127.0.0.1", "localhost")):
            with pytest.raises(settings.SettingError, match="CERTIFICATE_VERIFY_FAILED"):
                check(untrusted)
