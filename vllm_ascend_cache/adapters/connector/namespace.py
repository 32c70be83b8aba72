"""Namespaces: everything besides its own key that decides what a stored entry holds."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from blake3 import blake3

from vllm_ascend_cache import settings
from vllm_ascend_cache.adapters import compat, versions
from vllm_ascend_cache.storage.disk import DiskStore
from vllm_ascend_cache.storage.fingerprint import FileChanged, Fingerprints, stamp

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors")
# Beside the weights: a model's own code, and what says how images are prepared and weights are quantised.
_OTHER_FILES = ("*.py", "*processor_config.json", "*quant*.json", "adapter_config.json")
_PROCESSOR_FILES = (*_OTHER_FILES, "tokenizer*.json", "added_tokens.json")
# A hub's snapshot has at least one of these.
_LANDMARKS = ("config.json", "adapter_config.json", "model.safetensors", "model.safetensors.index.json")
# Where a configuration came from, and what wrote it.
_PROVENANCE = {"_name_or_path", "_commit_hash", "transformers_version"}
_MODEL_OPTIONS = ("dtype", "quantization", "quantization_config", "disable_sliding_window", "model_impl")
_CACHE_OPTIONS = ("cache_dtype", "mamba_cache_dtype", "mamba_ssm_cache_dtype")
_MEDIA_OPTIONS = ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate", "interleave_mm_strings")


def fingerprints() -> Fingerprints:
    """Their notes go on the disk tier if there is one, since a container's own files are lost with it."""
    from vllm import envs

    directory = settings.current().disk_dir
    return Fingerprints(
        DiskStore(directory).root / "weights" if directory else Path(envs.VLLM_CACHE_ROOT, "ascend_cache")
    )


def local_path(name: str, revision: str | None = None, download_dir: str | None = None) -> Path | None:
    """Where a model or an adapter is on this machine. Downloads nothing."""
    if os.path.exists(path := os.path.expanduser(name)):
        return Path(path).absolute()
    from huggingface_hub import try_to_load_from_cache
    from vllm import envs

    if envs.VLLM_USE_MODELSCOPE:
        from modelscope import snapshot_download

        return Path(snapshot_download(name, revision=revision, cache_dir=download_dir, local_files_only=True))
    for file in _LANDMARKS:
        with suppress(ValueError):  # Not the name of a repository.
            if isinstance(found := try_to_load_from_cache(name, file, download_dir, revision), str):
                return Path(found).parent
    return None


def files_of(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    found = {file for pattern in (*(f"*{suffix}" for suffix in _WEIGHTS), *_OTHER_FILES) for file in path.glob(pattern)}
    for index in path.glob("*.index.json"):
        found.update(path / name for name in json.loads(index.read_bytes()).get("weight_map", {}).values())
    return sorted(file for file in found if file.is_file())


def stamps_before_loading(config: "VllmConfig") -> str:
    """A digest of the stamps of local weights. A hub's snapshot may still be on its way, and never changes."""
    paths = [Path(name) for model in _models(config) if os.path.exists(name := _source(model))]
    return blake3(repr([(str(file), stamp(file)) for path in paths for file in files_of(path)]).encode()).hexdigest()


def describe(config: "VllmConfig", tensors: list[list[str]], num_ranks: int) -> dict[str, str]:
    """A digest for each part, so that two instances can tell what they differ in. Call once the model has loaded."""
    model, cache = config.model_config, config.cache_config
    settings_ = _without_provenance(model.hf_config.to_dict())
    parts = {
        "weights": [_weights(config, one).hex() for one in _models(config)],
        "configuration": [
            settings_,
            _options(model, _MODEL_OPTIONS),
            _options(cache, _CACHE_OPTIONS) | {"calculate_kv_scales": compat.calculate_kv_scales(cache)},
            _options(model.multimodal_config, _MEDIA_OPTIONS),
            # These kinds of rotary embedding depend on the longest sequence.
            model.max_model_len if any(f'"{kind}"' in _text(settings_) for kind in ("longrope", "su")) else None,
        ],
        "ranks": num_ranks,
        "block layout": [cache.block_size, tensors],
        "release": versions.versions(),
        "block hashes": [cache.prefix_caching_hash_algo, os.getenv("PYTHONHASHSEED")],
    }
    if stamps_before_loading(config) != config.kv_transfer_config.kv_connector_extra_config["stamps"]:
        raise FileChanged("The model's files changed while it was loading, so its KV cannot be stored. Start again.")
    return {name: blake3(_text(part).encode()).hexdigest() for name, part in parts.items()}


def processor_namespace(config: "VllmConfig", version: int) -> bytes:
    """Everything besides an item's own hash that decides what the processor makes of it."""
    model, download_dir = config.model_config, config.load_config.download_dir
    paths = (
        local_path(model.model, model.revision, download_dir),
        local_path(model.tokenizer, model.tokenizer_revision),
    )
    files = [
        fingerprints().of_files(path, {file for pattern in _PROCESSOR_FILES for file in path.glob(pattern)}).hex()
        for path in filter(None, paths)
    ]
    options = [
        _options(model, ("dtype", "tokenizer_mode", "max_model_len")),
        _options(model.multimodal_config, _MEDIA_OPTIONS),
    ]
    releases = [version, versions.versions(), metadata.version("transformers")]
    return namespace_of(
        {"processor": _text([files, _without_provenance(model.hf_config.to_dict()), options, releases])}
    )


def namespace_of(parts: dict[str, str]) -> bytes:
    return blake3(_text(parts).encode()).digest()


def _models(config: "VllmConfig") -> Iterator["ModelConfig"]:
    yield config.model_config
    if (speculation := config.speculative_config) and speculation.method == "mtp":
        yield speculation.draft_model_config


def _source(model: "ModelConfig") -> str:
    return model.model_weights or model.model


def _weights(config: "VllmConfig", model: "ModelConfig") -> bytes:
    name = _source(model)
    path = local_path(name, model.revision, config.load_config.download_dir)
    files = files_of(path) if path else []
    if path is None or not any(file.suffix in _WEIGHTS for file in files):
        raise settings.SettingError(f"A disk or a store needs the weights in local files, and {name!r} has none.")
    return fingerprints().of_files(path.parent if path.is_file() else path, files)


def _options(config: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: None if config is None else getattr(config, name) for name in names}


def _without_provenance(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {str(key): _without_provenance(item) for key, item in value.items() if key not in _PROVENANCE}


def _text(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=repr)
