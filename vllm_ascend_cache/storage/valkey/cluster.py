"""A cluster's routing, by the client's own table of slots."""

from collections.abc import Callable, Sequence
from typing import Any

from valkey import Valkey
from valkey.cluster import PRIMARY, ClusterNode, NodesManager
from valkey.crc import key_slot

Address = tuple[str, int]


class Cluster(NodesManager):
    """The part of `ValkeyCluster` that finds the nodes and routes keys to them.

    `ValkeyCluster` itself needs the COMMAND permission, which users' ACLs lack. It also refuses MULTI, and drops
    the options `ssl_check_hostname` and `ssl_ca_path`.
    """

    def __init__(self, known: Sequence[Address], client_at: Callable[[Address], Valkey]) -> None:
        """Asks each of `known` in turn, until every slot has a node."""
        self._client_at = client_at
        nodes = [ClusterNode(*address, valkey_connection=self.create_valkey_node(*address)) for address in known]
        super().__init__(nodes, require_full_coverage=True)

    def create_valkey_node(self, host: str, port: int, **_: object) -> Valkey:
        def with_hosts(ranges: list[Any], **_: object) -> list[Any]:
            # A node without a known address is on the host that answered. The client fails on a null there.
            return [[first, last, *([one[0] or host, one[1]] for one in nodes)] for first, last, *nodes in ranges]

        client = self._client_at((host, port))
        client.set_response_callback("CLUSTER SLOTS", with_hosts)
        return client

    def client_for(self, key: str) -> Valkey:
        return self.get_node_from_slot(key_slot(key.encode())).valkey_connection

    def primaries(self) -> list[Valkey]:
        return [node.valkey_connection for node in self.get_nodes_by_server_type(PRIMARY)]

    def addresses(self) -> list[Address]:
        return [(node.host, node.port) for node in self.nodes_cache.values()]
