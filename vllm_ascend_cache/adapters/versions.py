"""Which chip and which release line this installation is for. Imports nothing heavy and asks no device."""

from importlib import import_module

# Each line's vLLM and vllm-ascend share their first two version numbers.
LINES = ("0.23", "0.35")


def is_310p() -> bool:
    """Whether vllm-ascend is installed and was built for the 310P, which is what it goes by itself."""
    try:
        build = import_module("vllm_ascend._build_info")
    except ImportError:
        return False
    return "310P" in (getattr(build, "__device_type__", None) or getattr(build, "__soc_version__", "")).upper()


def versions() -> dict[str, str]:
    from importlib.metadata import PackageNotFoundError, version

    found = {}
    for package in ("vllm", "vllm-ascend"):
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            found[package] = "(not installed)"
    return found


def release_line() -> str | None:
    """One of `LINES`, or None for any other pair of versions."""
    lines = {".".join(version.split(".")[:2]) for version in versions().values()}
    return next((line for line in LINES if lines == {line}), None)


def adapter_package(line: str) -> str:
    return f"{__package__}.v{line.replace('.', '_')}"
