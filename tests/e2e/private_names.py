"""The private upstream names that we rely on.

test_compat.py checks them against each line's source, and that the adapters use no others.
"""

from typing import NamedTuple

from vllm_ascend_cache.upstream import versions


class Private(NamedTuple):
    """Methods that we call, wrap or override, and attributes that we read, of one class."""

    owner: str
    names: str
    lines: tuple[str, ...] = versions.LINES


_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
_ONLY_0_23, _OLD, _FROM_0_30, _NEW = ("0.23",), ("0.23", "0.30"), ("0.30", "0.35"), ("0.35",)

PRIVATE_NAMES = (
    Private("vllm.config:ParallelConfig", "_api_process_count _api_process_rank"),
    Private("vllm.config:VllmConfig", "_resolve_mm_embedding_inputs", _FROM_0_30),
    Private("vllm.config:ModelConfig", "_model_info", _FROM_0_30),
    Private("vllm.v1.engine.core:EngineCoreProc", "_handle_shutdown _handle_client_request _send_engine_dead"),
    Private("vllm.v1.engine.core:EngineCoreProc", "_process_input_queue"),
    Private("vllm.v1.engine.async_llm:AsyncLLM", "_add_request"),
    Private("vllm.v1.engine.utils:CoreEngineProcManager", "_finalizer"),
    Private("vllm.entrypoints.openai.dp_supervisor:DPSupervisor", "_shutdown_children", _ONLY_0_23),
    Private("vllm.entrypoints.launchers.dp_supervisor:DPSupervisor", "_shutdown_children", _FROM_0_30),
    Private("vllm.v1.engine.input_processor:InputProcessor", "_validate_params _validate_model_input"),
    Private("vllm.entrypoints.openai.responses.serving:OpenAIServingResponses", "_generate_with_builtin_tools"),
    Private("vllm.entrypoints.offline_utils:OfflineInferenceMixin", "_render_and_add_requests", _OLD),
    Private("vllm.entrypoints.common.offline:OfflineInferenceMixin", "_render_and_add_requests", _NEW),
    Private("vllm.renderers.base:BaseRenderer", "_process_multimodal _process_tokens _process_tokens_async"),
    Private("vllm.renderers.base:BaseRenderer", "_executor _mm_executor"),
    Private("vllm.renderers.hf", "_consolidate_system_messages"),
    Private("vllm.entrypoints.anthropic.serving:AnthropicServingMessages", "_convert_system_message _convert_messages"),
    Private("vllm.v1.engine.async_llm:AsyncLLM", "_add_streaming_input_request"),
    Private("vllm.renderers.base:BaseRenderer", "_readonly_mm_processor", _OLD),
    Private("vllm.renderers.base:BaseRenderer", "_mm_processor_only_cache", _NEW),
    Private("vllm.inputs.preprocess:InputPreprocessor", "_process_tokens _process_text", _ONLY_0_23),
    Private("vllm.v1.core.encoder_cache_manager:EncoderCacheManager", "_record_event", _NEW),
    Private(
        "vllm.multimodal.processing.processor:BaseMultiModalProcessor",
        "_apply_hf_processor _cached_apply_hf_processor _get_cache_missing_items _merge_mm_kwargs",
    ),
    Private("vllm.v1.structured_output:StructuredOutputManager", "_create_grammar _get_reasoner", _ONLY_0_23),
    Private(_SCHEDULER, "_free_request _preempt_request _inflight_prefills _update_from_kv_xfer_finished"),
    Private(_SCHEDULER, "_connector_finished _mamba_block_aligned_split"),
    Private(
        _SCHEDULER,
        "_is_blocked_waiting_status _select_waiting_queue_for_scheduling _try_promote_blocked_waiting_request "
        "_update_request_as_session _try_schedule_encoder_inputs",
        _OLD,
    ),
    Private(
        _SCHEDULER, "_handle_blocked_waiting_request _kv_transfer_req_ids _set_kv_fetch_stage _unreserve_parked", _NEW
    ),
    Private("vllm_ascend.patch.platform.patch_balance_schedule:BalanceScheduler", "_disable_preemption", _ONLY_0_23),
    Private("vllm_ascend.patch.platform.patch_balance_schedule:BalanceScheduler", "_balance_enabled"),
    Private("vllm.v1.core.block_pool:BlockPool", "_maybe_evict_cached_block"),
    Private("vllm.v1.core.single_type_kv_cache_manager:MambaManager", "_cache_partial_tail_block", _FROM_0_30),
    Private("vllm_ascend._310p.worker.v2.model_runner:NPUModelRunner310V2", "_copy_kv_cache_blocks_310p", _NEW),
    Private("vllm.distributed.kv_events:ZmqEventPublisher", "_buffer _endpoint _pub"),
    Private("vllm.v1.core:kv_cache_utils", "_gen_mm_extra_hash_keys"),
    Private(
        "vllm.v1.core.single_type_kv_cache_manager:SingleTypeKVCacheManager", "_max_admission_blocks_per_request", _OLD
    ),
    Private(
        "vllm.distributed.kv_transfer.kv_connector.v1.base:KVConnectorBase_V1",
        "_get_connector_metadata _kv_cache_config _vllm_config",
    ),
    Private("vllm.model_executor.model_loader:DefaultModelLoader", "_prepare_weights"),
    Private("vllm.model_executor.layers.rotary_embedding:MRotaryEmbedding", "_compute_inv_freq _compute_cos_sin_cache"),
    Private("vllm.model_executor.models.siglip:SiglipEmbeddingModel", "_is_text_input", _ONLY_0_23),
    Private("vllm.model_executor.custom_op:CustomOp", "_forward_method"),
    Private("vllm.model_executor.layers.attention.rswa_attention:RSWAAttention", "_rswa_window", _FROM_0_30),
    Private(
        "vllm_ascend._310p.fused_moe.grouped_topk_router:AscendGroupedTopKRouter310", "_compute_routing", _FROM_0_30
    ),
    Private("vllm_ascend.ops:rotary_embedding", "_cos _cos_sin_cache"),
    Private("vllm.lora.worker_manager:WorkerLoRAManager", "_adapter_manager _load_adapter"),
    Private("vllm.lora.model_manager:LoRAModelManager", "_last_mapping"),
    Private("vllm.lora.punica_wrapper.punica_base:PunicaWrapperBase", "_sampler_indices"),
    Private(
        "vllm_ascend._310p.model_runner_310p:NPUModelRunner310",
        "_execute_mm_encoder _get_prompt_logprobs_dict _positions_np_buf _prepare_inputs _sample _update_states "
        "_update_states_after_model_execute _update_streaming_request",
        _OLD,
    ),
    Private(
        "vllm_ascend._310p.worker_310p:NPUWorker310",
        "_create_model_runner _scale_kv_cache_memory_for_multi_group",
        _FROM_0_30,
    ),
    Private(
        "vllm_ascend._310p.worker.v2.model_runner:NPUModelRunner310V2",
        "_attn_kv_copy_params _dummy_sampler_run _remove_request _validate_config",
        _NEW,
    ),
    Private(
        "vllm_ascend._310p.worker.v2.sampler:Ascend310PSampler",
        "_source_generators",
        _NEW,
    ),
    Private(
        "vllm_ascend._310p.worker.v2.rejection_sampler:RejectionSampler310V2",
        "_copy_event _copy_pending _packed_cpu _pending_num_reqs",
        _NEW,
    ),
)
