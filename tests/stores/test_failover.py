"""A real primary and a real replica change places under a running engine."""

import socket

import pytest

from rigs import servers
from rigs.waiting import wait_until
from tests.stores.test_valkey import A, check, engine, publish, recovers
from tests.ut.kv_offload.support import chain

REPLICATING = ["--repl-diskless-sync-delay", "0"]


def is_in_step(replica):
    return replica.client.info("replication").get("master_link_status") == "up"


@pytest.fixture
def pair(tmp_path):
    with (
        servers.Valkey(tmp_path / "primary", *REPLICATING) as primary,
        servers.Valkey(tmp_path / "replica", *REPLICATING, "--replicaof", "127.0.0.1", primary.port) as replica,
    ):
        wait_until(lambda: is_in_step(replica))
        yield primary, replica


def demote(old, new):
    old.client.replicaof("127.0.0.1", new.port)
    wait_until(lambda: is_in_step(old))


def cut_off(old, new):
    old.client.config_set("min-replicas-to-write", 1)


def demote_and_lose(old, new):
    old.client.config_set("replica-serve-stale-data", "no")
    new.client.execute_command("ACL", "SETUSER", "default", "-psync", "-sync")
    old.client.replicaof("127.0.0.1", new.port)


@pytest.mark.parametrize("fate", [demote, cut_off, demote_and_lose], ids=["READONLY", "NOREPLICAS", "MASTERDOWN"])
def test_writes_go_to_the_new_primary_once_the_name_leads_there(pair, monkeypatch, fate):
    (old, new), resolve = pair, socket.getaddrinfo

    def lead_to(server):
        def getaddrinfo(host, port, *args):
            return resolve("127.0.0.1", server.port if host == "primary.test" else port, *args)

        monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)

    lead_to(old)
    with engine("valkey://primary.test") as one:
        one.serve(A)
        one.settle()
        wait_until(lambda: len(new.blocks()) == 6)
        new.client.replicaof("NO", "ONE")
        lead_to(new)
        fate(old, new)

        one.serve(chain("during", 3))
        one.settle()
        one.step_until(lambda: one.tiers.secondary[0].is_usable)
        num_dropped, num_stored = one.count("store", "dropped_blocks"), len(new.blocks())
        assert one.count("store", "errors")
        one.serve(chain("after", 5))
        one.settle()
        assert (one.count("store", "dropped_blocks"), len(new.blocks())) == (num_dropped, num_stored + 5)
        assert one.tiers.reset()


def test_an_address_that_stays_on_a_replica_is_read_and_draws_advice(pair, caplog):
    primary, replica = pair
    publish(primary.url, A)
    wait_until(lambda: len(replica.blocks()) == 6)
    check(replica.url)
    assert "is a replica" in caplog.text
    with engine(replica.url) as one:
        one.serve(chain("new", 4))
        one.settle()
        assert one.count("store", "dropped_blocks") == 4
        assert one.serve(A) == 6


@pytest.mark.parametrize("is_lost", [False, True], ids=["demoted", "lost"])
def test_a_cluster_follows_the_failover_of_the_node_in_the_url(tmp_path, is_lost):
    bus_ports = [servers.free_port(), servers.free_port()]
    flags = [*REPLICATING, "--cluster-enabled", "yes", "--cluster-node-timeout", "1000", "--cluster-port"]
    with (
        servers.Valkey(tmp_path / "old", *flags, bus_ports[0]) as old,
        servers.Valkey(tmp_path / "new", *flags, bus_ports[1]) as new,
    ):
        old.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        new.client.execute_command("CLUSTER", "MEET", "127.0.0.1", old.port, bus_ports[0])
        wait_until(lambda: servers.is_healthy([old, new]))
        new.client.execute_command("CLUSTER", "REPLICATE", old.client.execute_command("CLUSTER", "MYID"))
        # Two slot numbers, the primary and the replica.
        wait_until(lambda: is_in_step(new) and len(old.client.execute_command("CLUSTER", "SLOTS")[0]) == 4)
        with engine(old.url) as one:
            recovers(one, old.url, "before")
            if is_lost:
                old.kill()
            new.client.execute_command("CLUSTER", "FAILOVER", "TAKEOVER")
            wait_until(lambda: is_lost or old.client.info("replication")["role"] == "slave")
            recovers(one, new.url, "after")
