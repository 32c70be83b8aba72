"""Which files hold a model or an adapter, and which of them its loader reads."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import escape, glob
from pathlib import Path
from typing import Any

from vllm.config import LoadConfig

from vllm_ascend_cache import settings
from vllm_ascend_cache.storage.disk.store import DiskStore
from vllm_ascend_cache.storage.fingerprint import Fingerprints, Stamp, stamp
from vllm_ascend_cache.upstream import patches

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors")
# Beside the weights: a model's own code, and what says how images are prepared and weights are quantised.
OTHER_FILES = ("*.py", "*processor_config.json", "*quant*.json", "adapter_config.json")
# A hub's snapshot has at least one of these.
_LANDMARKS = ("config.json", "adapter_config.json", "model.safetensors", "model.safetensors.index.json")
# With no --load-format, vLLM takes the first of these that matches anything.
_USUAL_PATTERNS = ("consolidated*.safetensors", "*.safetensors", "*.bin", "*.pt")
_SHARDS = "model-rank-{rank}-part-{part}.safetensors"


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
    """Those in the directory itself, and those that an index names."""
    if path.is_file():
        return [path]
    patterns = (*(f"*{suffix}" for suffix in WEIGHT_SUFFIXES), *OTHER_FILES)
    found = {file for pattern in patterns for file in path.glob(pattern)} | _indexed(path, "*.index.json")
    return sorted(file for file in found if file.is_file())


def usual_weights(path: Path) -> set[Path]:
    """Those that vLLM reads with no option, when nothing in the directory is left over."""
    if path.is_file():
        return {path}
    for pattern in _USUAL_PATTERNS:
        found = set(path.glob(pattern)) - {path / "training_args.bin"}
        if pattern == "*.safetensors":
            found = found or _indexed(path, "model.safetensors.index.json")
        if found:
            return found
    return set()


def weights_by_format(path: Path, config: LoadConfig) -> set[Path] | None:
    """For loaders other than vLLM's default one. None where only the loader knows."""
    if config.load_format in ("sharded_state", "runai_streamer_sharded"):
        pattern = (config.model_loader_extra_config or {}).get("pattern") or _SHARDS
        return set(map(Path, glob(os.path.join(escape(str(path)), pattern.format_map(defaultdict(lambda: "*"))))))
    if config.load_format == "runai_streamer":
        return set(path.glob("*.safetensors"))
    return {path} if path.is_file() else None


@contextmanager
def noting_loaded_files(stamps: dict[str, Stamp]) -> Iterator[None]:
    """In a worker. Each file that vLLM's default loader is about to read goes into `stamps`."""
    from vllm.model_executor.model_loader import DefaultModelLoader

    prepare = DefaultModelLoader._prepare_weights

    def prepare_weights(*args: Any, **kwargs: Any) -> tuple[object, ...]:
        prepared = prepare(*args, **kwargs)
        stamps.update((os.path.abspath(file), stamp(Path(file))) for file in prepared[1])
        return prepared

    with patches.overridden(DefaultModelLoader, "_prepare_weights", prepare_weights):
        yield


def _indexed(path: Path, pattern: str) -> set[Path]:
    indexes = (json.loads(index.read_bytes()) for index in path.glob(pattern))
    return {path / name for index in indexes for name in index.get("weight_map", {}).values()}
