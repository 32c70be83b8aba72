from functools import partial
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_ascend_cache.metrics.group import MetricGroup
from vllm_ascend_cache.metrics.publishing import Publisher
from vllm_ascend_cache.metrics.series import MEDIA_METRICS, media_series
from vllm_ascend_cache.multimodal.ids import MediaIds
from vllm_ascend_cache.multimodal.output_names import OutputName
from vllm_ascend_cache.multimodal.owners import Access, Owner
from vllm_ascend_cache.multimodal.shared import SharedCache
from vllm_ascend_cache.storage.disk.store import DiskStore
from vllm_ascend_cache.storage.erasures import EVERY_MODEL, EVERY_SALT, Erasures, row_of_model
from vllm_ascend_cache.storage.tags import NO_SALT, Tag, tenant_of

NAMESPACE = b"n" * 32
ALICE, BOB, ANYONE = (Owner.after(Erasures(), tenant_of(salt), NAMESPACE) for salt in ("alice", "bob", None))
PAYLOAD = [memoryview(b"pixels")]
ERASURES = {
    "a salt": (ALICE.tag.tenant, {ALICE}),
    "every salt": (EVERY_SALT, {ALICE, BOB}),
    "the model": (row_of_model(NAMESPACE), {ALICE, BOB, ANYONE}),
    "every model": (EVERY_MODEL, {ALICE, BOB, ANYONE}),
    "another model": (row_of_model(b"x" * 32), set()),
}


@pytest.fixture
def shared(tmp_path):
    metrics = MetricGroup(partial(media_series, "processor"), MEDIA_METRICS, lambda one: Publisher(one, None, "", 0))
    return SharedCache(tmp_path, 1 << 20, NAMESPACE, metrics)


def tags_in(directory):
    return [entry.header.tag for entries in DiskStore(directory).scan() for entry in entries]


@pytest.mark.parametrize(("row", "covered"), ERASURES.values(), ids=ERASURES)
def test_an_erasure_covers_its_owners_and_not_those_that_follow_them(row, covered):
    erasures = Erasures({row: 5})
    assert {owner for owner in (ALICE, BOB, ANYONE) if owner.is_erased(erasures)} == covered
    for owner in ALICE, BOB, ANYONE:
        later = Owner.after(erasures, owner.tag.tenant, NAMESPACE)
        assert not later.is_erased(erasures)
        assert (later != owner) == (owner in covered)


@given(st.text() | st.just(OutputName("key", BOB).identifier), st.sampled_from([Owner(), ALICE, ANYONE]), st.booleans())
def test_an_identifier_gives_back_its_name_even_if_the_key_looks_like_one(key, owner, is_private):
    name = OutputName(key, owner, "ab" * is_private)
    assert OutputName.parse(name.identifier) == name


def test_an_item_with_no_owner_keeps_vllms_identifier():
    assert OutputName("key").identifier == "key"


def test_a_shared_key_stays_as_released_only_where_no_other_tenant_can_have_it():
    def is_released(owner, has_salted_ids, is_from_an_id):
        return Access(owner, has_salted_ids=has_salted_ids).shared_key("key", is_from_an_id) == "key"

    assert is_released(ANYONE, False, False)
    assert is_released(ALICE, True, True)
    assert not is_released(ALICE, True, False)
    assert not is_released(ALICE, False, True)
    assert not is_released(ALICE._replace(tag=Tag(ALICE.tag.tenant, 5)), True, True)


def test_shared_items_and_ids_carry_their_tenants_tag(shared, tmp_path):
    shared.put_many({"one": PAYLOAD}, ALICE)
    shared.put_many({"other": PAYLOAD}, ANYONE)
    for key in "first", "second":
        MediaIds(shared).remember(Access(ALICE), "photo", key)
    assert sorted(tags_in(tmp_path)) == [Tag(NO_SALT), *[ALICE.tag] * 3]


@pytest.mark.parametrize("erasure", ["a salt", "the model"])
def test_a_writer_takes_back_an_entry_that_an_erasure_overtook(shared, tmp_path, erasure):
    def overtaken(storage, *args):
        DiskStore(tmp_path).add_erasures(Erasures({ERASURES[erasure][0]: 5}))
        num_evicted = write(storage, *args)
        written.extend(tags_in(tmp_path))
        return num_evicted

    write, written = DiskStore.write, []
    with mock.patch.object(DiskStore, "write", overtaken):
        shared.put_many({"one": PAYLOAD, "other": PAYLOAD}, ALICE)
    assert written == [ALICE.tag]
    assert tags_in(tmp_path) == []


def test_an_erasure_of_the_model_holds_before_the_directory_has_recorded_it(shared):
    shared.put_many({"key": PAYLOAD}, ANYONE)
    later = ANYONE._replace(reset_time=5)
    assert shared.get_many(["key"], ANYONE)
    assert not shared.get_many(["key"], later)
    shared.put_many({"key": PAYLOAD}, later)
    assert shared.get_many(["key"], later)


@pytest.mark.parametrize("is_shared", [False, True])
def test_an_id_is_its_owners_and_follows_media_that_came_while_nothing_could_hit(shared, is_shared):
    ids, unsure = MediaIds(shared if is_shared else None), Access(ALICE, hits=False)
    ids.remember(Access(ALICE), "photo", "first")
    ids.remember(Access(ALICE, stores=False), "photo", "private")
    assert [ids.key_of(access, "photo") for access in (Access(ALICE), Access(BOB), unsure)] == ["first", None, None]
    ids.remember(unsure, "photo", "second")
    assert ids.key_of(Access(ALICE), "photo") == (None if is_shared else "second")
