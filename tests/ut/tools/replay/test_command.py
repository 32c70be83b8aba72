"""The replay loop, and the command as a user runs it."""

import functools
import gzip
import itertools
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_ascend_cache import eviction
from vllm_ascend_cache.tools.main import main
from vllm_ascend_cache.tools.replay.caches.dense import replay


def test_prompt_longer_than_the_cache_hits_only_its_head():
    assert list(replay([[1, 2, 3]] * 2, "default", 2)) == [0, 2]


def best_possible(prompts, capacity):
    """Try every choice of blocks to keep."""

    @functools.cache
    def best_from(index, cached):
        if index == len(prompts):
            return 0
        prompt = prompts[index][:capacity]
        others = cached.difference(prompt)
        choices = itertools.combinations(others, min(len(others), capacity - len(prompt)))
        later = max(best_from(index + 1, frozenset((*prompt, *kept))) for kept in choices)
        return len(list(itertools.takewhile(cached.__contains__, prompt))) + later

    return best_from(0, frozenset())


@pytest.mark.parametrize("seed", range(20))
def test_optimal_equals_an_exhaustive_search(seed):
    rng = random.Random(seed)
    prompts = [list(itertools.accumulate(rng.choices("ab", k=rng.randint(0, 4)))) for _ in range(14)]
    capacity = rng.randint(2, 6)
    assert sum(replay(prompts, "optimal", capacity)) == best_possible(prompts, capacity)


def results(capsys, *args):
    assert main(["replay", *args, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_command_offers_every_policy_that_serves(capsys, trace):
    policies = [*eviction.POLICIES, "optimal"]
    assert [row["policy"] for row in results(capsys, trace, "--blocks", "4", "--policy", *policies)] == policies


def test_hit_rate_is_full_block_tokens_over_all_input_tokens(capsys, trace):
    rows = results(capsys, trace, "--blocks", "2", "3", "4", "--block-size", "512", "--policy", "lru")
    assert [(row["policy"], row["blocks"], row["token_hit_rate"]) for row in rows] == [
        ("lru", 2, 0.0),
        ("lru", 3, 0.2),
        ("lru", 4, 0.4),
    ]


def test_table_needs_no_option_and_ends_where_everything_fits(capsys, trace):
    assert main(["replay", trace]) == 0
    assert capsys.readouterr().out.splitlines()[-1].split() == ["4", "2,048", "lru", "40.0%", "1.00x"]


def test_model_turns_gib_into_blocks_and_hits_into_seconds(capsys, trace, model):
    row = results(capsys, trace, "--model", model, "--gib", "1.1", "--prefill-speed", "512")[0]
    assert (row["blocks"], row["gib"], row["prefill_seconds_saved"]) == (4, 1.0, 4.0)


def test_hybrid_hits_end_on_a_state_which_takes_room(capsys, trace, model):
    config = Path(model, "config.json")
    linear = {"conv_kernel_dim": 1, "key_head_dim": 640, "value_head_dim": 128, "num_key_heads": 1}
    fields = {f"linear_{name}": value for name, value in {**linear, "num_value_heads": 64}.items()}
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    rows = results(capsys, trace, "--model", model, "--policy", "lru", "--blocks", "4", "10", "20")
    # In the model's blocks: too few for one request, enough for one but not for a second state, and enough for all.
    assert [row["hit_tokens"] for row in rows] == [0, 0, 2 * 640]


def test_reads_gzip_from_standard_input_without_vllm(trace):
    script = "import sys; sys.modules['vllm'] = None; from vllm_ascend_cache.tools.main import main; sys.exit(main())"
    done = subprocess.run(
        [sys.executable, "-c", script, "replay", "-", "--blocks", "4", "--json"],
        input=gzip.compress(Path(trace).read_bytes()),
        capture_output=True,
        cwd=Path(__file__).parents[4],
    )
    assert (done.returncode, done.stderr) == (0, b"")
    assert json.loads(done.stdout)[0]["token_hit_rate"] == 0.4


def test_plot_shows_the_files_name_as_text(trace, tmp_path):
    assert main(["replay", trace, "--plot", str(tmp_path / "plot.svg")]) == 0
    assert Path(trace).name in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["{dir}/absent\x1b"], r"absent\x1b: No such file"),
        (["{dir}"], "Is a directory"),
        (["{dir}/config.json"], "config.json: line 1: Object missing required field `input_length`"),
        (["{trace}", "--blocks", "0"], "whole number from 1"),
        (["{trace}", "--blocks", *map(str, range(1, 70))], "at most 64 sizes"),
        (["{trace}", "--gib", "nan"], "not a plain number"),
        (["{trace}", "--gib", "8"], "--gib needs --model"),
        (["{trace}", "--gib", "0.1", "--model", "{dir}"], "holds no block"),
        (["{trace}", "--model", "{dir}/absent"], "no such directory"),
        (["{trace}", "--plot", "{dir}/plot.txt"], "must end in"),
        (["{trace}", "--plot", "{dir}/absent/plot.png"], "no directory"),
    ],
)
def test_bad_input_names_its_cause(capsys, trace, model, args, cause):
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(["replay", *(arg.format(trace=trace, dir=model) for arg in args)]))
    printed = capsys.readouterr()
    assert cause in printed.err
    assert printed.out == ""
