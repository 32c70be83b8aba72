"""Bugs of 0.23's scheduler and drafter. A stock case that fails has been fixed upstream, and our fix can go."""

import inspect

import pytest

from rigs.harness import IS_POST_RELEASE
from tests.e2e.scheduler.support import BLOCK, CheckedRig, prompt

pytestmark = pytest.mark.line("0.23")


@pytest.mark.parametrize("stock", [False, True])
def test_a_chunk_that_starts_inside_a_block_stops_at_its_end(stock):
    rig = CheckedRig(60, layout="hybrid", num_drafts=1, stock=stock, max_num_batched_tokens=3 * BLOCK)
    # With drafts, the last two blocks of a prompt are not aligned. The first request leaves half a block's budget.
    rig.add(prompt(0, extra=BLOCK + 4))
    rig.add(prompt(0, extra=BLOCK + 4))
    request = rig.add(prompt(1, extra=BLOCK - 1))
    ends = []
    while not request.is_finished():
        rig.step()
        ends.append(request.num_computed_tokens)
    assert ends[0] == BLOCK // 2
    assert (BLOCK in ends) != stock


def test_stock_still_ignores_a_stop_token_before_min_tokens():
    from vllm.v1.core.sched.utils import check_stop

    source = inspect.getsource(check_stop)
    assert source.index("min_tokens") < source.index("eos_token_id")


def test_stock_reads_the_batchs_counts_after_writing_the_runners_until_its_post_release():
    from vllm_ascend.patch.worker.patch_mamba_utils import _postprocess_mamba_align_gpu_cpu_fallback as postprocess

    has_bug = "num_accepted_tokens = input_batch.num_accepted_tokens_cpu" in inspect.getsource(postprocess)
    assert has_bug != IS_POST_RELEASE


def test_stock_still_counts_rejected_drafts_as_context():
    from vllm_ascend.spec_decode.llm_base_proposer import AscendSpecDecodeBaseProposer as Drafter

    assert "rejected" not in inspect.getsource(Drafter.attn_update_stack_num_spec_norm)
    assert inspect.getsource(Drafter._propose).count("num_rejected_tokens_gpu") == 3
