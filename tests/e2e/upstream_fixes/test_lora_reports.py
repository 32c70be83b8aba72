"""What the scheduler does with a worker's report on an adapter, while the next step is in flight."""

import pytest
import torch
from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest
from vllm.v1.request import RequestStatus

from rigs import tiny_models
from rigs.scheduler import Rig
from rigs.waiting import wait_until
from tests.e2e.scheduler.support import BLOCK, prompt
from vllm_ascend_cache.upstream_fixes.lora_loads.reports import FORMS


@pytest.fixture
def rig():
    config = LoRAConfig(lora_dtype=torch.float16, max_loras=2)
    return Rig(40, block_size=BLOCK, lora_config=config, async_scheduling=True)


@pytest.fixture
def add(rig, tmp_path):
    """Adds a request for the same files under any id, and waits until the next step can take it."""
    tiny_models.adapter(tmp_path, seed=1)

    def add_request(tokens, number=1, max_tokens=4):
        request = rig.add(tokens, max_tokens, lora_request=LoRARequest("tuned", number, str(tmp_path)))
        wait_until(lambda: rig.scheduler.keys.lora.refresh() or not rig.scheduler.keys.lora.is_hashing(request))
        return request

    return add_request


def fail(step, number=1):
    vars(step)[FORMS][number].report_failure("gone" * 1000, is_missing=True)


def reasons(rig, *requests):
    rig.drain()
    return [rig.finish_reasons[one.request_id] for one in requests]


def test_a_request_that_has_hit_the_spoilt_blocks_fails_too_and_no_other(rig, add):
    first = add(tokens := prompt(3))
    fail(rig.step())
    follower, unrelated, base = add(tokens, number=2), add(prompt(3), number=2), rig.add(tokens)
    assert rig.step().num_scheduled_tokens[follower.request_id] == 1
    assert reasons(rig, first, follower, unrelated, base) == ["error", "error", "length", "length"]
    assert not first.num_output_tokens


def test_a_request_that_is_aborted_before_the_report_leaves_no_blocks(rig, add):
    aborted = add(tokens := prompt(3))
    fail(rig.step())
    rig.scheduler.finish_requests(aborted.request_id, RequestStatus.FINISHED_ABORTED)
    rig.settle()
    again = add(tokens)
    assert reasons(rig, again) == ["length"]
    assert rig.cached_tokens[again.request_id] == 0


def test_a_late_report_does_not_fail_the_next_attempt(rig, add):
    first = add(tokens := prompt(3))
    fail(rig.step())
    fail(rig.step())
    assert reasons(rig, add(tokens), first) == ["length", "error"]


@pytest.mark.parametrize("is_in_place", [False, True])
def test_an_answer_goes_on_with_other_files_only_after_a_reload_in_place(rig, add, is_in_place):
    request = add(prompt(3), max_tokens=9)
    rig.step()
    step = rig.step()
    rig.scheduler.keys.weight_versions.adapter_loaded(1, b"some other files")
    if not is_in_place:
        vars(step)[FORMS][1].report_read()
    assert reasons(rig, request) == ["length" if is_in_place else "error"]
