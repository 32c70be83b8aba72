"""Reads one trace from an open file, as `vllm-ascend-cache replay` reads several."""

import io

from vllm_ascend_cache.tools.json_lines import read_lines
from vllm_ascend_cache.tools.replay.reader import Trace, TraceReader


def read_trace(file: io.BufferedReader, block_size: int | None = None) -> Trace:
    reader = TraceReader(block_size)
    reader.add("", read_lines(file))
    return reader.merged()
