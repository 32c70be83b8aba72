"""The connector's half in the scheduler: each request's state in the tiers, and its loads and stores."""

import itertools
import sys
from collections.abc import Collection, Sequence
from functools import partial

from vllm.config import VllmConfig
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from vllm_ascend_cache.adapters.connector.jobs import CopyJobs
from vllm_ascend_cache.adapters.connector.messages import StepCopies, WorkerHandshake
from vllm_ascend_cache.adapters.connector.offers import Offers
from vllm_ascend_cache.adapters.connector.opening import open_tiers
from vllm_ascend_cache.adapters.events.publisher import KVEventPublisher
from vllm_ascend_cache.adapters.keys.whole_blocks import WholeBlocks
from vllm_ascend_cache.adapters.scheduler.eraser import Standing
from vllm_ascend_cache.kv_offload.hand_off import HandOff
from vllm_ascend_cache.kv_offload.layout import Key, group_of, hash_of
from vllm_ascend_cache.kv_offload.scheduler.request_state import RequestTierState
from vllm_ascend_cache.kv_offload.worker.copier import Pair
from vllm_ascend_cache.request_options import RequestOptions
from vllm_ascend_cache.storage.erasures import Erasures
from vllm_ascend_cache.storage.tags import Tag, tenant_of
from vllm_ascend_cache.upstream import compat, our_config


class SchedulerSide:
    """For each request: `add`; then `restore` and `admit` each time that it starts; and at last `finish`."""

    def __init__(
        self, config: VllmConfig, pool: BlockPool, workers: Sequence[WorkerHandshake], events: KVEventPublisher | None
    ) -> None:
        self.tiers, self._hand_off = open_tiers(config, workers, events.ledger if events else None)
        self.jobs = CopyJobs(len(workers))
        # By request id. A state outlives its request until its copies have ended.
        self.states: dict[str, RequestTierState] = {}
        self._offers: dict[str, Offers] = {}
        self._pool, self._layout, self._events = pool, self.tiers.layout, events
        self.whole_blocks = WholeBlocks.in_pool(pool, self._layout.block_size)
        self._has_tails = self.whole_blocks.num_units > 1 and bool(self._layout.state_groups)
        self._arrivals = itertools.count()
        self._has_priorities = config.scheduler_config.policy == "priority"
        # Otherwise the speed of the copies would decide which requests share a step.
        self._awaits_copies = our_config.is_offline(config) and not self.tiers.secondary
        self._speculates = config.speculative_config is not None
        self._stores_answers = not our_config.connector_options(config).get("offload_prompt_only")
        # A request waits while another's load brings the same blocks, and then hits them on the device.
        self._being_loaded: set[Key] = set()
        self._behind_loads: set[str] = set()
        if events:
            events.follow_erasures(self.tiers, self.tag_of)

    def add(self, request: Request, options: RequestOptions) -> Standing:
        """Call while its `cache_salt` is still the client's."""
        is_current, block_size = self.tiers.erasures.is_current, self._layout.block_size
        order = (request.priority if self._has_priorities else 0, next(self._arrivals))
        publishes = self._hand_off.is_prefill(request.kv_transfer_params)
        self.states[request.request_id] = state = RequestTierState(self.tiers, order, options, publishes)
        state.answer_hashes = lambda: self.whole_blocks.hashes(request)[request.num_prompt_tokens // block_size :]
        state.tag = self.tiers.erasures.latest.tag_for(tenant_of(request.cache_salt))
        if self._events:
            state.label_of = self._events.finder(request)
        most_tokens = _limit(request, "max_offload_tokens")
        if not self._stores_answers:
            most_tokens = min(most_tokens, request.num_prompt_tokens)
        self._offers[request.request_id] = Offers(request, self.whole_blocks, most_tokens)
        # Streamed input replaces tokens that were hashed already.
        if request.resumable:
            state.disable()
        was_erased = self._hand_off.was_erased_since(request.kv_transfer_params, state.seen_erasures)
        if not state.tag.is_salted:
            return Standing(is_erased=was_erased)
        return Standing(state.tag.erased_at, is_current, was_erased or not self.tiers.erasures.has_met_the_store)

    def tag_of(self, request: Request) -> Tag:
        return self.states[request.request_id].tag

    def is_waiting(self, request: Request) -> bool:
        """Whether `restore` would only put this request off again."""
        return request.request_id in self._behind_loads or self.states[request.request_id].is_waiting

    def restore(self, request: Request, num_local_tokens: int) -> int | None:
        """The tokens that the host holds for this request beyond the device's hit. None while more may come."""
        layout, state = self._layout, self.states[request.request_id]
        # A preempted request first waits for its own stores, so that it hits them.
        if state.is_copying:
            return None
        start, hashes = num_local_tokens // layout.block_size, self.whole_blocks.hashes(request)
        # The last token must be computed for its logits. Only plain attention can do that in a block that it loads.
        stop = min((request.num_tokens - 1) // layout.block_size, len(hashes))
        is_full_hit = start >= stop
        if not (is_full_hit or layout.state_groups or self._speculates):
            stop = len(hashes)
        most_tokens = num_local_tokens + _limit(request, "max_load_tokens")
        stop = min(stop, most_tokens // layout.block_size)
        state.begin(hashes[:start], is_full_hit)
        wanted = () if compat.skips_external_kv(request) else hashes[start:stop]
        num_promised = 0 if request.num_preemptions else self._hand_off.num_promised(request.kv_transfer_params)
        if not state.restore(wanted, max(0, num_promised - start)):
            return None
        if not self._being_loaded.isdisjoint(state.held):
            self._behind_loads.add(request.request_id)
            return None
        num_blocks = layout.num_blocks_in(len(state.held))
        self._offers[request.request_id].num_hit_blocks = start + num_blocks
        if not self._has_tails or compat.skips_external_kv(request):
            return num_blocks * layout.block_size
        tails = self.whole_blocks.tails(request, start + num_blocks, min(most_tokens, compat.longest_hit(request)))
        tail = state.first_on_host(tails)
        return num_blocks * layout.block_size + (tail.num_tokens if tail else 0)

    def admit(self, request: Request, blocks: KVCacheBlocks, num_tokens_to_load: int) -> None:
        """It has been given `blocks`. After a load, this comes a second time."""
        state, offers = self.states[request.request_id], self._offers[request.request_id]
        offers.num_offered = 0
        if num_tokens_to_load:
            hashes, tail = self.whole_blocks.hashes(request), None
            position: dict[bytes, int] = {block_hash: index for index, block_hash in enumerate(hashes)}
            if num_tokens := num_tokens_to_load % self._layout.block_size:
                index = offers.num_hit_blocks
                tail = self.whole_blocks.tails(request, index, index * self._layout.block_size + num_tokens)[0]
                position[tail.end_hash] = index
            slots = state.start_load(tail)
            targets = [blocks.blocks[group_of(key)][position[hash_of(key)]] for key in slots]
            pairs, keys = _pairs(slots, [block.block_id for block in targets], slots.values()), list(state.held)
            self._being_loaded.update(keys)
            self.jobs.load(request.request_id, pairs, partial(self._loaded, request.request_id, keys))
        state.admitted()

    def copies_for(self, step: SchedulerOutput) -> StepCopies:
        """The blocks that this step fills are offered now, and so are copied when the next one starts."""
        copies, block_size = self.jobs.take(), self._layout.block_size
        if self._awaits_copies:
            copies.to_finish_last = {*copies.stores, *copies.loads}
        for request_id, num_tokens in step.num_scheduled_tokens.items():
            offers = self._offers[request_id]
            start = offers.request.num_computed_tokens
            if (num_blocks := (start + num_tokens) // block_size) > offers.num_offered:
                self._store(request_id, offers.take(num_blocks, self._pool, self._layout))
            if self._has_tails and start < offers.request.num_prompt_tokens <= start + num_tokens:
                self._store(request_id, *offers.take_tail(self._pool, self._layout))
        return copies

    def finish(self, request: Request) -> dict[str, object] | None:
        """The request has ended, and still holds its blocks. Returns its answer's `kv_transfer_params`."""
        state, block_size = self.states[request.request_id], self._layout.block_size
        offers, num_blocks = self._offers.pop(request.request_id), request.num_computed_tokens // block_size
        self._store(request.request_id, offers.take(num_blocks, self._pool, self._layout))
        state.final_hashes = self.whole_blocks.hashes(request)
        promise = None
        if self._hand_off.is_prefill(request.kv_transfer_params):
            prompt = state.final_hashes[: request.num_prompt_tokens // block_size]
            promise = self._hand_off.promise(state.num_published(prompt), state.seen_erasures)
        state.finish()
        self._forget_if_over(request.request_id)
        return promise

    def disable_erased(self, erasures: Erasures) -> list[str]:
        """Returns the ids of the requests that came before an erasure."""
        erased = [request_id for request_id, state in self.states.items() if state.is_erased_by(erasures)]
        for request_id in erased:
            self.states[request_id].disable()
        return erased

    def weights_changed(self) -> None:
        self.tiers.weights_changed()
        self._hand_off = HandOff({"weights": self.tiers.scope.namespace.hex()})

    def _store(self, request_id: str, offered: dict[Key, KVCacheBlock], tail_of: Key | None = None) -> None:
        if offered and (slots := self.states[request_id].start_store(offered, tail_of)):
            blocks = [offered[key] for key in slots]
            pairs = _pairs(slots, [block.block_id for block in blocks], slots.values())
            self.jobs.store(blocks, pairs, partial(self._stored, request_id, list(slots)))

    def _loaded(self, request_id: str, keys: list[Key]) -> None:
        self._being_loaded.difference_update(keys)
        self._behind_loads.clear()
        self.states[request_id].finish_load()
        self._forget_if_over(request_id)

    def _stored(self, request_id: str, keys: list[Key]) -> None:
        self.states[request_id].finish_store(keys)
        self._forget_if_over(request_id)

    def _forget_if_over(self, request_id: str) -> None:
        if self.states[request_id].is_over:
            del self.states[request_id]


def _pairs(keys: Collection[Key], block_ids: Collection[int], slots: Collection[int]) -> list[Pair]:
    return [Pair(group_of(key), block_id, slot) for key, block_id, slot in zip(keys, block_ids, slots, strict=True)]


def _limit(request: Request, name: str) -> int:
    """A number of tokens in its `kv_transfer_params`. As in vLLM's connector, any other value sets no limit."""
    limit = (request.kv_transfer_params or {}).get(name)
    return limit if type(limit) is int and limit >= 0 else sys.maxsize
