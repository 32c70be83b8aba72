"""An adapter whose files are gone, bad or changed when a worker reads them fails its own requests, and no others."""

import errno
import itertools
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from rigs import harness, media, tiny_models
from rigs.tiers import BLOCK, EXACT, SEEDED, TierProbe, answer_of, ask, disk, entries, prompt, settle
from tests.e2e.upstream_fixes.support import STOCK, with_tokenizer

# There is room for one adapter, so each evicts the one before.
LORA = dict(enable_lora=True, max_lora_rank=8)
OPTIONS = LORA | dict(skip_tokenizer_init=True, enable_prefix_caching=True)
CAUSE = "lora_request cannot be loaded from"
WEIGHTS = "adapter_model.safetensors"
PROBE = dict(worker_extension_cls=f"{__name__}.LoadProbe")

_numbers = itertools.count(1)


class LoadProbe(TierProbe):
    def fail_the_next_load(self, rank=0):
        """As a network file system may, with files that are as they were."""
        manager = self.model_runner.lora_manager
        load = manager._load_adapter

        def fail(_):
            manager._load_adapter = load
            raise OSError(errno.ESTALE, "Stale file handle")

        if self.rank == rank:
            manager._load_adapter = fail


@pytest.fixture
def adapter(tmp_path):
    """Makes the files of a new adapter, and returns the fields of its `LoRARequest`."""

    def make():
        number = next(_numbers)
        (directory := tmp_path / str(number)).mkdir()
        tiny_models.adapter(directory, seed=number)
        return dict(lora_name=f"tuned{number}", lora_int_id=number, lora_path=str(directory))

    return make


def delete(fields):
    shutil.rmtree(fields["lora_path"])


def cut_short(fields):
    with open(f"{fields['lora_path']}/{WEIGHTS}", "r+b") as file:
        file.truncate(100)


def rewritten(change):
    def rewrite(fields):
        path = f"{fields['lora_path']}/{WEIGHTS}"
        save_file(dict(itertools.starmap(change, load_file(path).items())), path)

    return rewrite


# The first layer still fits, so a worker has set some weights by the time that it fails.
misshape = rewritten(lambda name, weight: (name, weight.repeat(1, 3) if "1.self_attn" in name else weight))
misname = rewritten(lambda name, weight: (name.replace("v_proj", "w_proj"), weight))
retrain = rewritten(lambda name, weight: (name, weight.flip(0)))


def _side_by_side(llm, prompts, adapters):
    requests = [fields and LoRARequest(**fields) for fields in adapters]
    prompts = [{"prompt_token_ids": tokens} for tokens in prompts]
    return llm.generate(prompts, SamplingParams(**SEEDED), lora_request=requests, use_tqdm=False)


def assert_failed(output, cause=""):
    (answer,) = output.outputs
    assert (answer.finish_reason, list(answer.token_ids)) == ("error", [])
    assert answer.stop_reason.startswith(CAUSE) and cause in answer.stop_reason


@pytest.mark.full
def test_stock_ends_the_engine(dense_model, adapter, tmp_path):
    with harness.engine(dense_model, tmp_path, STOCK, **OPTIONS) as engine:
        ask(engine, prompt(9), old := adapter())
        ask(engine, prompt(9), adapter())
        delete(old)
        for fields in old, None:
            with pytest.raises(Exception, match="EngineCore encountered an issue"):
                ask(engine, prompt(9), fields)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("disk")


@pytest.fixture(scope="module")
def engine(dense_model, directory, tmp_path_factory):
    options = OPTIONS | PROBE | dict(kv_offloading_size=0.1, async_scheduling=True)
    env = EXACT | disk(directory)
    with harness.engine(dense_model, tmp_path_factory.mktemp("lora"), env, **options) as running:
        yield running


@harness.full_except_on("0.30")
class TestWithTiers:
    @pytest.mark.parametrize(
        ("spoil", "cause"), [(delete, "No adapter found"), (cut_short, "header"), (misshape, ""), (misname, "w_proj")]
    )
    def test_a_reload_fails_its_requests_alone_and_stores_nothing(self, engine, directory, adapter, spoil, cause):
        old, short, long = adapter(), prompt(9), prompt(2 * BLOCK + 9)
        base, _ = ask(engine, short)
        ask(engine, short, old)
        ask(engine, short, adapter())
        spoil(old)
        settle(engine)
        before = entries(directory)
        *failed, beside = engine.run(_side_by_side, [long, long, short], [old, old, None])
        for output in failed:
            assert_failed(output, cause)
        assert answer_of(beside) == base
        settle(engine)
        assert entries(directory) == before

    def test_a_first_load_that_fails_leaves_no_part_of_the_adapter(self, engine, directory, adapter):
        misshape(bad := adapter())
        with pytest.raises(Exception, match="size"):
            engine.run(_add, bad)
        before = entries(directory)
        for _ in range(2):
            assert_failed(*engine.generate([prompt(2 * BLOCK + 9)], [SEEDED], bad), "size")
        settle(engine)
        assert entries(directory) == before

    def test_a_load_that_fails_once_leaves_nothing_under_the_adapters_hashes(self, engine, adapter):
        good, tokens = adapter(), prompt(2 * BLOCK + 9)
        right, _ = ask(engine, {"prompt_token_ids": tokens, "cache_salt": "apart"}, good)
        ask(engine, prompt(9), adapter())
        engine.probe("fail_the_next_load")
        assert_failed(*engine.generate([tokens], [SEEDED], good), "Stale file handle")
        assert ask(engine, tokens, good) == (right, 0)

    def test_a_reload_in_place_that_fails_leaves_the_old_copy_to_the_others(self, engine, adapter):
        tuned, tokens = adapter(), prompt(9)
        old, _ = ask(engine, tokens, tuned)
        misname(tuned)
        assert_failed(*engine.generate([tokens], [SEEDED], tuned | dict(load_inplace=True)), "w_proj")
        assert ask(engine, tokens, tuned)[0] == old

    def test_changed_files_serve_new_requests_but_none_that_hit_the_old_kv(self, engine, adapter):
        tuned, tokens = adapter(), prompt(BLOCK + 9)
        old, _ = ask(engine, tokens, tuned)
        retrain(tuned)
        assert ask(engine, tokens, tuned) == (old, 0)
        ask(engine, prompt(9), adapter())
        assert_failed(*engine.generate([tokens], [SEEDED], tuned), "changed")
        assert ask(engine, tokens, tuned)[0] != old
        ask(engine, prompt(9), adapter())
        retrain(tuned)
        assert list(map(answer_of, engine.run(_side_by_side, [tokens] * 2, [tuned] * 2))) == [old] * 2


def _add(llm, fields):
    llm.llm_engine.add_lora(LoRARequest(**fields))


@pytest.mark.full
@pytest.mark.line("0.35")
def test_one_rank_fails_a_request_and_its_encoders_output_is_not_kept(vision_model, adapter, tmp_path):
    tuned, question = adapter(), media.prompt("One. ", media.image(1))
    weights = {"A": 0.2 * torch.randn(8, 128).half(), "B": 0.2 * torch.randn(256, 8).half()}
    name = "base_model.model.model.visual.blocks.0.mlp.linear_fc1.lora_{}.weight"
    save_file({name.format(side): one for side, one in weights.items()}, f"{tuned['lora_path']}/{WEIGHTS}")
    options = LORA | PROBE | dict(enable_tower_connector_lora=True, enable_prefix_caching=True, tensor_parallel_size=2)
    # Stock would profile the encoder with adapters' indices that it has not set.
    options |= dict(skip_mm_profiling=True, limit_mm_per_prompt={"video": 0})
    with harness.engine(vision_model, tmp_path, EXACT, **options) as engine:
        right, _ = ask(engine, question, tuned | dict(lora_name="twin", lora_int_id=999))
        assert right != ask(engine, question)[0]
        engine.probe("fail_the_next_load", 1)
        assert_failed(*engine.generate([question], [SEEDED], tuned), "Stale file handle")
        assert ask(engine, question, tuned) == (right, 0)


def _embed(llm, fields):
    (output,) = llm.embed([{"prompt_token_ids": [5, 6, 7]}], lora_request=fields and LoRARequest(**fields))
    return output.outputs.embedding


@pytest.mark.full
def test_an_embedding_raises_the_cause(dense_model, adapter, tmp_path):
    options = LORA | dict(runner="pooling", convert="embed", tokenizer=str(with_tokenizer(tmp_path)["tokenizer"]))
    with harness.engine(dense_model, tmp_path, **options) as engine:
        base = engine.run(_embed, None)
        misshape(bad := adapter())
        with pytest.raises(Exception, match=CAUSE):
            engine.run(_embed, bad)
        assert engine.run(_embed, None) == base


@pytest.mark.full
def test_a_server_tells_the_cause(dense_model, adapter, tmp_path):
    old, new = adapter(), adapter()
    env = harness.FORK | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with harness.server(dense_model, tmp_path, env, **LORA, **with_tokenizer(tmp_path)) as server:
        for fields in old, new:
            assert server.post("/v1/load_lora_adapter", **fields).status_code == 200
        delete(old)
        body = dict(model=old["lora_name"], prompt="One", max_tokens=2)
        refused = server.post("/v1/completions", **body, n=2)
        assert refused.status_code == 400 and CAUSE in refused.text
        assert CAUSE in server.stream("/v1/completions", **body)[-1]["error"]["message"]
        assert server.complete(**body | dict(model=new["lora_name"]))["finish_reason"] == "length"
