"""Keeps encoder outputs apart by an adapter's files. vLLM goes by its name, which new weights can take over."""

import secrets
from typing import Any
from weakref import WeakKeyDictionary

from vllm.lora.request import LoRARequest
from vllm.v1.engine.input_processor import InputProcessor

from vllm_ascend_cache.adapters import compat, lora_files, patches
from vllm_ascend_cache.multimodal.digest import digest


class AdapterVersions:
    """Only the device keeps these outputs, so one engine's history is enough."""

    def __init__(self, sees_every_request: bool) -> None:
        self._sees_every_request = sees_every_request
        self._first_by_name: dict[str, str] = {}
        self._loaded_by_id: dict[int, str] = {}

    def suffix_for(self, adapter: LoRARequest) -> str:
        mark = lora_files.mark_of(adapter)
        version = digest(adapter.lora_int_id, adapter.lora_path, mark)
        if adapter.load_inplace:
            version = self._loaded_by_id[adapter.lora_int_id] = version if mark else secrets.token_hex()
        if self._loaded_by_id.setdefault(adapter.lora_int_id, version) != version:
            # A worker may run the old files or the new ones.
            return f":{secrets.token_hex()}"
        # The first keeps vLLM's identifier, which is part of the keys of stored KV blocks.
        is_first = self._first_by_name.setdefault(adapter.lora_name, version) == version
        return "" if is_first and self._sees_every_request else f":{version}"


_versions: WeakKeyDictionary[InputProcessor, AdapterVersions] = WeakKeyDictionary()


def install() -> None:
    patches.wrap(InputProcessor, "_get_mm_identifier", _with_version)


def _with_version(identify: patches.Function) -> patches.Function:
    def get_mm_identifier(processor: Any, mm_hash: str, lora_request: LoRARequest | None) -> str:
        identifier, lora = identify(processor, mm_hash, lora_request), processor.lora_config
        if lora_request is None or lora is None or not lora.enable_tower_connector_lora:
            return identifier
        _, num_servers = compat.api_process(processor.vllm_config.parallel_config)
        return identifier + _versions.setdefault(processor, AdapterVersions(num_servers == 1)).suffix_for(lora_request)

    return get_mm_identifier
