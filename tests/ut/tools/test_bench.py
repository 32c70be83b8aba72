"""`vllm-ascend-cache bench` refuses bad arguments before it loads anything."""

import pytest

from vllm_ascend_cache.tools.main import main


@pytest.mark.parametrize("flag, value", [("--batch", "0"), ("--batch", "99999"), ("--vocab", "-5"), ("--repeats", "0")])
def test_a_number_out_of_range_is_refused(flag, value, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "sampler", flag, value])
    assert f"{flag}: {value!r} is not a plain whole number from 1 to" in capsys.readouterr().err
