"""What `explain` found. The fields are those of its `--json`."""

from dataclasses import dataclass, field

from vllm_ascend_cache.tools.warm.summary import Failure


@dataclass
class Example:
    line: int
    predecessor_line: int
    # Of the first token that differs, counted from 0.
    position: int
    lost_tokens: int
    text_before: str
    predecessor_text: str
    text: str


@dataclass
class Cause:
    cause: str
    requests: int
    lost_tokens: int
    # The dearest.
    example: Example
    lines: list[int]


@dataclass
class Report:
    requests: int = 0
    prompt_tokens: int = 0
    # In a prefix that an earlier request had.
    reusable_tokens: int = 0
    lost_tokens: int = 0
    # The dearest first.
    causes: list[Cause] = field(default_factory=list)
    other_causes: int = 0
    warnings: list[str] = field(default_factory=list)
    failed_lines: int = 0
    failures: list[Failure] = field(default_factory=list)

    def text(self) -> str:
        """A prompt's text is quoted as Python does, so that none of its characters can act on a terminal."""
        lines = [
            f"{self.requests:,} request(s) with {self.prompt_tokens:,} prompt tokens."
            f" {self._share(self.reusable_tokens)} are in a prefix that came before,"
            f" and {self._share(self.lost_tokens)} came before but are lost to a change."
        ]
        for rank, cause in enumerate(self.causes, 1):
            one = cause.example
            lines += [
                f"\n{rank}. {cause.cause}: {cause.lost_tokens:,} tokens in {cause.requests:,} request(s)",
                f"   Line {one.line} differs from line {one.predecessor_line} at token {one.position},"
                f" which costs {one.lost_tokens:,} tokens.",
                f"   Before: {one.text_before!r}",
                f"   Was:    {one.predecessor_text!r}",
                f"   Is:     {one.text!r}",
            ]
        if self.other_causes:
            lines.append(f"\n{self.other_causes:,} cheaper cause(s) are not shown. Raise --top to see them.")
        return "\n".join(lines)

    def _share(self, num_tokens: int) -> str:
        return f"{num_tokens:,} ({num_tokens / max(1, self.prompt_tokens):.0%})"
