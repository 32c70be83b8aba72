"""What a run of `warm` did. The fields are those of its `--json`."""

from dataclasses import dataclass, field
from typing import TypedDict

from vllm_ascend_cache.tools.client import Reply

MOST_LISTED_FAILURES = 1000


class Failure(TypedDict):
    line: int
    error: str


@dataclass
class Summary:
    warmed_lines: int = 0
    failed_lines: int = 0
    # Those with `cache_store: 0`.
    skipped_lines: int = 0
    prompt_tokens: int = 0
    # None if the server never said.
    cached_tokens: int | None = None
    cached_tokens_by_cache: dict[str, int] = field(default_factory=dict)
    seconds: float = 0
    failures: list[Failure] = field(default_factory=list)
    # Why it stopped before the end of the file.
    error: str | None = None

    @property
    def num_lines(self) -> int:
        return self.warmed_lines + self.failed_lines + self.skipped_lines

    def add_reply(self, reply: Reply) -> None:
        self.prompt_tokens += reply.usage.num_prompt_tokens
        for cache, num_tokens in reply.hits.items():
            self.cached_tokens = (self.cached_tokens or 0) + num_tokens
            self.cached_tokens_by_cache[cache] = self.cached_tokens_by_cache.get(cache, 0) + num_tokens

    def add_failure(self, line: int, error: str) -> None:
        self.failed_lines += 1
        if len(self.failures) < MOST_LISTED_FAILURES:
            self.failures.append(Failure(line=line, error=error))

    def text(self) -> str:
        lines = [f"Warmed {self.warmed_lines:,} line(s) in {self.seconds:.1f} s; {self.failed_lines:,} failed."]
        if self.skipped_lines:
            lines.append(f"Skipped {self.skipped_lines:,} line(s) with cache_store 0, which asks not to be cached.")
        if self.prompt_tokens:
            lines.append(f"Prompt tokens: {self.prompt_tokens:,}. {self._cached()}")
        return "\n".join(lines)

    def _cached(self) -> str:
        if self.cached_tokens is None:
            return "The server did not report its cache hits; it needs this version of the plugin."
        places = ", ".join(f"{cache} {count:,}" for cache, count in self.cached_tokens_by_cache.items())
        share = self.cached_tokens / self.prompt_tokens
        return f"Already cached: {self.cached_tokens:,} ({share:.0%}): {places}."
