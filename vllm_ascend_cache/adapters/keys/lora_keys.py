"""Puts a LoRA adapter's contents into its requests' block hashes, where vLLM puts only its name."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from blake3 import blake3
from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.v1.request import Request

from vllm_ascend_cache.adapters.keys import keyed_options, lora_files, model_files, salts
from vllm_ascend_cache.adapters.keys.lora_files import AdapterFiles
from vllm_ascend_cache.common.weight_versions import WeightVersions
from vllm_ascend_cache.upstream import compat, our_config

_NUM_HASHING_THREADS = 4


class LoRAKeys:
    """A request waits while a thread hashes its adapter's files. The workers may have read other ones, or later do."""

    def __init__(
        self,
        config: VllmConfig,
        versions: WeightVersions,
        keep_off_tiers: Callable[[Request], None],
        stop_caching: Callable[[Request], None],
    ) -> None:
        """The functions are for a request whose hashes name its KV only on this device, or not at all."""
        self._versions, self._keep_off_tiers, self._stop_caching = versions, keep_off_tiers, stop_caching
        self._config = lora = config.lora_config
        self._options = keyed_options.unusual_for_adapters(lora, config.model_config) if lora else {}
        # Otherwise the speed of a thread would decide which requests share a step.
        self._awaits_hashes = our_config.is_offline(config)
        self._fingerprints = model_files.fingerprints()
        self._threads = ThreadPoolExecutor(_NUM_HASHING_THREADS, "lora-hash")
        self._hashing: dict[Request, tuple[LoRARequest, Future[AdapterFiles]]] = {}
        # For each request, the file stamps of the workers' copy for which its hashes are right.
        self._right_stamps: dict[Request, tuple[LoRARequest, tuple[bytes | None, ...]]] = {}
        self._replaced: set[Request] = set()
        self._num_adapter_loads = versions.num_adapter_loads

    def add(self, request: Request) -> None:
        if self._config and (adapter := request.lora_request):
            self._hashing[request] = adapter, self._threads.submit(lora_files.read, adapter, self._fingerprints)

    def is_hashing(self, request: Request) -> bool:
        return request in self._hashing

    def refresh(self) -> None:
        self._find_replaced_adapters()
        for request, (adapter, files) in list(self._hashing.items()):
            if files.done() or self._awaits_hashes:
                del self._hashing[request]
                self._salt(request, adapter, AdapterFiles(None, None) if files.exception() else files.result())

    def with_replaced_adapters(self) -> set[Request]:
        """The requests whose hashes name another copy of their adapter than the workers have now."""
        self._find_replaced_adapters()
        return self._replaced

    def remove(self, request: Request) -> None:
        self._find_replaced_adapters()
        self._replaced.discard(request)
        self._right_stamps.pop(request, None)
        if hashing := self._hashing.pop(request, None):
            hashing[1].cancel()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _salt(self, request: Request, adapter: LoRARequest, files: AdapterFiles) -> None:
        loaded = self._versions.loaded_adapter(adapter.lora_int_id)
        if files.digest and (loaded in (None, files.stamp) or adapter.load_inplace):
            contents, self._right_stamps[request] = files.digest, (adapter, (None, files.stamp))
        else:
            # The device can still tell this copy from others. No other engine could.
            contents, self._right_stamps[request] = (loaded or b"") + (files.stamp or b"") + b"?", (adapter, (loaded,))
            self._keep_off_tiers(request)
        options = self._options | ({"is_3d_lora_weight": True} if adapter.is_3d_lora_weight else {})
        version = contents.hex() + (blake3(repr(sorted(options.items())).encode()).hexdigest() if options else "")
        if self._config and self._config.enable_tower_connector_lora:
            salts.rename_media(request, version)
        salts.add_adapter(request, version)

    def _find_replaced_adapters(self) -> None:
        """A request whose adapter has been replaced under it neither hits nor is cached."""
        if self._versions.num_adapter_loads == self._num_adapter_loads:
            return
        self._num_adapter_loads = self._versions.num_adapter_loads
        for request, (adapter, stamps) in list(self._right_stamps.items()):
            will_reload = adapter.load_inplace and not request.num_computed_tokens
            if not will_reload and self._versions.loaded_adapter(adapter.lora_int_id) not in stamps:
                del self._right_stamps[request]
                self._stop_caching(request)
                # A tensorized adapter gets a new mark with every load, whatever it holds.
                if not compat.is_tensorized(adapter):
                    self._replaced.add(request)
