"""One dense engine with a host tier and a disk, and a second one on the same directory."""

import errno
import os
import re

import pytest

from rigs import harness, tiny_models
from rigs.commands import run_in_process
from rigs.tiers import (
    BLOCK,
    EXACT,
    IS_SIMULATED,
    SEEDED,
    answer_of,
    ask,
    count,
    disk,
    entries,
    prompt,
    reset,
    settle,
    start,
    wipe,
)

OPTIONS = dict(skip_tokenizer_init=True, max_num_batched_tokens=200, max_model_len=768, num_gpu_blocks_override=9)
NO_CONVERSIONS = [0 if IS_SIMULATED else None]
NO_RESERVE = {"VLLM_ASCEND_CACHE_DECODE_RESERVE": "0"}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("disk")


@pytest.fixture(scope="module")
def first(dense_model, directory, tmp_path_factory):
    env = EXACT | NO_RESERVE | disk(directory)
    options = OPTIONS | dict(kv_offloading_size=0.1, async_scheduling=True, enable_lora=True, max_lora_rank=8)
    with start(dense_model, tmp_path_factory.mktemp("first"), env, **options) as running:
        yield running


@pytest.fixture(scope="module")
def second(first, dense_model, directory, tmp_path_factory):
    """With a disk alone, and in a process that inherits nothing."""
    env = EXACT | disk(directory) | {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    with start(dense_model, tmp_path_factory.mktemp("second"), env, **OPTIONS, async_scheduling=False) as running:
        yield running


def stored(engine, directory, length=3 * BLOCK + 9):
    """A new prompt, its answer, and its files."""
    settle(engine)
    before, tokens = entries(directory), prompt(length)
    answer, cached = ask(engine, tokens)
    settle(engine)
    assert cached == 0
    return tokens, answer, sorted(entries(directory) - before)


def test_start_up_says_what_is_on_and_how_long_a_prompt_fits(first):
    assert "KV tiers (host, disk)" in first.log()
    assert re.search(r"the host holds 409 blocks .* restored whole has 52,352 tokens", first.log())


def test_the_host_restores_the_same_bytes_and_so_the_same_answer(first):
    tokens, before = prompt(4 * BLOCK + 9), count(first, "host", "hits")
    ask(first, prompt(2 * BLOCK))  # Stock converts its attention masks once.
    wipe(first)
    first.probe("start_counting")
    cold, cached = ask(first, tokens)
    settle(first)
    assert cached == 0 and first.probe("num_conversions") == NO_CONVERSIONS
    computed = first.probe("block_digests")

    wipe(first)
    first.probe("start_counting")
    assert ask(first, tokens) == (cold, 4 * BLOCK)
    assert first.probe("num_conversions") == NO_CONVERSIONS
    assert first.probe("block_digests") == computed and len(computed[0][0]) == 4
    assert count(first, "host", "hits") - before == 4 * BLOCK


def test_a_restore_into_a_used_pool_gets_ascending_blocks_so_that_copies_merge(first):
    wipe(first)
    prompts = [prompt(5 * BLOCK + 9) for _ in range(3)]
    answers = [ask(first, tokens)[0] for tokens in prompts]
    for tokens, answer in zip(prompts, answers, strict=True):
        first.probe("note_next_load")
        assert ask(first, tokens) == (answer, 5 * BLOCK)
        (blocks,) = first.probe("noted_blocks")
        assert len(blocks) > 2 and blocks == sorted(blocks)


def test_a_prompt_of_whole_blocks_is_restored_whole(first):
    cold, _ = ask(first, tokens := prompt(2 * BLOCK))
    wipe(first)
    assert ask(first, tokens) == (cold, 2 * BLOCK)


def test_a_hit_may_begin_on_the_device_and_go_on_in_the_host(first):
    cold, _ = ask(first, tokens := prompt(3 * BLOCK + 9))
    wipe(first)
    assert ask(first, tokens[: BLOCK + 1])[1] == BLOCK
    before = count(first, "host", "hits")
    assert ask(first, tokens) == (cold, 3 * BLOCK)
    assert count(first, "host", "hits") - before == 2 * BLOCK


def moved(engine):
    settle(engine)
    return [count(engine, tier, name) for tier in ("host", "disk") for name in ("read_bytes", "written_bytes", "hits")]


def test_a_full_hit_on_the_device_moves_nothing(first):
    cold, _ = ask(first, tokens := prompt(2 * BLOCK))
    before = moved(first)
    assert ask(first, tokens) == (cold, BLOCK)
    assert moved(first) == before


def test_prompt_logprobs_are_computed_and_not_restored(second):
    tokens = prompt(2 * BLOCK + 9)
    (cold,) = second.generate([tokens], [SEEDED | dict(prompt_logprobs=0)])
    wipe(second)
    before = moved(second)
    (again,) = second.generate([tokens], [SEEDED | dict(prompt_logprobs=0)])
    assert again.prompt_logprobs == cold.prompt_logprobs and moved(second) == before


def test_a_salt_keeps_its_blocks_apart(first):
    tokens = prompt(BLOCK + 9)
    for salt, cached in [("a", 0), ("b", 0), ("a", BLOCK)]:
        wipe(first)
        assert ask(first, {"prompt_token_ids": tokens, "cache_salt": salt})[1] == cached


def test_a_preempted_request_resumes_from_the_host_with_its_output(first):
    # No prompt fills a block, so all that is restored holds output. Each ends in two blocks, and eight are usable.
    prompts, options = [prompt(BLOCK - 3 - 6 * index) for index in range(6)], SEEDED | dict(max_tokens=45)
    alone = [ask(first, {"prompt_token_ids": tokens, "cache_salt": "alone"}, **options)[0] for tokens in prompts[-3:]]
    before = first.metric("vllm:num_preemptions"), count(first, "host", "hits")
    long = [prompt(2 * BLOCK - 20 - index) for index in range(2)]
    together = first.generate(long + prompts[-3:][::-1], [options] * 5)
    assert [answer_of(output) for output in together[:1:-1]] == alone
    assert first.metric("vllm:num_preemptions") > before[0] and count(first, "host", "hits") > before[1]


def abort_after(llm, prompts, steps):
    from vllm import SamplingParams

    engine = llm.llm_engine
    for index, tokens in enumerate(prompts):
        engine.add_request(f"doomed-{index}", {"prompt_token_ids": tokens}, SamplingParams(max_tokens=50))
    for _ in range(steps):
        engine.step()
    engine.abort_request([f"doomed-{index}" for index in range(len(prompts))])


def test_aborts_in_mid_transfer_leave_nothing_pinned(first, second, directory):
    cases = [stored(first, directory) for _ in range(3)]
    for engine in (first, second):
        for steps in (0, 0, 1, 2):
            wipe(engine)
            engine.run(abort_after, [tokens for tokens, _, _ in cases] + [prompt(3 * BLOCK)], steps)
            settle(engine)
        wipe(engine)
        assert [ask(engine, tokens) for tokens, _, _ in cases] == [(answer, 3 * BLOCK) for _, answer, _ in cases]


def test_another_engine_restores_from_the_disk(first, second, directory):
    tokens, answer, files = stored(first, directory)
    before = count(second, "disk", "hits")
    wipe(second)
    assert len(files) == 3 and ask(second, tokens) == (answer, 3 * BLOCK)
    assert count(second, "disk", "hits") - before == 3 * BLOCK
    if harness.LINE == "0.35":
        assert second.metric("vllm:prompt_tokens_cached_by_source", source="disk") >= 3 * BLOCK


def flip_a_bit(files):
    data = bytearray(files[0].read_bytes())
    data[len(data) // 2] ^= 1
    files[0].write_bytes(data)


def swap(files):
    one, other = (file.read_bytes() for file in files[:2])
    files[0].write_bytes(other)
    files[1].write_bytes(one)


DAMAGE = {
    "bit-flipped": flip_a_bit,
    "swapped": swap,
    "truncated": lambda files: os.truncate(files[0], files[0].stat().st_size // 2),
    "empty": lambda files: os.truncate(files[0], 0),
    "deleted": lambda files: files[0].unlink(),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_a_counted_miss_and_is_then_repaired(first, second, directory, kind):
    tokens, answer, files = stored(first, directory)
    whole, before = [file.read_bytes() for file in files], count(second, "disk", "damaged_blocks")
    DAMAGE[kind](files)
    wipe(second)
    again, cached = ask(second, tokens)
    assert again == answer and cached < 3 * BLOCK
    assert count(second, "disk", "damaged_blocks") - before == {"swapped": 2, "deleted": 0}.get(kind, 1)
    settle(second)
    assert [file.read_bytes() for file in files] == whole


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS], ids=os.strerror)
def test_a_disk_that_takes_no_writes_drops_them_and_is_still_read(first, second, directory, code):
    tokens, answer, _ = stored(first, directory)
    before = count(second, "disk", "dropped_blocks")
    second.probe("fail_new_files", str(directory), code)
    try:
        fresh, computed, files = stored(second, directory)
        assert not files and count(second, "disk", "dropped_blocks") - before == 3
        assert ask(second, tokens) == (answer, 3 * BLOCK) and ask(first, fresh) == (computed, 0)
        settle(first)
    finally:
        second.probe("fail_new_files", str(directory), 0)
    assert len(stored(second, directory)[2]) == 3


def test_each_adapter_has_its_own_blocks_by_its_contents(first, tmp_path):
    tokens = prompt(2 * BLOCK + 9)

    def with_adapter(number, **fields):
        return ask(first, tokens, dict(lora_name="same", lora_int_id=number, lora_path=str(tmp_path), **fields))

    plain, _ = ask(first, tokens)
    tiny_models.adapter(tmp_path, seed=1)
    old, cached = with_adapter(1)
    assert old != plain and cached == 0
    wipe(first)
    assert with_adapter(1) == (old, 2 * BLOCK)

    # The engine goes on with the weights that it has, and must not store their KV as that of the new files.
    tiny_models.adapter(tmp_path, seed=2)
    assert with_adapter(1) == (old, 0)
    new, cached = with_adapter(1, load_inplace=True)
    assert new not in (old, plain) and cached == 0
    wipe(first)
    assert with_adapter(2)[0] == new
    wipe(first)
    assert with_adapter(1) == (new, 2 * BLOCK)


def _beside_an_adapter(llm, tokens, path):
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    prompts = [{"prompt_token_ids": ids} for ids in (prompt(9), tokens)]
    options = [SamplingParams(**SEEDED | dict(max_tokens=60)), SamplingParams(**SEEDED)]
    return answer_of(llm.generate(prompts, options, lora_request=[LoRARequest("tuned", 9, path), None])[1])


def test_the_base_model_is_not_changed_by_an_adapter_in_its_batch(first, second, tmp_path):
    tiny_models.adapter(tmp_path, seed=3)
    tokens = prompt(2 * BLOCK + 9)
    alone, _ = ask(first, {"prompt_token_ids": tokens, "cache_salt": "alone"})
    assert first.run(_beside_an_adapter, tokens, str(tmp_path)) == alone
    settle(first)
    assert ask(second, tokens) == (alone, 2 * BLOCK)


def test_an_external_reset_reaches_every_tier_and_every_engine(first, second, directory):
    (tokens, answer, _), (other, other_answer, _) = stored(first, directory), stored(second, directory)
    assert ask(second, other) == (other_answer, 3 * BLOCK)
    reset(first, external=True)
    assert ask(first, tokens) == (answer, 0) and ask(second, other) == (other_answer, 0)
    settle(first)
    assert ask(second, tokens) == (answer, 3 * BLOCK)


def test_an_erased_tenant_is_cold_on_both_engines_and_another_still_hits(first, second, directory):
    tokens = prompt(2 * BLOCK + 9)

    def hits(engine, salt, nearest="device"):
        options = SEEDED | {"extra_args": {"cache_from": nearest}}
        (output,) = engine.generate([{"prompt_token_ids": tokens, "cache_salt": salt}], [options])
        settle(engine)
        answers.append(answer_of(output))
        return [name for name, count in output.kv_transfer_params["ascend_cache_hits"].items() if count]

    answers = []
    assert [hits(first, salt) for salt in ("erased", "other")] == [[], []]
    assert [hits(second, salt) for salt in ("erased", "other")] == [["disk"], ["disk"]]
    before = entries(directory)
    assert run_in_process("store", "clear", directory, "--salt", "erased") == 0
    assert len(before - entries(directory)) == 2
    assert [hits(first, "other", name) for name in ("device", "host", "disk")] == [["device"], ["host"], ["disk"]]
    assert [hits(first, "erased", "host"), hits(second, "erased"), hits(second, "erased")] == [[], ["disk"], ["device"]]
    assert answers == [answers[0]] * len(answers)


def test_new_weights_find_nothing_old_and_leave_nothing_for_the_old(first, second, directory):
    tokens, old, _ = stored(first, directory)
    second.probe("reload", 2.0)
    new, cached = ask(second, tokens)
    assert new != old and cached == 0
    wipe(second)
    assert ask(second, tokens) == (new, 3 * BLOCK)
    fresh, _, files = stored(second, directory)
    assert files and ask(first, fresh)[1] == 0


def test_prompt_logprobs_are_those_of_each_requests_own_adapter(first, tmp_path):
    tiny_models.adapter(tmp_path, seed=5, with_head=True)
    tokens, adapter = prompt(BLOCK + 90), dict(lora_name="head", lora_int_id=8, lora_path=str(tmp_path))
    (base, adapted), expected = first.run(_scores_side_by_side, tokens, adapter), []
    for each in None, adapter:
        options = [dict(max_tokens=1, logprob_token_ids=[tokens[at]], detokenize=False) for at in (3, -1)]
        outputs = first.generate([tokens[:3], tokens[:-1]], options, each)
        expected.append(
            [one.outputs[0].logprobs[0][tokens[at]].logprob for one, at in zip(outputs, (3, -1), strict=True)]
        )
    assert [[scores[2], scores[-1]] for scores in (base, adapted)] == [pytest.approx(one, abs=0.02) for one in expected]
    assert expected[0] != pytest.approx(expected[1], abs=0.2)


def _scores_side_by_side(llm, tokens, adapter):
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    params = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    outputs = llm.generate(
        [{"prompt_token_ids": tokens}] * 2, params, lora_request=[None, LoRARequest(**adapter)], use_tqdm=False
    )
    return [
        [row[token].logprob for token, row in zip(tokens[1:], one.prompt_logprobs[1:], strict=True)] for one in outputs
    ]


@pytest.mark.parametrize(
    ("file", "contents", "cause"),
    [
        ("adapter_config.json", None, "adapter_config.json"),
        ("adapter_config.json", '{"r": 64, "lora_alpha": 8, "target_modules": ["k_proj"]}', "max_lora_rank"),
        ("adapter_model.safetensors", None, "adapter_model.safetensors"),
        ("adapter_model.safetensors", "cut short", "header"),
    ],
)
def test_an_adapter_that_cannot_be_loaded_fails_its_request_alone(first, tmp_path, file, contents, cause):
    tiny_models.adapter(tmp_path, seed=4)
    (tmp_path / file).write_text(contents) if contents else (tmp_path / file).unlink()
    with pytest.raises(Exception, match=f"lora_request cannot be loaded .*{cause}"):
        ask(first, prompt(9), dict(lora_name="broken", lora_int_id=77, lora_path=str(tmp_path)))
    assert ask(first, prompt(9))[0]
