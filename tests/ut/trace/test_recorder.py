import errno
import json
import os
from types import SimpleNamespace

import pytest

from rigs.traces import read_trace
from vllm_ascend_cache import settings
from vllm_ascend_cache.tools.replay.caches.dense import replay
from vllm_ascend_cache.trace import recorder
from vllm_ascend_cache.trace.recorder import TraceRecorder


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.jsonl"


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(recorder.logger, "warning", lambda text, *args: messages.append(text % args))
    return messages


def record(path, *prompts, max_bytes=10_000):
    writer = TraceRecorder(path, 640, max_bytes)
    for block_hashes in prompts:
        writer.write(block_hashes, 640 * len(block_hashes) + 1, 3)
    writer.close()


def hits(path):
    with path.open("rb") as file:
        trace = read_trace(file)
    assert trace.block_size == 640
    return list(replay(trace.prompts, "lru", 100))


def test_replay_reads_back_the_prefixes_and_the_block_size(path):
    record(path, [b"a", b"ab"], [b"a", b"ac"], [b"a", b"ab"])
    assert hits(path) == [0, 1, 2]


def test_file_is_owner_only_and_holds_only_numbers(path):
    path.touch(0o644)
    writer = TraceRecorder(path, 4, 1000)
    writer.write([b"prompt", b"output"], 4, 5)
    writer.close()
    fields = json.loads(path.read_text())
    assert path.stat().st_mode & 0o777 == 0o600
    assert sorted(fields) == ["block_size", "hash_ids", "input_length", "output_length", "timestamp", "unix_time_ms"]
    assert [0 <= block_id < 2**53 for block_id in fields["hash_ids"]] == [True]


def test_restart_appends_under_new_ids_and_drops_a_torn_line(path):
    record(path, [b"a"], [b"a"])
    with path.open("a") as file:
        file.write('{"block_size":640,"timest')
    record(path, [b"a"], [b"a"])
    assert hits(path) == [0, 1, 0, 1]


def test_size_limit_holds_across_restarts_with_one_warning_each(path, warnings):
    for _ in range(2):
        record(path, *[[b"a"]] * 50, max_bytes=500)
    assert 300 < path.stat().st_size <= 500
    assert hits(path)[:2] == [0, 1]
    assert len(warnings) == 2
    assert "limit of 500 bytes" in warnings[0]


def no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("full_write", [no_space, lambda fd, data, write=os.write: write(fd, data[:9])])
def test_full_disk_stops_the_recording_and_leaves_whole_lines(path, monkeypatch, warnings, full_write):
    writer = TraceRecorder(path, 640, 10_000)
    writer.write([b"a"], 640, 1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", full_write)
        writer.write([b"a"], 640, 1)
    writer.write([b"a"], 640, 1)
    assert (hits(path), len(warnings)) == ([0], 1)


def test_disk_that_is_full_at_the_start_does_not_raise(path, monkeypatch, warnings):
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", no_space)
        writer = TraceRecorder(path, 640, 10_000)
    writer.write([b"a"], 640, 1)
    assert not path.exists()
    assert "No space left" in warnings[0]


@pytest.mark.parametrize(
    ("prepare", "cause"),
    [
        (lambda path: path.mkdir(), "Is a directory"),
        (lambda path: path.parent.rmdir(), "No such file"),
        (lambda path: path.symlink_to("elsewhere"), "symbolic link"),
        (os.mkfifo, "not a regular file"),
        (lambda path: record(path, [b"a"]), "not a recorded trace of 128-token blocks"),
    ],
)
def test_unusable_path_is_refused_with_its_cause(path, prepare, cause):
    prepare(path)
    with pytest.raises(ValueError, match=cause):
        TraceRecorder(path, 128, 1000)


def test_another_file_is_left_as_it_was(path):
    path.write_text("my notes")
    with pytest.raises(ValueError, match="not a recorded trace"):
        TraceRecorder(path, 128, 1000)
    assert path.read_text() == "my notes"


def test_only_recorders_with_one_secret_agree_on_ids(tmp_path):
    ids = []
    for index, secret in enumerate(["hunter2" * 20, "hunter2" * 20, os.fsdecode(b"hunter2\xff"), None, None]):
        writer = TraceRecorder(path := tmp_path / str(index), 4, 1000, secret)
        writer.write([b"a"], 4, 1)
        writer.close()
        assert "hunter2" not in path.read_text()
        ids += json.loads(path.read_text())["hash_ids"]
    assert ids[0] == ids[1]
    assert len(set(ids)) == 4


def test_wall_clock_time_is_the_arrivals(path, monkeypatch):
    monkeypatch.setattr(recorder, "time", SimpleNamespace(monotonic=lambda: 50.0, time=lambda: 1_700_000_000.0))
    writer = TraceRecorder(path, 4, 1000)
    writer.write([b"a"], 4, 1, arrival=47.5)
    writer.close()
    assert json.loads(path.read_text())["unix_time_ms"] == 1_699_999_997_500


def test_secret_is_never_shown():
    name = settings.variable("trace_secret")
    options = settings.parse({name: "hunter2"})
    assert "hunter2" not in f"{options!r} {options.trace_secret}"
