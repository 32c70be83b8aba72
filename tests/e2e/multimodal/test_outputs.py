"""What the scheduler lets a request hit in vLLM's encoder cache, and what it has the workers free."""

import pytest
from vllm import SamplingParams
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from rigs.scheduler import Rig
from tests.e2e.scheduler.support import BLOCK, prompt
from vllm_ascend_cache.adapters import multimodal
from vllm_ascend_cache.multimodal.output_names import OutputName
from vllm_ascend_cache.storage.erasures import Erasures
from vllm_ascend_cache.storage.tags import NO_SALT, tenant_of

PRIVATE = {"cache_store": 0}


class Device(Rig):
    """Its requests come with vLLM's own identifiers, as from a front end that is not ours."""

    def __init__(self, **options):
        super().__init__(40, block_size=BLOCK, encoder_tokens=64, **options)
        self.outputs, self.num_encoded, self.events = set(), 0, []

    def execute(self, batch):
        self.outputs -= set(batch.free_encoder_mm_hashes)
        for request_id, indices in batch.scheduled_encoder_inputs.items():
            self.outputs |= {self.scheduler.requests[request_id].mm_features[index].identifier for index in indices}
            self.num_encoded += len(indices)
        self.events += vars(batch).get("encoder_cache_events") or ()
        return super().execute(batch)

    def ask(self, salt=None, xargs=None, max_tokens=1, **fields):
        return self.add(prompt(1), max_tokens, xargs, cache_salt=salt, mm_features=picture(), **fields)

    def encodes(self, *args):
        before = self.num_encoded
        self.ask(*args)
        self.drain()
        return self.num_encoded > before

    def erase(self, salt):
        self.scheduler.encoder_outputs.watch.known.add(Erasures({tenant_of(salt): 5}))

    def tenants(self):
        manager = self.scheduler.encoder_cache_manager
        assert manager.cached.keys() == self.outputs
        assert manager.num_free_slots == manager.cache_size - 4 * len(self.outputs)
        return sorted(OutputName.parse(identifier).owner.tag.tenant for identifier in self.outputs)


def picture():
    return [MultiModalFeatureSpec(data=None, modality="image", identifier="key", mm_position=PlaceholderRange(2, 4))]


class UsersOwn(Scheduler):
    pass


SCHEDULERS = {"sync": {}, "async": dict(async_scheduling=True), "a user's own": dict(scheduler_cls=UsersOwn)}


@pytest.fixture(params=SCHEDULERS)
def device(request):
    return Device(**SCHEDULERS[request.param])


def test_only_requests_with_the_same_salt_share_an_output(device):
    assert [device.encodes(salt) for salt in ("alice", "bob", None) * 2] == [True] * 3 + [False] * 3


def test_a_private_output_serves_no_other_request_and_goes_with_its_own(device):
    private = device.ask(None, PRIVATE, max_tokens=9)
    device.step()
    for xargs in PRIVATE, None:
        device.ask(None, xargs)
        device.step()
    assert device.num_encoded == 3
    assert not private.is_finished()
    device.drain()
    assert device.outputs == {"key"}
    assert device.tenants() == [NO_SALT]


def test_a_private_output_goes_when_its_request_is_aborted_in_mid_image():
    device = Device(max_num_batched_tokens=4)
    request = device.ask("alice", PRIVATE)
    device.step()
    assert device.tenants() == [tenant_of("alice")]
    device.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
    device.drain()
    assert device.tenants() == []


def test_an_erased_output_goes_at_once_and_other_tenants_keep_theirs(device):
    assert device.encodes("alice") and device.encodes("bob")
    device.erase("alice")
    device.drain()
    assert device.tenants() == [tenant_of("bob")]
    assert [device.encodes(salt) for salt in ("alice", "alice", "bob")] == [True, False, False]


def test_an_erased_output_that_is_in_use_serves_no_later_request_and_goes_with_its_own():
    device = Device(long_prefill_token_threshold=4)
    running = device.ask("alice")
    device.step()
    device.erase("alice")
    later = device.ask("alice")
    device.drain()
    assert device.num_encoded == 2
    assert device.outputs == {later.mm_features[0].identifier} != {running.mm_features[0].identifier}


def test_more_input_to_a_streamed_request_has_its_salt():
    device = Device()
    session = device.add(prompt(1), cache_salt="alice", resumable=True)
    device.step()
    more = Request(session.request_id, prompt(1), SamplingParams(max_tokens=1), None, mm_features=picture())
    more.resumable = True
    device.scheduler.add_request(more)
    device.step()
    assert device.tenants() == [tenant_of("alice")]


@pytest.mark.line("0.35")
def test_events_of_the_encoder_cache_name_nothing_salted_or_private():
    device = Device()
    device.scheduler.encoder_cache_manager.enable_events = True
    device.scheduler.encoder_outputs._plan = multimodal.Plan(0, 0, None, None)
    assert device.encodes("alice") and device.encodes(None, PRIVATE) and device.encodes(None)
    assert [event.mm_hashes for event in device.events] == [["key"]]
