"""vLLM's real scheduler and KV cache manager, driven as the engine core drives them, with no model behind them.

The scheduler benchmarks and tests/e2e/scheduler share it. Run them through `simulator/run`.
"""

import copy
import itertools
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import cache
from importlib.metadata import version
from typing import Any
from unittest import mock

import torch
import transformers
from vllm import EngineArgs, PoolingParams, SamplingParams
from vllm.config import KVEventsConfig, SchedulerConfig, VllmConfig
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from vllm_ascend_cache import settings
from vllm_ascend_cache.adapters.scheduler import selection
from vllm_ascend_cache.adapters.scheduler.planner import Planner
from vllm_ascend_cache.upstream import compat

LINE = version("vllm").rpartition(".")[0]
IS_BEFORE_0_35 = LINE != "0.35"
# Qwen3.5 has three recurrent layers to each one of attention.
NUM_STATE_GROUPS = 3
ATTENTION, STATE, WINDOW = range(3)
# The kind of each group of layers. The order follows the model's layers on some lines, and not on others.
LAYOUTS = {
    "dense": (ATTENTION,),
    "hybrid": (ATTENTION, *[STATE] * NUM_STATE_GROUPS),
    "hybrid-states-first": (*[STATE] * NUM_STATE_GROUPS, ATTENTION),
    "window": (ATTENTION, WINDOW),
}
SAMPLED_TOKEN = 7

_model_directory = tempfile.TemporaryDirectory(prefix="scheduler-rig-")


@cache
def engine_config(**flags: Any) -> VllmConfig:
    """What `vllm serve` would make of a tiny Qwen3 that has no weights."""
    sizes = dict(hidden_size=128, intermediate_size=128, num_hidden_layers=1, max_position_embeddings=1 << 18)
    model = transformers.Qwen3Config(architectures=["Qwen3ForCausalLM"], **sizes)
    model.save_pretrained(_model_directory.name)
    fixed = dict(dtype="float16", enforce_eager=True, skip_tokenizer_init=True, served_model_name="rig")
    return EngineArgs(_model_directory.name, max_model_len=1 << 18, **fixed, **flags).create_engine_config()


def _kv_cache_config(num_blocks: int, block_size: int, layout: str, num_drafts: int, config: VllmConfig) -> Any:
    shape = dict(block_size=block_size, num_kv_heads=1, head_size=16, dtype=torch.float16)
    caching = config.cache_config.enable_prefix_caching
    state_size = block_size if caching else config.model_config.max_model_len
    state = dict(block_size=state_size, shapes=((1,),), dtypes=(torch.float16,))
    order = LAYOUTS[layout]
    if IS_BEFORE_0_35:
        kinds = [
            kv.FullAttentionSpec(**shape),
            kv.MambaSpec(**state, mamba_cache_mode="align" if caching else "none", num_speculative_blocks=num_drafts),
            kv.SlidingWindowSpec(**shape, sliding_window=2 * block_size),
        ]
    else:
        kinds = [
            managers.FullAttentionManager.layer_config(kv.AttentionSpec(**shape)),
            managers.MambaManager.layer_config(
                kv.MambaSpec(**state), enable_prefix_caching=caching, num_speculative_blocks=num_drafts
            ),
            managers.SlidingWindowManager.layer_config(kv.AttentionSpec(**shape), sliding_window=2 * block_size),
        ]
    layers = [kinds[kind] for kind in order]
    if IS_BEFORE_0_35:
        groups = [kv.KVCacheGroupSpec([f"l{i}"], one) for i, one in enumerate(layers)]
    else:
        groups = [kv.KVCacheGroup.from_layers({f"l{i}": one}) for i, one in enumerate(layers)]
    if LINE == "0.23":
        return kv.KVCacheConfig(num_blocks, [], groups)
    interval = None if layout == "dense" else config.cache_config.prefix_cache_retention_interval
    return kv.KVCacheConfig(num_blocks, [], groups, prefix_cache_retention_interval=interval)


class Rig:
    """One scheduler with `num_blocks` usable blocks: ours, or with `stock` the one that vllm-ascend ships."""

    def __init__(
        self,
        num_blocks: int,
        *,
        stock: bool = False,
        layout: str = "dense",
        block_size: int = 128,
        hash_block_size: int | None = None,
        num_drafts: int = 0,
        prefix_caching: bool = True,
        retention_interval: int = 0,
        max_model_len: int = 1 << 18,
        options: dict[str, Any] | None = None,
        kv_transfer_config: Any = None,
        lora_config: Any = None,
        events: dict[str, Any] | None = None,
        pooling: bool = False,
        encoder_tokens: int = 0,
        clock: Callable[[], float] = lambda: 0.0,
        **scheduler_options: Any,
    ) -> None:
        """`options` are our settings, `events` fields of `KVEventsConfig`, and the rest those of `SchedulerConfig`.

        `clock` is the planner's. By default it stands still, so that steps take no time and none is bounded.
        """
        self.config = config = copy.copy(engine_config())
        for part in ("scheduler_config", "cache_config", "model_config"):
            setattr(config, part, copy.copy(getattr(config, part)))
        config.observability_config = type(config.observability_config)()
        config.kv_transfer_config, config.lora_config = kv_transfer_config, lora_config
        config.kv_events_config = events and KVEventsConfig(enable_kv_cache_events=True, **events)
        config.model_config.max_model_len = max_model_len
        config.model_config.runner_type = "pooling" if pooling else "generate"
        defaults = dict(async_scheduling=False, max_num_seqs=256, max_num_batched_tokens=2048)
        vars(config.scheduler_config).update(defaults | {"max_num_scheduled_tokens": None} | scheduler_options)
        vars(config.cache_config).update(
            num_gpu_blocks=num_blocks + 1, block_size=block_size, enable_prefix_caching=prefix_caching
        )
        if STATE in LAYOUTS[layout]:
            config.cache_config.mamba_block_size = block_size
            if IS_BEFORE_0_35:
                config.cache_config.mamba_cache_mode = "align" if prefix_caching else "none"
        if LINE != "0.23":
            config.cache_config.prefix_cache_retention_interval = retention_interval
            config.cache_config.prefix_match_unit = hash_block_size
        if not stock and STATE in LAYOUTS[layout]:
            compat.cache_every_state(config.cache_config)
        if IS_BEFORE_0_35:
            managers.register_all_kvcache_specs(config)

        hash_block_size = hash_block_size or block_size
        kv_cache_config = self.kv_cache_config = _kv_cache_config(
            num_blocks + 1, block_size, layout, num_drafts, config
        )
        with (
            mock.patch.object(settings, "current", lambda: settings.Settings(**options or {})),
            # On 0.35 each new scheduler sets the level of every logger, which takes longer than most tests.
            mock.patch("vllm_ascend.logger.apply_ascend_log_level", lambda *_: None, create=IS_BEFORE_0_35),
        ):
            if stock:
                config.scheduler_config.__class__ = SchedulerConfig
            else:
                self.active, self.idle = selection.configure(config)
            self.scheduler = self._build(kv_cache_config, block_size, hash_block_size, num_drafts)
        if isinstance(planner := getattr(self.scheduler, "planner", None), Planner):
            planner.clock = clock
        if encoder_tokens:
            self.scheduler.encoder_cache_manager = EncoderCacheManager(encoder_tokens)
            self.scheduler.max_num_encoder_input_tokens = encoder_tokens
        self.is_pooling = pooling
        self.manager = self.scheduler.kv_cache_manager
        self.pool = self.manager.block_pool

        kv_cache_utils.init_none_hash(sha256)
        lookahead = () if IS_BEFORE_0_35 else (config.num_hash_lookahead_tokens,)
        hasher = kv_cache_utils.get_request_block_hasher(hash_block_size, sha256, *lookahead)
        self._hasher = hasher if prefix_caching else None
        self._num_drafts = num_drafts
        self._ids = itertools.count()
        self._in_flight: deque[tuple[Any, ModelRunnerOutput]] = deque()
        # By request id: the prompt tokens that it did not have to compute, as its client is told.
        self.cached_tokens: dict[str, int] = {}
        # The other prompt tokens, over all requests.
        self.num_missed_tokens = 0
        self.finish_reasons: dict[str, str] = {}
        self.kv_transfer_params: dict[str, Any] = {}
        self.scheduler_seconds = 0.0
        self.num_delivered = 0

    def _build(self, kv_cache_config: Any, block_size: int, hash_block_size: int, num_drafts: int) -> Any:
        config = self.config
        if num_drafts:
            config.speculative_config = copy.copy(_ngram_config())
            vars(config.speculative_config).update(method="mtp", num_speculative_tokens=num_drafts)
            if not IS_BEFORE_0_35 and config.cache_config.enable_prefix_caching:
                config.num_hash_lookahead_tokens = 1
        groups = kv_cache_config.kv_cache_groups
        sizes = [(group.kv_cache_spec if IS_BEFORE_0_35 else group).block_size for group in groups]
        return config.scheduler_config.get_scheduler_cls()(
            vllm_config=config,
            kv_cache_config=kv_cache_config,
            structured_output_manager=StructuredOutputManager(config),
            block_size=max(sizes),
            hash_block_size=hash_block_size if config.cache_config.enable_prefix_caching else max(sizes),
            **{"log_stats" if IS_BEFORE_0_35 else "collect_stats": True},
        )

    def add(
        self, prompt: Iterable[int], max_tokens: int = 1, xargs: dict[str, Any] | None = None, **fields: Any
    ) -> Request:
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, extra_args=xargs), None
        if self.is_pooling:
            params = None, PoolingParams(task="embed", skip_reading_prefix_cache=False)
        request = Request(str(next(self._ids)), list(prompt), *params, block_hasher=self._hasher, **fields)
        self.scheduler.add_request(request)
        return request

    def block_hashes(self, prompt: Iterable[int]) -> list[bytes]:
        return Request("", list(prompt), SamplingParams(), None, block_hasher=self._hasher).block_hashes

    @property
    def is_busy(self) -> bool:
        return bool(self._in_flight) or self.scheduler.has_requests()

    def step(self) -> Any:
        """Schedule one batch, and return it. Under async scheduling its results arrive during the next call."""
        started = time.thread_time()
        batch = self.scheduler.schedule()
        self.scheduler_seconds += time.thread_time() - started
        self._in_flight.append((batch, self.execute(batch)))
        overlap = self.config.scheduler_config.async_scheduling and self.overlaps(batch)
        while len(self._in_flight) > overlap:
            self._deliver(*self._in_flight.popleft())
        return batch

    def overlaps(self, batch: Any) -> bool:
        return batch.total_num_scheduled_tokens > 0

    def execute(self, batch: Any) -> ModelRunnerOutput:
        """The model's part: one token for each request past its prompt, and some of its drafts."""
        ids = list(batch.num_scheduled_tokens)
        tokens = []
        for request in map(self.scheduler.requests.__getitem__, ids):
            num_drafts = len(batch.scheduled_spec_decode_tokens.get(request.request_id, ()))
            num_accepted = request.num_computed_tokens % (num_drafts + 1)
            tokens.append([] if request.is_prefill_chunk else [SAMPLED_TOKEN] * (1 + num_accepted))
        rows = {"req_id_to_index": {request_id: row for row, request_id in enumerate(ids)}} if IS_BEFORE_0_35 else {}
        if self.is_pooling:
            pooled = [torch.zeros(1) if sampled else None for sampled in tokens]
            return ModelRunnerOutput(req_ids=ids, sampled_token_ids=[], pooler_output=pooled, **rows)
        return ModelRunnerOutput(req_ids=ids, sampled_token_ids=tokens, **rows)

    def _deliver(self, batch: Any, result: ModelRunnerOutput) -> None:
        started = time.thread_time()
        outputs = self.scheduler.update_from_output(batch, result)
        self.scheduler_seconds += time.thread_time() - started
        self.num_delivered += 1
        if self._num_drafts and not self.config.scheduler_config.async_scheduling:
            drafts = [[SAMPLED_TOKEN] * self._num_drafts for _ in result.req_ids]
            self.scheduler.update_draft_token_ids(DraftTokenIds(result.req_ids, drafts))
        for output in itertools.chain.from_iterable(client.outputs for client in outputs.values()):
            if output.prefill_stats is not None:
                self.cached_tokens[output.request_id] = output.prefill_stats.num_cached_tokens
                self.num_missed_tokens += output.prefill_stats.num_computed_tokens
            if output.finish_reason is not None:
                self.finish_reasons[output.request_id] = str(output.finish_reason)
            if output.kv_transfer_params is not None:
                self.kv_transfer_params[output.request_id] = output.kv_transfer_params

    def settle(self) -> None:
        """Deliver the results of the step in flight."""
        while self._in_flight:
            self._deliver(*self._in_flight.popleft())

    def drain(self, max_steps: int = 100_000) -> None:
        for _ in range(max_steps):
            if not self.is_busy:
                return
            self.step()
        raise TimeoutError(f"{len(self.scheduler.requests)} requests have not ended after {max_steps} steps.")

    def serve(self, prompt: Iterable[int], max_tokens: int = 1, xargs: dict | None = None, **fields: Any) -> int:
        """Run one request to its end, and return how many of its prompt tokens were cache hits."""
        request = self.add(prompt, max_tokens, xargs, **fields)
        self.drain()
        return self.cached_tokens[request.request_id]


@cache
def _ngram_config() -> Any:
    from vllm.config import SpeculativeConfig

    config = engine_config()
    targets = dict(target_model_config=config.model_config, target_parallel_config=config.parallel_config)
    return SpeculativeConfig(method="ngram", num_speculative_tokens=1, **targets)
