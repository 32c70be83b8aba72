"""Every option, read from `VLLM_ASCEND_CACHE_*` environment variables and validated once."""

import difflib
import os
from collections.abc import Mapping
from functools import cache
from itertools import permutations
from pathlib import Path
from typing import Literal, get_args

from pydantic import BaseModel, ByteSize, ConfigDict, Field, SecretStr, ValidationError

PREFIX = "VLLM_ASCEND_CACHE_"


class SettingError(ValueError):
    """A setting has a value that is not allowed, or asks for something that cannot be given."""


class Settings(BaseModel):
    """A field's description says which values are allowed, and is quoted in the error for any other."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    enable: bool = Field(default=True, description="0 or 1")
    full_sort: bool = Field(default=False, description="0 or 1")
    # None stands for two blocks' worth, which only the scheduler can work out.
    decode_reserve: int | None = Field(default=None, ge=0, description="a whole number of tokens, 0 or more")
    prefill_order: Literal["work", "arrival"] = Field(default="work", description="work or arrival")
    max_step_seconds: float = Field(default=0.5, ge=0, description="a number of seconds; 0 for no limit")
    # None means the worst step again, and at least 2 GiB.
    kv_margin: ByteSize | None = Field(default=None, description="a size such as 2GiB")
    retention_policy: Literal["default", "lru", "hits"] = Field(default="default", description="default, lru or hits")
    max_priority: int = Field(default=100, ge=0, le=100, description="a whole number from 0 to 100")
    max_ttl: float = Field(default=3600, gt=0, description="a number of seconds above 0")
    priority_share: float = Field(default=0.5, ge=0, le=1, description="a number from 0 to 1")
    trace_file: Path | None = Field(default=None, description="a file path")
    trace_size: ByteSize = Field(default=ByteSize(256 << 20), gt=0, description="a size above 0, such as 500MiB or 2GB")
    trace_secret: SecretStr | None = Field(default=None, description="any text that nobody can guess")
    disk_dir: Path | None = Field(default=None, description="a directory path")
    disk_size: ByteSize | None = Field(default=None, gt=0, description="a size above 0, such as 500GiB or 2 TB")
    disk_write_rate: ByteSize = Field(
        default=ByteSize(256 << 20), description="bytes per second, such as 100MB; 0 for no limit"
    )
    store_url: SecretStr | None = Field(default=None, description="a valkey://, valkeys://, redis:// or rediss:// URL")
    store_ttl: int = Field(default=86400, gt=0, lt=2**31, description="a whole number of seconds above 0")
    # None stands for "vllm" on release line 0.23, and "router" on the later ones.
    event_format: Literal["router", "vllm"] | None = Field(default=None, description="router or vllm")
    event_bind: bool = Field(default=False, description="0 or 1")
    # None stands for a share of the free RAM.
    encoder_size: ByteSize | None = Field(default=None, description="a size such as 4GiB; 0 to turn it off")
    processor_dir: Path | None = Field(default=None, description="a directory path")
    tier_timeout: float = Field(default=5, gt=0, le=3600, description="a number of seconds above 0, up to 3600")


def variable(field: str) -> str:
    return PREFIX + field.upper()


VARIABLES = tuple(variable(field) for field in Settings.model_fields)
# No report may show the values of these. Any text is a valid value, so no error of `parse` quotes one.
SECRET_VARIABLES = tuple(
    variable(name) for name, field in Settings.model_fields.items() if SecretStr in get_args(field.annotation)
)


def parse(environ: Mapping[str, str]) -> Settings:
    """Validate the settings in `environ`. An empty value counts as unset, as container files often leave it."""
    given = {field: text for field in Settings.model_fields if (text := environ.get(variable(field), "").strip())}
    try:
        parsed = Settings.model_validate(given)
    except ValidationError as error:
        fields = dict.fromkeys(str(problem["loc"][0]) for problem in error.errors())
        problems = (
            f"{variable(field)}={given[field]!r} is not allowed: use {Settings.model_fields[field].description}."
            for field in fields
        )
        raise SettingError(" ".join(problems)) from None
    for field, other in permutations(("disk_dir", "disk_size")):
        if field in given and other not in given:
            raise SettingError(
                f"{variable(field)} needs {variable(other)} too: {Settings.model_fields[other].description}."
            )
    return parsed


@cache
def current() -> Settings:
    """This process's settings."""
    return parse(os.environ)


def misspellings(environ: Mapping[str, str]) -> list[str]:
    """One message for each variable that has our prefix and names no setting."""
    fields = [field.upper() for field in Settings.model_fields]
    messages = []
    for name in sorted(environ):
        if name.upper().startswith(PREFIX) and name not in VARIABLES:
            close = difflib.get_close_matches(name.upper().removeprefix(PREFIX), fields, n=1, cutoff=0.5)
            hint = f"Did you mean {PREFIX}{close[0]}?" if close else f"The settings are {', '.join(VARIABLES)}."
            messages.append(f"{name} is not a setting, and is ignored. {hint}")
    return messages
