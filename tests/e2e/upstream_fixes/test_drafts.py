"""Bugs of stock's MTP. When a stock case fails, upstream has fixed its bug, and our fix can go."""

from typing import NamedTuple

import pytest

from rigs import harness
from rigs.tiers import prompt
from tests.e2e.test_speculation import greedy, greedy_cases, mtp  # noqa: F401
from tests.e2e.upstream_fixes.support import IN_PROCESS, STOCK, on_lines_of

pytestmark = pytest.mark.full


@on_lines_of("worker.accepted_counts")
def test_async_mtp_changes_a_hybrid_models_answers_until_the_post_release(hybrid_model, greedy_cases, tmp_path):  # noqa: F811
    prompts, expected = greedy_cases
    with harness.engine(hybrid_model, tmp_path, STOCK, **mtp(1, async_scheduling=True)) as engine:
        assert (greedy(engine, prompts)[0] == expected) == harness.IS_POST_RELEASE


class Draft(NamedTuple):
    """What the drafter's attention is told of a draft after the first, and the slot that the block table gives it."""

    position: int
    context_length: int
    slot: int
    own_slot: int


def _later_drafts(llm, tokens):
    from vllm import SamplingParams

    (runner,) = llm.collective_rpc(lambda worker: worker.model_runner)
    drafter, drafts = runner.drafter, []
    size, prepare = (
        runner.input_batch.block_table[drafter.kv_cache_gid].block_size,
        drafter.attn_update_stack_num_spec_norm,
    )

    def watched(*args, **kwargs):
        told, _ = prepared = prepare(*args, **kwargs)
        position = int(told.positions[0])
        own_slot = int(told.block_table_tensor[0, position // size]) * size + position % size
        drafts.append(Draft(position, int(told.seq_lens[0]), int(told.slot_mapping[0]), own_slot))
        return prepared

    drafter.attn_update_stack_num_spec_norm = watched
    llm.generate({"prompt_token_ids": tokens}, SamplingParams(temperature=0, max_tokens=12, ignore_eos=True))
    return drafts


@pytest.fixture(scope="module", params=[True, False], ids=["stock", "ours"])
def is_stock(request):
    return request.param


@pytest.fixture(scope="module")
def drafts(is_stock, hybrid_model, tmp_path_factory):
    env = IN_PROCESS | (STOCK if is_stock else {})
    with harness.engine(hybrid_model, tmp_path_factory.mktemp("drafts"), env, **mtp(3)) as engine:
        drafts = engine.run(_later_drafts, prompt(70))
    assert drafts
    return drafts


@on_lines_of("worker.draft_slots")
def test_later_drafts_are_written_to_slots_that_are_not_theirs(drafts, is_stock):
    assert any(draft.slot != draft.own_slot for draft in drafts) == is_stock


@on_lines_of("worker.rejected_drafts")
def test_later_drafts_attend_beyond_their_own_position(drafts, is_stock):
    assert any(draft.context_length != draft.position + 1 for draft in drafts) == is_stock
