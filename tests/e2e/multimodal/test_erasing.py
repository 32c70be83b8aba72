"""An erasure reaches every media cache of a running engine, with or without KV tiers."""

import pytest

from rigs import harness
from rigs.commands import run_in_process
from rigs.media import image, prompt
from rigs.tiers import EXACT, ask, disk
from rigs.waiting import wait_until
from vllm_ascend_cache.multimodal.output_names import OutputName
from vllm_ascend_cache.storage.tags import tenant_of

OPTIONS = dict(max_num_batched_tokens=256, max_num_seqs=4, max_model_len=256, num_gpu_blocks_override=16)
OPTIONS.update(limit_mm_per_prompt={"image": 1, "video": 0}, worker_extension_cls="rigs.media.VisionProbe")
PLACES = [
    pytest.param("processor", marks=harness.full_except_on("0.35")),
    pytest.param("disk", marks=harness.full_except_on("0.23")),
]


def question(salt, picture):
    return prompt(" one" * 119, picture, cache_salt=salt, multi_modal_uuids={"image": ["passport"]})


def tenants(engine):
    """On the device, and on the host."""
    (held,) = engine.probe("held_outputs")
    return [{OutputName.parse(identifier).owner.tag.tenant for identifier in cache} for cache in held]


@pytest.mark.parametrize("place", PLACES)
def test_an_idle_engine_drops_erased_outputs_and_nothing_of_them_hits(vision_model, tmp_path, place):
    directory = tmp_path / place
    env = disk(directory) if place == "disk" else {"VLLM_ASCEND_CACHE_PROCESSOR_DIR": str(directory)}
    with harness.engine(vision_model, tmp_path, EXACT | env, **OPTIONS) as engine:
        engine.probe("num_encoded")
        expected, _ = ask(engine, question("alice", image(0)))
        assert ask(engine, question("bob", image(0))) == (expected, 0)
        assert ask(engine, question("alice", None)) == (expected, 128)
        assert tenants(engine) == [{tenant_of("alice"), tenant_of("bob")}] * 2

        assert run_in_process("store", "clear", directory, "--salt", "alice") == 0
        wait_until(lambda: tenants(engine) == [{tenant_of("bob")}] * 2 and engine.run(_has_erased, "alice"))
        with pytest.raises(Exception, match="Cache miss"):
            ask(engine, question("alice", None))
        assert ask(engine, question("bob", None)) == (expected, 128)
        assert ask(engine, question("alice", image(0))) == (expected, 0)
        assert ask(engine, question("alice", None)) == (expected, 128)
        assert engine.probe("num_encoded") == [3]

        ask(engine, question(None, image(0)))
        assert run_in_process("store", "clear", directory) == 0
        wait_until(lambda: tenants(engine) == [set(), set()])


def _has_erased(llm, salt):
    from vllm_ascend_cache.adapters.multimodal import front_end

    return front_end.of(llm.renderer).erasures.access_for(salt).owner.tag.erased_at
