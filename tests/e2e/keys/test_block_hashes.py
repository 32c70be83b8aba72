"""Requests whose KV differs have different block hashes, and all others have the hashes that vLLM gives them."""

import itertools
import json
import threading
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import torch
from vllm import SamplingParams
from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core import kv_cache_utils
from vllm.v1.request import Request

from rigs import tiny_models
from rigs.harness import LINE
from rigs.waiting import wait_until
from tests.e2e.keys import released_media
from tests.e2e.scheduler.support import BLOCK, CheckedRig, prompt
from vllm_ascend_cache import settings
from vllm_ascend_cache.multimodal.output_names import OutputName
from vllm_ascend_cache.storage import fingerprint

TOKENS = [5] * (2 * BLOCK + 1)
BYTES = torch.arange(len(TOKENS) * 8, dtype=torch.int16).view(-1, 8)


@pytest.fixture
def rig():
    return CheckedRig(20)


def items(*placed):
    return [
        MultiModalFeatureSpec(
            data=None, modality="image", identifier=name, mm_position=PlaceholderRange(offset, length)
        )
        for name, offset, length in placed
    ]


def request(rig, tokens=TOKENS, xargs=None, **fields):
    params = SamplingParams(max_tokens=1, extra_args=xargs)
    return Request("request", tokens and list(tokens), params, None, block_hasher=rig._hasher, **fields)


def delta(value):
    return {"kv_transfer_params": {"mrope_position_delta": value}}


UNAMBIGUOUS = [
    {},
    dict(cache_salt="a"),
    dict(cache_salt="b"),
    dict(mm_features=items(("a", 2, 4))),
    dict(mm_features=items(("a", 3, 4))),
    dict(mm_features=items(("a", 2, 4), ("a", 8, 4)), cache_salt="a"),
    dict(mm_features=items(("a", 2, 4), ("b", 8, BLOCK))),
    dict(mm_features=items(("b", 2, 4)), xargs=delta(-3)),
    dict(cache_salt="c", xargs=delta(0)),
    dict(tokens=None, prompt_embeds=BYTES.view(torch.float16)),
    dict(tokens=None, prompt_embeds=BYTES.float()),
]
AMBIGUOUS = [
    dict(xargs=delta(3)),
    dict(xargs=delta(4)),
    dict(mm_features=items(("video", 2, 2 * BLOCK), ("one sound", 4, 4))),
    dict(mm_features=items(("video", 2, 2 * BLOCK), ("another sound", 4, 4))),
    dict(tokens=None, prompt_embeds=BYTES.view(torch.bfloat16)),
    dict(prompt_embeds=BYTES.view(torch.float16), prompt_is_token_ids=[True] + [False] * 2 * BLOCK),
    dict(prompt_embeds=BYTES.view(torch.float16), prompt_is_token_ids=[False, True] + [False] * (2 * BLOCK - 1)),
]


def test_no_two_inputs_share_a_hash(rig):
    hashes = [request(rig, **fields).block_hashes[0] for fields in UNAMBIGUOUS + AMBIGUOUS]
    assert len(set(hashes)) == len(hashes)


@pytest.mark.parametrize("fields", UNAMBIGUOUS)
def test_an_input_that_cannot_collide_keeps_its_released_hash(rig, fields):
    ours = request(rig, **fields).block_hashes
    with ExitStack() as stack:
        for name in ("_gen_mm_extra_hash_keys", "generate_block_hash_extra_keys"):
            stack.enter_context(mock.patch.object(kv_cache_utils, name, getattr(kv_cache_utils, name).__wrapped__))
        assert request(rig, **fields).block_hashes == ours


@pytest.mark.parametrize("xargs", [None, {"cache_store": 0}])
def test_media_with_an_owner_keep_the_block_hashes_that_456a1eb_gave_them(vision_model, tmp_path, monkeypatch, xargs):
    released = json.loads(Path(released_media.__file__).with_suffix(".json").read_text())[LINE]
    monkeypatch.chdir(tmp_path)
    Path("vision").symlink_to(vision_model)
    monkeypatch.setattr(settings, "current", lambda: settings.Settings(processor_dir=tmp_path / "processor"))
    sent = dict(released_media.requests("vision", SamplingParams(extra_args=xargs)))
    assert all(OutputName.parse(item.identifier).owner.namespace for one in sent.values() for item in one.mm_features)
    assert {name: one.block_hashes[-1].hex() for name, one in sent.items()} == released


def test_a_block_that_an_answer_completes_is_hashed_with_all_its_images(rig):
    def hashes(first_image, num_prompt_tokens):
        one = request(
            rig, TOKENS[:num_prompt_tokens], mm_features=items((first_image, BLOCK + 1, 3), ("b", BLOCK + 5, 3))
        )
        one.append_output_token_ids(TOKENS[num_prompt_tokens:])
        return one.block_hashes

    assert hashes("a", BLOCK + 9) == hashes("a", len(TOKENS))
    assert hashes("a", BLOCK + 9)[1] != hashes("other", BLOCK + 9)[1]


def test_streamed_input_leaves_no_block_under_the_token_that_it_dropped(rig):
    head = prompt(0, extra=BLOCK - 1)
    session = rig.add(head, resumable=True)
    rig.step()
    dropped = session.all_token_ids[-1]
    more = Request(session.request_id, [8, 9], SamplingParams(max_tokens=1), None, resumable=True)
    rig.scheduler.add_request(more)
    rig.step()
    assert session.block_hashes == rig.block_hashes([*head, 8, 9])
    hits = [rig.manager.get_computed_blocks(request(rig, [*head, token, 1]))[1] for token in (dropped, 8)]
    assert hits == [0, BLOCK]


def test_after_a_weight_change_an_image_has_another_identifier_and_then_hits_again(rig):
    def add():
        return rig.add(TOKENS, mm_features=items(("a", 2, 4)))

    waiting = add()
    rig.scheduler.keys.weight_versions.weights_change()
    later = [add(), add()]
    assert {one.mm_features[0].identifier for one in (waiting, *later)} == {"a\0" + "1"}
    assert later[0].block_hashes == later[1].block_hashes


# Adapters, with no tier.

_numbers = itertools.count(1)


@pytest.fixture
def adapter(tmp_path):
    def write(seed, name="same", **fields):
        (directory := tmp_path / "adapter").mkdir(exist_ok=True)
        tiny_models.adapter(directory, seed)
        return LoRARequest(name, next(_numbers), str(directory), **fields)

    return write


def lora_rig(**options):
    return CheckedRig(20, lora_config=LoRAConfig(lora_dtype=torch.float16, **options))


def serve(rig, lora_request, **fields):
    one = rig.add(TOKENS, lora_request=lora_request, **fields)
    wait_until(lambda: rig.step() and one.is_finished())
    return one


def test_an_adapter_hits_by_its_contents_and_no_salt_passes_for_one(adapter):
    rig = lora_rig()
    served = [serve(rig, adapter(seed)) for seed in (1, 1, 2)]
    served += [serve(rig, None, cache_salt=salt) for salt in ("same", served[0].cache_salt)]
    assert [rig.cached_tokens[one.request_id] for one in served] == [0, 2 * BLOCK, 0, 0, 0]


def test_options_that_change_what_an_adapter_does_are_in_its_hashes(adapter):
    cases = [({}, {}), ({"max_loras": 2}, {}), ({"target_modules": ["k_proj"]}, {}), ({}, {"is_3d_lora_weight": True})]
    plain, same, *others = [serve(lora_rig(**options), adapter(1, **fields)).cache_salt for options, fields in cases]
    assert plain == same
    assert len({plain, *others}) == 3


def test_a_request_whose_adapter_is_replaced_under_it_leaves_nothing_cached(adapter):
    rig, first = lora_rig(), adapter(1)
    running = rig.add(TOKENS, 5, lora_request=first)
    wait_until(lambda: rig.step() and running.num_output_tokens)
    rig.scheduler.keys.weight_versions.adapter_loaded(first.lora_int_id, b"other files" + bytes(5))
    rig.drain()
    assert [rig.cached_tokens[serve(rig, adapter(1)).request_id] for _ in range(2)] == [0, 2 * BLOCK]


def test_other_requests_are_served_while_an_adapter_is_hashed(adapter):
    rig, gate, real = lora_rig(), threading.Event(), fingerprint._hash
    with mock.patch.object(fingerprint, "_hash", lambda path: gate.wait(60) and real(path)):
        slow = rig.add(TOKENS, lora_request=adapter(1))
        serve(rig, None)
        assert not slow.num_computed_tokens
        gate.set()
        wait_until(lambda: rig.step() and slow.is_finished())
    assert rig.cached_tokens[slow.request_id] == 0
