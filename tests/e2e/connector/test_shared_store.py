"""A prefill instance and a decode instance that share only a Valkey server."""

import subprocess
import sys

import psutil
import pytest
from vllm.config import KVTransferConfig

from rigs import servers
from rigs.harness import EXAMPLES
from rigs.tiers import BLOCK, EXACT, SEEDED, ask, count, prompt, settle, start
from rigs.waiting import wait_until
from vllm_ascend_cache.tools.main import main

PASSWORD = "correct-horse"
LENGTH = 3 * BLOCK + 9


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with servers.Valkey(tmp_path_factory.mktemp("valkey"), "--user", "kv", "on", f">{PASSWORD}", "~*", "+@all") as one:
        yield one


def instance(role, store, model, directory):
    url = store.url.replace("//", f"//kv:{PASSWORD}@")
    env = EXACT | {"VLLM_ASCEND_CACHE_STORE_URL": url, "VLLM_ASCEND_CACHE_TIER_TIMEOUT": "2"}
    transfer = KVTransferConfig("AscendCacheConnector", kv_role=role)
    env |= {"VLLM_LOGGING_LEVEL": "DEBUG"} if role == "kv_consumer" else {}
    return start(model, directory, env, kv_transfer_config=transfer, skip_tokenizer_init=True)


@pytest.fixture(scope="module")
def prefill(store, dense_model, tmp_path_factory):
    with instance("kv_producer", store, dense_model, tmp_path_factory.mktemp("prefill")) as running:
        yield running


@pytest.fixture(scope="module")
def decode(store, dense_model, tmp_path_factory):
    with instance("kv_consumer", store, dense_model, tmp_path_factory.mktemp("decode")) as running:
        yield running


def alone(engine, tokens):
    """A single instance's answer, under a salt that keeps its blocks from everybody else."""
    answer, cached = ask(engine, {"prompt_token_ids": tokens, "cache_salt": "alone"})
    assert cached == 0
    settle(engine)
    return answer


def hand_over(prefill, tokens):
    """As vllm-ascend's example proxy does."""
    params = dict(do_remote_decode=True, do_remote_prefill=False, remote_engine_id=None, remote_block_ids=None)
    options = SEEDED | dict(max_tokens=1, min_tokens=1, extra_args={"kv_transfer_params": params})
    (output,) = prefill.generate([tokens], [options])
    return dict(extra_args={"kv_transfer_params": output.kv_transfer_params})


def take_over(decode, tokens, promise):
    """The answer, and the tokens that the store gave. On 0.35, `num_cached_tokens` is then the prefill instance's."""
    before = count(decode, "store", "hits")
    return ask(decode, tokens, **promise)[0], count(decode, "store", "hits") - before


def test_one_instance_answers_a_prompt_that_only_the_other_computed(prefill, decode):
    answer, _ = ask(prefill, tokens := prompt(LENGTH))
    settle(prefill)
    assert ask(decode, tokens) == (answer, 3 * BLOCK) and count(decode, "store", "hits") == 3 * BLOCK


def test_after_one_token_and_silence_the_decoder_computes_only_the_tail(prefill, decode):
    expected = alone(decode, tokens := prompt(LENGTH))
    assert take_over(decode, tokens, hand_over(prefill, tokens)) == (expected, 3 * BLOCK)


def test_a_prompt_that_the_prefill_instance_had_cached_is_published_again(prefill, decode, store):
    expected, _ = ask(prefill, tokens := prompt(LENGTH))
    settle(prefill)
    store.client.flushall()
    assert take_over(decode, tokens, hand_over(prefill, tokens)) == (expected, 3 * BLOCK)


def test_a_hand_off_that_never_arrives_costs_one_timeout(prefill, decode, store):
    expected, before = alone(decode, tokens := prompt(LENGTH)), set(store.blocks())
    promise = hand_over(prefill, tokens)
    settle(prefill)
    store.client.delete(next(iter(set(store.blocks()) - before)))
    timeouts = count(decode, "store", "timeouts")
    answer, cached = take_over(decode, tokens, promise)
    assert answer == expected and cached < 3 * BLOCK and count(decode, "store", "timeouts") == timeouts + 1


def _kill_engine_core(llm):
    for child in psutil.Process().children():
        child.kill()


@pytest.mark.full
def test_a_prefill_instance_that_is_killed_in_mid_hand_off_costs_one_timeout(decode, store, dense_model, tmp_path):
    expected, timeouts = alone(decode, tokens := prompt(LENGTH)), count(decode, "store", "timeouts")
    with instance("kv_producer", store, dense_model, tmp_path) as doomed:
        store.client.client_pause(60_000, all=False)
        promise = hand_over(doomed, tokens)
        doomed.run(_kill_engine_core)
    store.client.client_unpause()
    assert take_over(decode, tokens, promise) == (expected, 0) and count(decode, "store", "timeouts") == timeouts + 1


def test_an_instance_that_does_not_match_is_not_waited_for_and_is_named_once(prefill, decode):
    promise, timeouts = hand_over(prefill, prompt(LENGTH)), count(decode, "store", "timeouts")
    promise["extra_args"]["kv_transfer_params"]["ascend_cache"]["namespace"]["weights"] = "other"
    assert [take_over(decode, prompt(LENGTH), promise)[1] for _ in range(2)] == [0, 0]
    assert decode.log().count("differs from this one in its weights") == 1
    assert count(decode, "store", "timeouts") == timeouts


def test_an_erasure_wakes_idle_engines_and_holds_across_a_hand_off(prefill, decode, store):
    request, used = {"prompt_token_ids": prompt(LENGTH), "cache_salt": "erased"}, count(prefill, "host", "used_bytes")
    promise = hand_over(prefill, request)
    settle(prefill)
    assert count(prefill, "host", "used_bytes") > used
    assert main(["store", "clear", store.url, "--salt", "erased"]) == 0
    wait_until(lambda: count(prefill, "host", "used_bytes") == used)
    left = set(store.blocks())
    assert take_over(decode, request, promise)[1] == 0
    settle(decode)
    assert set(store.blocks()) == left
    assert [ask(decode, request)[1] for _ in range(2)] == [0, 3 * BLOCK]


def killed(store, ask_decoder):
    store.kill()
    ask_decoder()
    store.start()


def frozen(store, ask_decoder):
    with store.frozen():
        ask_decoder()


def damaged(store, ask_decoder):
    for key in store.blocks():
        store.client.hset(key, "0", store.client.hget(key, "0")[::-1])
    ask_decoder()


def out_of_memory(store, ask_decoder):
    store.client.flushall()
    store.client.config_set("maxmemory", 1)
    ask_decoder()
    store.client.config_set("maxmemory", 0)


@pytest.mark.parametrize("fault", [killed, frozen, damaged, out_of_memory])
def test_a_store_that_fails_is_a_miss_and_hits_resume_by_themselves(prefill, decode, store, fault):
    expected = alone(decode, tokens := prompt(LENGTH))
    promise, timeouts, answers = hand_over(prefill, tokens), count(decode, "store", "timeouts"), []
    settle(prefill)
    fault(store, lambda: answers.append(take_over(decode, tokens, promise)))
    assert answers == [(expected, 0)] and count(decode, "store", "timeouts") <= timeouts + 1
    wait_until(lambda: take_over(decode, tokens := prompt(LENGTH), hand_over(prefill, tokens))[1] == 3 * BLOCK)


def test_the_password_is_in_no_log(prefill, decode):
    assert "KV tiers (host, store)" in prefill.log() and PASSWORD not in prefill.log() + decode.log()


@pytest.mark.full
def test_the_example_routes_a_request_through_both_roles(tmp_path):
    example = EXAMPLES / "prefill_decode" / "run.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "The decode instance restored 512 of" in done.stdout
