import pytest

from vllm_ascend_cache.scheduling.kv_budget import Memory, Step, all_but, as_asked, by_default
from vllm_ascend_cache.settings import SettingError

GIB = 1 << 30
CHIP = Memory(allowed=11 * GIB, free=13 * GIB)


def test_the_parts_of_a_step_share_their_memory_but_for_what_they_keep():
    assert Step(forward=5, sampler=7, prompt_logprobs=6, kept=10, graphs=100).total == 117


@pytest.mark.parametrize(("step", "expected"), [(0, 9), (1, 8), (2, 7), (3, 5), (5, 1), (6, 0)])
def test_the_default_leaves_the_worst_step_again_and_at_least_2_gib(step, expected):
    assert by_default(CHIP, Step(step * GIB)) == expected * GIB


def test_the_default_margin_covers_a_conversion_again():
    assert by_default(Memory(32 * GIB, 40 * GIB, scratch_share=0.25), Step(GIB)) == 20 * GIB
    assert by_default(Memory(7 * GIB, 40 * GIB, scratch_share=0.25), Step(0)) == 4 * GIB


def test_the_flag_may_go_beyond_the_utilisation_but_not_beyond_the_chip():
    step = Step(GIB, prompt_logprobs=2 * GIB)
    assert as_asked(12 * GIB, CHIP, step) == 12 * GIB
    for num_bytes in (12 * GIB + 1, 0, -1):
        with pytest.raises(SettingError, match=f"does not fit.*room for {12 * GIB}"):
            as_asked(num_bytes, CHIP, step)


def test_a_margin_and_the_scratch_space_come_off_what_is_allowed():
    assert all_but(2 * GIB, CHIP, Step(GIB)) == 8 * GIB
    assert all_but(0, CHIP._replace(scratch_share=0.25), Step(GIB)) == 8 * GIB
    with pytest.raises(SettingError, match="KV_MARGIN of 10 GiB leaves no room"):
        all_but(10 * GIB, CHIP, Step(GIB))
