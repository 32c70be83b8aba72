import gzip
import io
import json
from pathlib import Path

import pytest

from rigs.traces import read_trace
from vllm_ascend_cache.tools import json_lines
from vllm_ascend_cache.tools.json_lines import TraceError, read_lines
from vllm_ascend_cache.tools.replay import reader
from vllm_ascend_cache.tools.replay.caches.dense import replay
from vllm_ascend_cache.tools.replay.reader import TraceReader


def line(input_length, hash_ids, **others):
    return json.dumps({"timestamp": 0, "input_length": input_length, "hash_ids": hash_ids, **others}) + "\n"


def read(content, block_size=None):
    data = content.encode() if isinstance(content, str) else content
    return read_trace(io.BufferedReader(io.BytesIO(data)), block_size)


FIRST, SECOND = line(1100, [1, 2, 3]), line(1024, [1, 4])
TEXT = FIRST + SECOND


def test_keeps_full_blocks_and_counts_all_tokens():
    block_size, (first, second), num_input_tokens, lengths = read(TEXT)
    assert (len(lengths), sum(lengths)) == (2, 2124)
    assert (block_size, len(first), len(second), num_input_tokens) == (512, 2, 2, 2124)
    assert first[0] == second[0]
    assert first[1] != second[1]


SAVED_AS = {
    "bom": TEXT.encode("utf-8-sig"),
    "joined files": FIRST.encode("utf-8-sig") + SECOND.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "blank lines": f"\n  \n{FIRST}\n\t\n{SECOND}\n\n",
    "no last newline": TEXT.strip(),
    "gzip": gzip.compress(FIRST.encode("utf-8-sig")) + gzip.compress(SECOND.encode()),
    "extra fields": line(1100, [1, 2, 3], turn=2, score=float("nan"), meta={"a": []}) + SECOND,
    "latin-1 in an extra field": TEXT.replace("timestamp", "dur\xe9e").encode("latin-1"),
    "no timestamps": TEXT.replace('"timestamp": 0, ', ""),
    "numbers as floats and strings": line(1100.0, [1.0, 2, 3]) + line("1024", ["1", "4"]),
    "no id for the partial block": line(1100, [1, 2]) + SECOND,
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_reads_a_trace_however_it_was_saved(form):
    assert read(SAVED_AS[form]) == read(TEXT)


def test_equal_id_after_another_prefix_is_another_block():
    first, second, third = read(line(32, [-1, 7]) + line(32, [-2, 7]) + line(32, [2**70, 2**70]), 16).prompts
    assert len({*first, *second, *third}) == 6


def test_block_size_is_inferred_or_stated():
    assert read(line(521, list(range(33)))).block_size == 16
    assert read(line(700, [1, 2], block_size=640)).block_size == 640


BAD_SECOND_LINES = [
    ("hello", "not valid JSON"),
    ('{"input_length": 5, "hash_ids": [1,', "cut short"),
    ('[{"input_length": 5}]', "JSON array"),
    ("# Monday", "no comments"),
    ("7", "Expected `object`"),
    ('{"input_length": 5}', "missing required field `hash_ids`"),
    (line(-1, []), ">= 0.*input_length"),
    (line(True, [1]), "input_length"),
    (line(5.5, [1]), "input_length"),
    (line(5, [None]), r"hash_ids\[0\]"),
    (line(5000, [1]), "takes 10 blocks of 512 tokens, but hash_ids has 1"),
    ('{"a":' * 100_000, "nested too deeply"),
]


@pytest.mark.parametrize(("bad", "cause"), BAD_SECOND_LINES, ids=[cause for _, cause in BAD_SECOND_LINES])
def test_bad_line_is_named_with_its_cause(bad, cause):
    with pytest.raises(TraceError, match=f"^line 3: .*{cause}"):
        read(f"{FIRST}\n{bad}\n{SECOND}")


@pytest.mark.parametrize(
    ("content", "block_size", "cause"),
    [
        ("\n\n", None, "no requests"),
        (TEXT, 128, "line 1: .* fits --block-size 512"),
        (line(5, [1], block_size=16), 128, "line 1: it has blocks of 16 tokens, not of 128"),
        (line(40, [1, 2]), None, "could hold 16 or 32 tokens"),
        (gzip.compress(TEXT.encode(), mtime=0)[:-12], None, "gzip data is damaged"),
        ("version https://git-lfs.github.com/spec/v1\n", None, "git lfs pull"),
    ],
)
def test_unusable_trace_is_refused_with_its_cause(content, block_size, cause):
    with pytest.raises(TraceError, match=cause):
        read(content, block_size)


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_LINE_LENGTH", 20), ("MAX_TEXT_LENGTH", 100), ("MAX_LINES", 1), ("MAX_IDS", 4)]
)
def test_reading_stops_at_a_limit(monkeypatch, limit, value):
    monkeypatch.setattr(reader if limit == "MAX_IDS" else json_lines, limit, value)
    with pytest.raises(TraceError, match=r"line [12]: over the limit"):
        read(TEXT + "never parsed")


def test_trace_that_the_first_release_recorded_still_opens():
    trace = read((Path(__file__).parents[2] / "fixtures/trace-v1.jsonl").read_bytes())
    assert (trace.block_size, trace.input_lengths) == (128, [300, 256, 400])
    assert list(replay(trace.prompts, "lru", 10)) == [0, 1, 2]


def reader_of(*contents):
    several = TraceReader()
    for index, content in enumerate(contents):
        several.add(f"file {index}", read_lines(io.BufferedReader(io.BytesIO(content.encode()))))
    return several


def timed(*requests):
    """Each is a length, which tells it from the others, and its fields."""
    return "".join(json.dumps({"input_length": length, "hash_ids": [1], **more}) + "\n" for length, more in requests)


@pytest.mark.parametrize(
    ("first", "second", "third", "clock", "order"),
    [
        ({"timestamp": 1}, {"timestamp": 3}, {"timestamp": "2"}, "timestamp", [1, 3, 2]),
        ({"timestamp": 3}, {"timestamp": 1}, {"timestamp": 2}, "timestamp", [3, 1, 2]),
        ({"timestamp": 1}, {"timestamp": None}, {"timestamp": 2}, "timestamp", [1, 2, 3]),
        ({"unix_time_ms": 8, "timestamp": 0}, {}, {"unix_time_ms": 7, "timestamp": 5}, "unix_time_ms", [3, 1, 2]),
        ({"unix_time_ms": 8, "timestamp": 0}, {"timestamp": 6}, {"timestamp": 5}, "timestamp", [1, 3, 2]),
        ({"timestamp": 1}, {"timestamp": 3}, {"timestamp": "Monday"}, None, [1, 2, 3]),
    ],
)
def test_files_are_merged_by_the_best_clock_and_keep_their_own_order(first, second, third, clock, order):
    several = reader_of(timed((1, first), (2, second)), "\n", timed((3, third)))
    assert several.clock() == clock
    assert several.merged().input_lengths == order


def test_files_settle_their_block_size_together():
    assert reader_of(line(40, [1, 2]), line(521, list(range(33)))).merged().block_size == 16
    with pytest.raises(TraceError, match="line 1: it has blocks of 32 tokens, not of 16"):
        reader_of(line(5, [1], block_size=16), line(5, [1], block_size=32))
    with pytest.raises(TraceError, match="line 1: input_length 5000") as raised:
        reader_of(TEXT, line(5000, [1]), TEXT).merged()
    assert raised.value.source == "file 1"


def test_limit_on_ids_is_for_all_files_together(monkeypatch):
    monkeypatch.setattr(reader, "MAX_IDS", 6)
    with pytest.raises(TraceError, match="over the limit"):
        reader_of(TEXT, TEXT)
