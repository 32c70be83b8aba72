"""A small first-come-first-served scheduler and its block pool, for one group of attention layers."""

import enum
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from rigs.mocks import MOCKS, Mock, stands_for

BLOCK = 4
_CORE = "vllm.v1.core"
_EVENTS = ("AllBlocksCleared", "BlockRemoved", "BlockStored", "EventPublisher", "KVEventBatch", "ZmqEventPublisher")
_HASHES = ("BlockHash", "BlockHashWithGroupId", "ExternalBlockHash", "maybe_convert_block_hash")

MOCKS.append(Mock("vllm", "envs", SimpleNamespace(VLLM_LOG_STATS_INTERVAL=10.0, VLLM_CACHE_ROOT="unused"), ()))
for _module, _name in [
    (f"{_CORE}.encoder_cache_manager", "EncoderCacheManager"),
    (f"{_CORE}.sched.output", "SchedulerOutput"),
    (f"{_CORE}.sched.request_queue", "RequestQueue"),
    (f"{_CORE}.single_type_kv_cache_manager", "CrossAttentionManager"),
    (f"{_CORE}.single_type_kv_cache_manager", "SingleTypeKVCacheManager"),
    ("vllm.v1.metrics.stats", "PrefillStats"),
    ("vllm.v1.metrics.stats", "SchedulerStats"),
    ("vllm.v1.engine", "EngineCoreOutputs"),
    ("vllm.v1.outputs", "KVConnectorOutput"),
    ("vllm.v1.outputs", "ModelRunnerOutput"),
    ("vllm.config", "KVEventsConfig"),
    ("vllm.config", "LoadConfig"),
    ("vllm.config", "ModelConfig"),
    ("vllm.config", "VllmConfig"),
    ("vllm.lora.request", "LoRARequest"),
    ("vllm.sampling_params", "RequestOutputKind"),
    *(("vllm.distributed.kv_events", name) for name in _EVENTS),
    *((f"{_CORE}.kv_cache_utils", name) for name in _HASHES),
]:
    stands_for(_module)(type(_name, (), {}))


@stands_for(f"{_CORE}.kv_cache_utils")
def get_block_hash(key):
    return key[:-4]


@stands_for(f"{_CORE}.kv_cache_utils")
def get_group_id(key):
    return 0


@stands_for(f"{_CORE}.kv_cache_utils")
def make_block_hash_with_group_id(block_hash, group_id):
    return block_hash + group_id.to_bytes(4, "big")


@stands_for("vllm.v1.request")
class RequestStatus(enum.Enum):
    WAITING = enum.auto()
    RUNNING = enum.auto()
    PREEMPTED = enum.auto()
    FINISHED_STOPPED = enum.auto()


@stands_for("vllm.v1.request")
@dataclass(eq=False)
class Request:
    request_id: str
    prompt_token_ids: list[int]
    sampling_params: Any
    max_tokens: int
    status: RequestStatus = RequestStatus.WAITING
    num_computed_tokens: int = 0
    num_output_tokens: int = 0
    num_output_placeholders: int = 0
    num_preemptions: int = 0
    mm_features: tuple = ()
    cache_salt: str | None = None
    kv_transfer_params: dict | None = None

    @property
    def num_prompt_tokens(self):
        return len(self.prompt_token_ids)

    @property
    def num_tokens(self):
        return self.num_prompt_tokens + self.num_output_tokens

    @property
    def block_hashes(self):
        return [repr(self.prompt_token_ids[:end]).encode() for end in range(BLOCK, self.num_prompt_tokens + 1, BLOCK)]

    def is_finished(self):
        return self.status is RequestStatus.FINISHED_STOPPED


@stands_for(f"{_CORE}.kv_cache_utils")
@dataclass(eq=False)
class KVCacheBlock:
    block_id: int
    ref_cnt: int = 0
    block_hash: bytes | None = None
    is_null: bool = False


@stands_for(f"{_CORE}.kv_cache_manager")
@dataclass
class KVCacheBlocks:
    blocks: tuple[list[KVCacheBlock], ...]


@stands_for(f"{_CORE}.kv_cache_utils")
class FreeKVCacheBlockQueue:
    def __init__(self, blocks):
        self.__blocks = list(blocks)

    @property
    def num_free_blocks(self):
        return len(self.__blocks)

    def popleft(self):
        return self.__blocks.pop(0)

    def popleft_n(self, n):
        return [self.__blocks.pop(0) for _ in range(n)]

    def remove(self, block):
        self.__blocks.remove(block)

    def append(self, block):
        self.__blocks.append(block)

    def append_n(self, blocks):
        self.__blocks += blocks

    def prepend_n(self, blocks):
        self.__blocks[:0] = blocks

    def get_all_free_blocks(self):
        return list(self.__blocks)


@stands_for(f"{_CORE}.block_pool")
class BlockPool:
    def __init__(self, num_gpu_blocks):
        self.num_gpu_blocks, self.hash_block_size = num_gpu_blocks, BLOCK
        self.blocks = list(map(KVCacheBlock, range(num_gpu_blocks)))
        # The first is a placeholder.
        self.free_block_queue = FreeKVCacheBlockQueue(self.blocks[1:])

    def get_num_free_blocks(self):
        return self.free_block_queue.num_free_blocks

    def get_cached_block(self, block_hash, kv_cache_group_ids):
        return [block for block in self.blocks if block.block_hash == block_hash][:1] or None

    def get_new_blocks(self, num_blocks):
        blocks = self.free_block_queue.popleft_n(num_blocks)
        for block in blocks:
            block.ref_cnt, block.block_hash = 1, None
        return blocks

    def touch(self, blocks):
        for block in blocks:
            if not block.ref_cnt:
                self.free_block_queue.remove(block)
            block.ref_cnt += 1

    def cache_full_blocks(self, request, blocks, num_cached_blocks, num_full_blocks, block_size, kv_cache_group_id):
        for index in range(num_cached_blocks, num_full_blocks):
            blocks[index].block_hash = request.block_hashes[index]

    def free_blocks(self, ordered_blocks):
        for block in ordered_blocks:
            block.ref_cnt -= 1
        self.free_block_queue.append_n([block for block in ordered_blocks if not block.ref_cnt])

    def reset_prefix_cache(self):
        if self.get_num_free_blocks() < self.num_gpu_blocks - 1:
            return False
        for block in self.blocks:
            block.block_hash = None
        return True


@stands_for(f"{_CORE}.single_type_kv_cache_manager")
@dataclass
class FullAttentionManager:
    block_pool: BlockPool
    block_size: int = BLOCK
    req_to_blocks: dict[str, list[KVCacheBlock]] = field(default_factory=dict)
    num_cached_block: dict[str, int] = field(default_factory=dict)


@stands_for(f"{_CORE}.kv_cache_coordinator")
@dataclass
class KVCacheCoordinator:
    single_type_managers: tuple[FullAttentionManager]

    def cache_blocks(self, request, num_computed_tokens):
        (group,), request_id = self.single_type_managers, request.request_id
        num_full = min(num_computed_tokens // BLOCK, len(request.block_hashes))
        table, num_cached = group.req_to_blocks[request_id], group.num_cached_block[request_id]
        group.block_pool.cache_full_blocks(request, table, num_cached, num_full, BLOCK, 0)
        group.num_cached_block[request_id] = num_full


@stands_for(f"{_CORE}.kv_cache_manager")
class KVCacheManager:
    def __init__(self):
        self.enable_caching = True
        self.block_pool = self.coordinator = None

    def get_computed_blocks(self, request):
        hits = []
        for block_hash in request.block_hashes[: (request.num_tokens - 1) // BLOCK]:
            if not (found := self.block_pool.get_cached_block(block_hash, [0])):
                break
            hits += found
        return KVCacheBlocks((hits,)), len(hits) * BLOCK

    def allocate_slots(
        self,
        request,
        num_new_tokens,
        num_new_computed_tokens=0,
        new_computed_blocks=None,
        *,
        num_lookahead_tokens=0,
        reserved_blocks=0,
    ):
        (group,), pool = self.coordinator.single_type_managers, self.block_pool
        hits = new_computed_blocks.blocks[0] if new_computed_blocks else []
        table = group.req_to_blocks.get(request.request_id, []) + hits
        num_tokens = request.num_computed_tokens + num_new_computed_tokens + num_new_tokens
        num_new = -(-num_tokens // BLOCK) - len(table)
        if num_new + sum(not block.ref_cnt for block in hits) > pool.get_num_free_blocks() - reserved_blocks:
            return None
        pool.touch(hits)
        group.req_to_blocks[request.request_id] = table + pool.get_new_blocks(num_new)
        group.num_cached_block.setdefault(request.request_id, len(hits))
        self.coordinator.cache_blocks(request, num_tokens)
        return self.get_blocks(request.request_id)

    def get_blocks(self, request_id):
        return KVCacheBlocks((self.coordinator.single_type_managers[0].req_to_blocks.get(request_id, []),))

    def free(self, request):
        (group,) = self.coordinator.single_type_managers
        del group.num_cached_block[request.request_id]
        self.block_pool.free_blocks(group.req_to_blocks.pop(request.request_id)[::-1])

    def evict_blocks(self, block_ids):
        for block_id in block_ids:
            self.block_pool.blocks[block_id].block_hash = None

    def reset_prefix_cache(self):
        return self.block_pool.reset_prefix_cache()


@stands_for(f"{_CORE}.sched.scheduler")
class Scheduler:
    """`schedule` also does the model's part: each running request gets a token."""

    def __init__(self, vllm_config, kv_cache_config):
        self.vllm_config, self.scheduler_config = vllm_config, vllm_config.scheduler_config
        self.kv_cache_manager = manager = KVCacheManager()
        manager.block_pool = BlockPool(kv_cache_config.num_blocks)
        manager.coordinator = KVCacheCoordinator((FullAttentionManager(manager.block_pool),))
        self.block_size, self.max_model_len = BLOCK, 1000
        self.num_spec_tokens = self.num_lookahead_tokens = 0
        self.cache_config = self.connector = self.kv_events_config = None
        self.need_mamba_block_aligned_split = False
        self.running, self.waiting, self.requests = [], [], {}

    def add_request(self, request):
        self.waiting.append(request)
        self.requests[request.request_id] = request

    def get_request_counts(self):
        return len(self.running), len(self.waiting)

    def schedule(self):
        manager, has_preempted = self.kv_cache_manager, False
        for request in list(self.running):
            while request in self.running and not manager.allocate_slots(request, 1, num_lookahead_tokens=0):
                self._preempt_request(self.running.pop(), 0)
                has_preempted = True
        while self.waiting and not has_preempted:
            hits, num_hit = manager.get_computed_blocks(request := self.waiting[0])
            if not manager.allocate_slots(request, request.num_tokens - num_hit, num_hit, hits):
                break
            request.status = RequestStatus.RUNNING
            self.running.append(self.waiting.pop(0))
        for request in list(self.running):
            request.num_computed_tokens = request.num_tokens
            request.num_output_tokens += 1
            if request.num_output_tokens == request.max_tokens:
                request.status = RequestStatus.FINISHED_STOPPED
                self.running.remove(request)
                self._free_request(request)

    def update_from_output(self, scheduler_output, model_runner_output):
        return {}

    def reset_prefix_cache(self, reset_running_requests=False, reset_connector=False):
        return self.kv_cache_manager.reset_prefix_cache()

    def make_stats(self):
        pass

    def shutdown(self):
        pass

    def _preempt_request(self, request, timestamp):
        self.kv_cache_manager.free(request)
        request.status, request.num_computed_tokens = RequestStatus.PREEMPTED, 0
        request.num_preemptions += 1
        self.waiting.insert(0, request)

    def _free_request(self, request):
        self.kv_cache_manager.free(request)
        del self.requests[request.request_id]
