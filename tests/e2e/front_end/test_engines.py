"""What the options do once they have reached an engine, on routes that have no fields for them."""

import itertools

import pytest
from vllm import PoolingParams
from vllm.v1.request import Request

from rigs import harness
from rigs.architectures.parts import letters
from rigs.scheduler import Rig
from rigs.tiers import disk, entries
from rigs.waiting import wait_until
from tests.e2e.front_end.support import TEMPLATE


@pytest.mark.parametrize(("stores", "hit"), [(0, 0), (1, 256)])
def test_a_private_pooling_request_leaves_no_blocks(stores, hit):
    rig, tokens = Rig(8, pooling=True), list(range(300))
    params = PoolingParams(task="embed", skip_reading_prefix_cache=False, extra_kwargs={"cache_store": stores})
    rig.scheduler.add_request(Request("first", tokens, None, params, block_hasher=rig._hasher))
    rig.drain()
    assert rig.serve(tokens) == hit


def bodies(text):
    chat = dict(messages=[{"role": "user", "content": text}], max_tokens=2)
    return {
        "/v1/messages": chat,
        "/v1/completions": dict(prompt=text, max_tokens=2, use_beam_search=True, n=2),
        "/generative_scoring": dict(query=text, items=["a"], label_token_ids=[30, 31]),
    }


@pytest.mark.full
def test_a_server_keeps_tenants_apart_and_nothing_private(text_model, tmp_path):
    def hit_after(path, fields, headers, **later):
        """How much of its prompt a plain completion then finds."""
        text = letters(200, next(seeds))
        server.client.post(
            path, json={"model": server.model} | bodies(text)[path] | fields, headers=headers
        ).raise_for_status()
        usage = server.post("/v1/completions", prompt=text, max_tokens=1, cache_store=0, **later).json()["usage"]
        return (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)

    seeds = itertools.count()
    options = dict(chat_template=TEMPLATE, kv_offloading_size=0.05, enable_prompt_tokens_details=True)
    with harness.server(text_model, tmp_path, harness.FORK | disk(tmp_path / "disk"), **options) as server:
        for path in bodies(""):
            assert hit_after(path, {"cache_store": 0}, {}) == hit_after(path, {}, {"X-Cache-Store": "0"}) == 0
        for path in bodies(""):
            assert hit_after(path, {"cache_salt": "租户"}, {}) == 0
            assert hit_after(path, {}, {"X-Cache-Salt": "租户".encode()}, cache_salt="租户") == 128
        # Blocks are written in order, so any of the private ones would be there by now.
        wait_until(lambda: len(entries(tmp_path / "disk")) >= 6)
        assert len(entries(tmp_path / "disk")) == 6
