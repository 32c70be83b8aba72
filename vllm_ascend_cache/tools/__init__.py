"""The `vllm-ascend-cache` command."""

from importlib import metadata


def version() -> str:
    try:
        return metadata.version("vllm-ascend-cache")
    except metadata.PackageNotFoundError:
        return "(not installed)"
