"""Turns logged requests into a trace's lines."""

from collections.abc import Iterable, Iterator
from itertools import starmap

from vllm_ascend_cache.tools.json_lines import Line
from vllm_ascend_cache.tools.prompts.tokenizing import LogTokenizer
from vllm_ascend_cache.tools.request_log import read_request


class LogTracer:
    def __init__(self, tokenizer: LogTokenizer, block_size: int) -> None:
        self._tokenizer, self._block_size = tokenizer, block_size
        # Another model's name is taken for a LoRA adapter's.
        self.model_names: set[str | None] = set()

    def trace_lines(self, lines: Iterable[Line]) -> Iterator[Line]:
        """One for each prompt. Raises TraceError."""
        size = self._block_size
        for request in starmap(read_request, lines):
            scope = request.scope
            self.model_names.add(scope[0])
            for tokens in self._tokenizer.prompts(request, self._tokenizer.chat_of(request)):
                ids = [hash((scope, *tokens[end - size : end])) for end in range(size, len(tokens) + 1, size)]
                fields = dict(block_size=size, timestamp=request.timestamp, input_length=len(tokens), hash_ids=ids)
                yield request.line_number, fields
