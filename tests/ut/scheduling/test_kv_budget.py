import pytest

from vllm_ascend_cache.scheduling.kv_budget import Memory, all_but, as_asked
from vllm_ascend_cache.settings import SettingError

GIB = 1 << 30


def test_the_flag_may_go_beyond_the_utilisation_but_not_beyond_the_chip():
    memory = Memory(allowed=10 * GIB, free=12 * GIB)
    assert as_asked(12 * GIB, memory) == 12 * GIB
    for num_bytes in (12 * GIB + 1, 0, -1):
        with pytest.raises(SettingError, match=f"does not fit.*room for {12 * GIB}"):
            as_asked(num_bytes, memory)


def test_a_margin_and_the_scratch_space_come_off_what_is_allowed():
    assert all_but(2 * GIB, Memory(allowed=10 * GIB, free=12 * GIB)) == 8 * GIB
    assert all_but(0, Memory(allowed=10 * GIB, free=12 * GIB, scratch_share=0.25)) == 8 * GIB
    with pytest.raises(SettingError, match="KV_MARGIN of 10 GiB leaves no room"):
        all_but(10 * GIB, Memory(allowed=10 * GIB, free=12 * GIB))
