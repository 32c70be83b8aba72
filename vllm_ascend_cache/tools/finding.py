"""One entry in the report of `doctor` or `check`."""

import textwrap
from typing import Literal, NamedTuple

Status = Literal["ok", "warning", "failed", "skipped"]


class Finding(NamedTuple):
    check: str
    status: Status
    detail: str
    advice: str = ""

    def text(self) -> str:
        lines = "\n".join(filter(None, (self.detail, self.advice and f"-> {self.advice}")))
        return f"{self.status.upper():<8}{self.check:<18}{textwrap.indent(lines, ' ' * 26).lstrip()}"
