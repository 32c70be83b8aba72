"""What the connector's two halves tell each other."""

from collections import Counter
from dataclasses import dataclass, field

from typing_extensions import override
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from vllm_ascend_cache.common.shared_memory import Address
from vllm_ascend_cache.kv_offload.layout import SlotLayout
from vllm_ascend_cache.kv_offload.worker.copier import Pair
from vllm_ascend_cache.storage.fingerprint import Stamp


@dataclass
class WorkerHandshake(KVConnectorHandshakeMetadata):
    """From each worker, at start-up."""

    layout: SlotLayout
    tensors: list[list[str]]
    region: Address
    # What vLLM's default loader has read.
    weight_files: dict[str, Stamp]
    kv_repairs: set[str] = field(default_factory=set)


@dataclass
class StepCopies(KVConnectorMetadata):
    """From the scheduler, with each step. Jobs go by their ids."""

    # Of blocks that earlier steps have computed.
    stores: dict[int, list[Pair]] = field(default_factory=dict)
    # Each with the id of its request.
    loads: dict[int, tuple[str, list[Pair]]] = field(default_factory=dict)
    # The jobs whose device blocks this step may overwrite.
    to_finish_first: set[int] = field(default_factory=set)
    # The jobs that must end with this step, however long they take.
    to_finish_last: set[int] = field(default_factory=set)


@dataclass
class FinishedJobs(KVConnectorWorkerMetadata):
    """From the workers, after a step: for each job, how many ranks have finished it since their last report."""

    num_ranks: Counter[int]

    @override
    def aggregate(self, other: KVConnectorWorkerMetadata) -> "FinishedJobs":
        assert isinstance(other, FinishedJobs)
        return FinishedJobs(self.num_ranks + other.num_ranks)
