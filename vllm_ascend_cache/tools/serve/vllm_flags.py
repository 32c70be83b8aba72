"""The flags that the user gave for `vllm serve`, read as far as this command must understand them."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import yaml

from vllm_ascend_cache.tools.options import Refusal

_T = TypeVar("_T")
_FLAG = re.compile(r"--?([A-Za-z][\w-]*)(\.[^=]*)?(?:=(.*))?", re.DOTALL)
_SHORT = {
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "dp": "data-parallel-size",
    "q": "quantization",
    "cc": "compilation-config",
    "sc": "speculative-config",
}


class VllmFlags:
    """A name has dashes, and no `no-` before it. As in vLLM, the command line wins over a `--config` file."""

    def __init__(self, arguments: Sequence[str]) -> None:
        # Each flag's name, its words as typed, and its values.
        self._typed: list[tuple[str, list[str], list[str]]] = []
        for argument in arguments:
            if flag := _FLAG.fullmatch(argument):
                self._typed.append((_name(flag[1]), [argument], [] if flag[3] is None else [flag[3]]))
            elif self._typed:
                for words in self._typed[-1][1:]:
                    words.append(argument)
            else:
                raise Refusal("MODEL must come before vLLM's flags, and only once")
        self._values = {name: values for name, _, values in self._typed}
        self._in_file = _read(path) if (path := self.one("config", str)) else {}
        self._values = self._in_file | self._values

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def names(self) -> list[str]:
        return list(self._values)

    def is_in_the_file(self, name: str) -> bool:
        return name in self._in_file

    def all(self, name: str) -> list[str]:
        return self._values.get(name, [])

    def one(self, name: str, kind: Callable[[str], _T]) -> _T | None:
        if name not in self:
            return None
        try:
            (value,) = self.all(name)
            return kind(value)
        except ValueError:
            raise Refusal(f"--{name} takes one {'value' if kind is str else 'number'}") from None

    def without(self, *names: str) -> list[str]:
        return [word for name, words, _ in self._typed if name not in names for word in words]


def _name(typed: str) -> str:
    return _SHORT.get(typed, typed.replace("_", "-").removeprefix("no-"))


def _read(path: str) -> dict[str, list[str]]:
    try:
        fields = yaml.safe_load(Path(path).read_bytes()) or {}
    except OSError as error:
        raise Refusal(f"--config {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        # Its text quotes a line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        raise Refusal(f"--config {path} is not YAML" + (f": see line {mark.line + 1}" if mark else "")) from None
    if not isinstance(fields, dict):
        raise Refusal(f"--config {path} must map the names of flags to their values")
    listed = {
        name: value if isinstance(value, list) else [value] for name, value in fields.items() if value is not None
    }
    return {_name(str(name)): list(map(str, values)) for name, values in listed.items()}
