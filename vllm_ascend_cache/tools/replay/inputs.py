"""From the files on the command line to one trace."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

from tqdm import tqdm

from vllm_ascend_cache.settings import variable
from vllm_ascend_cache.tools.json_lines import MAX_TEXT_LENGTH, TraceError, name_of, open_input, read_lines
from vllm_ascend_cache.tools.options import Refusal
from vllm_ascend_cache.tools.prompts.loading import load_tokenizer
from vllm_ascend_cache.tools.prompts.tokenizing import LogTokenizer
from vllm_ascend_cache.tools.replay.logs import LogTracer
from vllm_ascend_cache.tools.replay.model import BLOCK_STEP
from vllm_ascend_cache.tools.replay.reader import Trace, TraceReader
from vllm_ascend_cache.tools.request_log import is_request

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Inputs(NamedTuple):
    trace: Trace
    # How the files were put together, for the summary.
    notes: list[str]
    # What may make the result wrong.
    warnings: list[str]


def read_inputs(
    paths: Sequence[str],
    block_size: int | None,
    model: str | None,
    loading: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Inputs:
    """A tokenizer, if one is needed, is loaded within `loading`. Raises Refusal."""

    def load() -> "PreTrainedTokenizerBase":
        with loading():
            return load_tokenizer(model)

    _check_files(paths)
    reader = TraceReader(block_size)
    tracer = LogTracer(tokenizer := LogTokenizer(load), block_size or BLOCK_STEP)
    # The first file of each kind, by whether it is a request log.
    kinds: dict[bool, str] = {}
    for path in paths:
        name = name_of(path)
        with _naming(name), open_input(path) as file:
            rest = read_lines(file)
            if (first := next(rest, None)) is None:
                continue
            is_log = is_request(first[1])
            kinds.setdefault(is_log, name)
            if len(kinds) > 1:
                raise Refusal(f"{kinds[True]} is a request log and {kinds[False]} is a trace; give only one kind")
            with tqdm(itertools.chain([first], rest), "Reading", unit="req", leave=False, disable=None) as lines:
                reader.add(name, tracer.trace_lines(lines) if is_log else lines)
    with _naming(", ".join(map(name_of, paths))):
        trace = reader.merged()

    notes, warnings = [], []
    if len(paths) > 1:
        order = f"merged by {clock}" if (clock := reader.clock()) else "one after another, since not all have times"
        notes.append(f"{len(paths):,} files, {order}.")
    if False in kinds and reader.are_files_unrelated():
        warnings.append(f"no two files share a prefix; engines must record with the same {variable('trace_secret')}")
    if (num_names := len(tracer.model_names)) > 1:
        warnings.append(f"`model` has {num_names:,} different values; like LoRA adapters, they share no blocks")
    return Inputs(trace, notes, warnings + tokenizer.warnings())


def _check_files(paths: Sequence[str]) -> None:
    """Before any is read, which can take minutes."""
    seen: set[tuple[int, int]] = set()
    for path in paths:
        with _naming(name_of(path)):
            status = os.stat(0 if path == "-" else path)
            if status.st_size > MAX_TEXT_LENGTH:
                raise TraceError(f"it is over the limit of {MAX_TEXT_LENGTH >> 30} GiB; replay a part of the trace")
            if (status.st_dev, status.st_ino) in seen:
                raise TraceError("it is given twice")
            seen.add((status.st_dev, status.st_ino))


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except TraceError as error:
        raise Refusal(f"{error.source or name}: {error}") from None
    except OSError as error:
        raise Refusal(f"{name}: {error.strerror}") from None
