"""Replicas, tiers, several files and request logs, as a user asks for them."""

import gzip
import json
import mmap
import os
import resource
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.ut.tools.replay.test_command import results
from vllm_ascend_cache.common import host_memory
from vllm_ascend_cache.tools.main import main
from vllm_ascend_cache.tools.replay import command, sweep


@pytest.fixture
def sized(trace, model):
    """Each of its two prompts takes half a GiB."""
    return [trace, "--model", model, "--policy", "lru"]


def save(path, *lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return str(path)


def test_sizes_are_for_each_replica_and_rows_name_their_route(capsys, sized):
    rows = results(capsys, *sized, "--replicas", "3", "--blocks", "2")
    assert [(row["replicas"], row["route"], row["blocks"], row["hit_tokens"]) for row in rows] == [
        (3, "round-robin", 2, 0),
        (3, "prefix", 2, 2048),
    ]


def test_rows_gain_fields_only_with_the_options_that_they_describe(capsys, sized):
    released = {"policy", "blocks", "token_hit_rate", "block_size", "hit_tokens", "input_tokens", "gib"}
    assert results(capsys, *sized)[0].keys() == released | {"prefill_seconds_saved"}


def test_hits_are_given_by_tier_for_each_combination_of_sizes(capsys, sized):
    rows = results(capsys, *sized, "--gib", "0.5", "--host-gib", "768MiB", "--disk-gib", "0", "1")
    fields = ("host_gib", "disk_gib", "device_hit_tokens", "host_hit_tokens", "disk_hit_tokens", "hit_tokens")
    assert [[row[name] for name in fields] for row in rows] == [
        [0.75, 0, 0, 1024, 0, 1024],
        [0.75, 1, 0, 1024, 1024, 2048],
    ]


def test_table_shows_tiers_and_the_staging_that_a_disk_gets(capsys, sized):
    assert main(["replay", *sized, "optimal", "--gib", "0.5", "--disk-gib", "1", "--replicas", "3"]) == 0
    printed = capsys.readouterr().out
    assert "8 GiB of RAM to stage" in printed
    lru, optimal = (line.split()[3:12] for line in printed.splitlines() if "round-robin" in line)
    assert lru == ["8", "1", "round-robin", "lru", "40.0%", "0.0%", "0.0%", "40.0%", "1.00x"]
    assert optimal == ["8", "1", "round-robin", "optimal", "40.0%", "-", "-", "-", "1.00x"]


def test_plot_runs_along_the_size_that_varies(sized, tmp_path):
    options = ["--gib", "1", "--host-gib", "0", "2", "--replicas", "2", "--plot", str(tmp_path / "plot.svg")]
    assert main(["replay", *sized, *options]) == 0
    for text in ("Host tier (GiB)", "lru, round-robin", "lru, prefix"):
        assert f"<!-- {text} -->" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(("size", "blocks"), [("16GiB", 64), ("16 gib", 64), ("512MiB", 2), ("1TB", 3725), ("1e1", 40)])
def test_size_may_have_a_unit(capsys, sized, size, blocks):
    assert results(capsys, *sized, "--gib", size)[0]["blocks"] == blocks


@pytest.mark.parametrize(("second_id", "hit_tokens", "warns"), [(1, 512, False), (3, 0, True)])
def test_files_are_merged_and_unrelated_ones_get_a_warning(capsys, tmp_path, second_id, hit_tokens, warns):
    def request(time, block):
        return {"block_size": 512, "unix_time_ms": time, "input_length": 513, "hash_ids": [block]}

    files = save(tmp_path / "a", request(1, 1), request(3, 2)), save(tmp_path / "b", request(2, second_id))
    assert main(["replay", *files, save(tmp_path / "idle"), "--blocks", "1", "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)[0]["hit_tokens"] == hit_tokens
    assert ("VLLM_ASCEND_CACHE_TRACE_SECRET" in printed.err) == warns


def test_request_log_reads_the_same_however_it_was_saved(capsys, tmp_path):
    bodies = [{"prompt": list(range(length))} for length in (300, 400)]
    clean = save(tmp_path / "clean", *bodies)
    batch = "\r\n\r\n".join(json.dumps({"custom_id": "a", "body": body}) for body in bodies)
    (tmp_path / "batch").write_bytes(gzip.compress(batch.encode("utf-8-sig")))
    rows = results(capsys, clean)
    assert (rows[-1]["block_size"], rows[-1]["hit_tokens"], rows[-1]["input_tokens"]) == (128, 256, 700)
    assert results(capsys, str(tmp_path / "batch")) == rows


def test_log_for_several_models_gets_a_warning(capsys, tmp_path):
    log = save(tmp_path / "log", *({"model": name, "prompt": [1]} for name in ("a", "b", "a")))
    assert main(["replay", log]) == 0
    assert "warning: `model` has 2 different values" in capsys.readouterr().err


def allocate_too_much(*_):
    return bytearray(sys.maxsize // 2)


def keep_growing(*_):
    """Each piece is small, so Linux would grant them all."""
    return [bytearray(1 << 20) for _ in range(1024)]


@pytest.mark.parametrize(("work", "room"), [(allocate_too_much, 1 << 40), (keep_growing, 16 << 20)])
def test_running_out_of_memory_is_a_message(capsys, monkeypatch, sized, work, room):
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    monkeypatch.setattr(sweep, "replay_deployment", work)
    monkeypatch.setattr(host_memory, "available", lambda: (room, ""))
    assert main(["replay", *sized]) == 2
    assert "error: out of memory; replay a part" in capsys.readouterr().err
    assert resource.getrlimit(resource.RLIMIT_DATA) == limits


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("{trace} --replicas 0", "whole number from 1 to 256"),
        ("{trace} --route random", "invalid choice"),
        ("{trace} --host-gib 8", "--host-gib needs --model"),
        ("{trace} --model {dir} --disk-gib 1MiB", "--disk-gib 0.000976562 holds no block"),
        ("{trace} --model {dir} --gib 16GiB,32GiB", "such a size as 16GiB"),
        ("{trace} --model {dir} --gib 1,5GiB", "such a size as 16GiB"),
        ("{trace} --model {dir} --host-gib 1 2 3 4 --disk-gib 1 2 3", "at most 64 sizes"),
        ("{trace} {trace}", "given twice"),
        ("{dir}/config.json {dir}/absent", "absent: No such file"),
        ("{trace} {dir}/misfit", "error: {dir}/misfit: line 1: input_length 5000"),
        ("{trace} {dir}/log", "log is a request log and"),
        ("{dir}/log", "log: a request log with text needs --model"),
    ],
)
def test_bad_input_names_its_cause(capsys, sized, args, cause):
    names = dict(trace=sized[0], dir=Path(sized[2]))
    save(names["dir"] / "log", {"prompt": "Hello"})
    save(names["dir"] / "misfit", {"input_length": 5000, "hash_ids": [1]})
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(["replay", *(arg.format(**names) for arg in args.split())]))
    printed = capsys.readouterr()
    assert cause.format(**names) in printed.err
    assert printed.out == ""


class Tokenizer:
    """Reserves far more memory than it touches, as the thread pools of torch and OpenBLAS do."""

    added_tokens_decoder = ()

    def __init__(self, place, config=None, trust_remote_code=False):
        assert config is None, "Transformers picks the tokenizer by the model's own class of configuration"
        self.reserved = mmap.mmap(-1, 512 << 20, mmap.MAP_PRIVATE)

    def __len__(self):
        return 256

    def encode(self, text, **_):
        return list(text.encode())


@pytest.fixture
def text_log(monkeypatch, tmp_path, model):
    transformers = SimpleNamespace(AutoTokenizer=SimpleNamespace(from_pretrained=Tokenizer), PretrainedConfig=None)
    monkeypatch.setitem(sys.modules, "transformers", transformers)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(host_memory, "available", lambda: (64 << 20, ""))
    return [save(tmp_path / "log", *[{"prompt": "a" * 200}] * 2), "--model", model, "--blocks", "4"]


def test_memory_that_a_tokenizer_only_reserves_does_not_count(capsys, text_log):
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    assert results(capsys, *text_log)[0]["hit_tokens"] == 128
    assert resource.getrlimit(resource.RLIMIT_DATA) == limits


def test_memory_is_limited_again_once_the_tokenizer_is_loaded(capsys, monkeypatch, text_log):
    monkeypatch.setattr(sweep, "replay_deployment", keep_growing)
    assert main(["replay", *text_log]) == 2
    assert "error: out of memory" in capsys.readouterr().err


def test_plot_is_drawn_without_the_memory_limit(monkeypatch, sized, tmp_path):
    limits = []
    monkeypatch.setattr(command, "plot", lambda *_: limits.append(resource.getrlimit(resource.RLIMIT_DATA)))
    assert main(["replay", *sized, "--plot", str(tmp_path / "plot.png")]) == 0
    assert limits == [resource.getrlimit(resource.RLIMIT_DATA)]
