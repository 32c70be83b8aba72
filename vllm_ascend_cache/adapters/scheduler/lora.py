"""Puts a LoRA adapter's contents into its requests' block hashes, where vLLM puts only its name."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from blake3 import blake3
from typing_extensions import override
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from vllm_ascend_cache.adapters.keys import keyed_options, lora_files, model_files
from vllm_ascend_cache.adapters.scheduler.encoder_keys import rehash, rename_items
from vllm_ascend_cache.upstream import compat

if TYPE_CHECKING:
    from vllm_ascend_cache.adapters.scheduler.block_manager import BlockManagerMixin as _Scheduler
else:
    _Scheduler = object

_NUM_HASHING_THREADS = 4


def salt_of_client(request: Request) -> str:
    """For a request that has been scheduled: its `cache_salt` without the ending that its adapter has added."""
    salt = request.cache_salt or ""
    return salt.rpartition("\0")[0] if request.lora_request else salt


class LoRAKeysMixin(_Scheduler):
    """A request waits while a thread hashes its adapter's files. The workers may have read other ones, or later do."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._keys_adapters = self.lora_config is not None
        self._lora_options = keyed_options.unusual_for_adapters(self.vllm_config) if self._keys_adapters else {}
        self.parks_requests |= self._keys_adapters
        self._hashing: dict[str, Future[lora_files.AdapterFiles]] = {}
        # For each request, the marks of the workers' copy for which its hashes are right.
        self._right_marks: dict[Request, tuple[bytes | None, ...]] = {}
        self._num_adapter_loads = self.weight_versions.num_adapter_loads
        self._fingerprints = model_files.fingerprints()
        self._hashing_threads = ThreadPoolExecutor(_NUM_HASHING_THREADS, "lora-hash")

    @override
    def add_request(self, request: Request) -> None:
        if self._keys_adapters and request.lora_request and request.request_id not in self.requests:
            files = self._hashing_threads.submit(lora_files.read, request.lora_request, self._fingerprints)
            self._hashing[request.request_id] = files
        super().add_request(request)

    @override
    def is_parked(self, request: Request) -> bool:
        if (files := self._hashing.get(request.request_id)) is not None:
            if not files.done():
                return True
            del self._hashing[request.request_id]
            self._salt(request, lora_files.AdapterFiles(None, None) if files.exception() else files.result())
        return super().is_parked(request)

    @override
    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        self._check_adapters()
        return super().schedule(*args, **kwargs)

    @override
    def shutdown(self) -> None:
        self._hashing_threads.shutdown(wait=False, cancel_futures=True)
        super().shutdown()

    @override
    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> object:
        if request.lora_request:
            self._check_adapters()
            self._right_marks.pop(request, None)
            if files := self._hashing.pop(request.request_id, None):
                files.cancel()
        return super()._free_request(request, *args, **kwargs)

    def _salt(self, request: Request, files: lora_files.AdapterFiles) -> None:
        adapter = request.lora_request
        loaded = self.weight_versions.loaded_adapter(adapter.lora_int_id)
        if files.digest and (loaded in (None, files.mark) or adapter.load_inplace):
            contents, self._right_marks[request] = files.digest, (None, files.mark)
        else:
            # The device can still tell this copy from others. No other engine could.
            contents, self._right_marks[request] = (loaded or b"") + (files.mark or b"") + b"?", (loaded,)
            self.bar_from_tiers(request)
        options = self._lora_options | ({"is_3d_lora_weight": True} if adapter.is_3d_lora_weight else {})
        version = contents.hex() + (blake3(repr(sorted(options.items())).encode()).hexdigest() if options else "")
        if self.lora_config.enable_tower_connector_lora:
            rename_items(request, version)
        # No salt that a client sends can pass for this one, since every request with an adapter gets this ending.
        request.cache_salt = f"{request.cache_salt or ''}\0{version}"
        rehash(request)

    def _check_adapters(self) -> None:
        """A request whose adapter has been replaced under it is served, but neither hits nor is cached."""
        if self.weight_versions.num_adapter_loads == self._num_adapter_loads:
            return
        self._num_adapter_loads = self.weight_versions.num_adapter_loads
        for request, marks in list(self._right_marks.items()):
            adapter = request.lora_request
            will_reload = adapter.load_inplace and not request.num_computed_tokens
            if not will_reload and self.weight_versions.loaded_adapter(adapter.lora_int_id) not in marks:
                del self._right_marks[request]
                compat.stop_reading_prefix_cache(request)
                self.invalidator.never_cache(request)
                self.bar_from_tiers(request)
