import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ut.kv_offload.support import NAMESPACE, identity, payload, reads_back
from vllm_ascend_cache.storage.disk.store import DiskStore
from vllm_ascend_cache.storage.erasures import Erasures
from vllm_ascend_cache.storage.format import BLAKE3, HEADER_BYTES, XXH3, Damaged, header_for, parse, verify_is
from vllm_ascend_cache.storage.tags import NO_SALT, Tag, tenant_of

FIXTURES = Path(__file__).parents[1] / "fixtures"
BLOCK = identity(0)
WHOLE = header_for(BLOCK, payload(BLOCK)) + b"".join(payload(BLOCK))
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)


def check(data, expected=BLOCK):
    verify_is(expected, data[:HEADER_BYTES], [data[HEADER_BYTES:]])


def test_a_whole_entry_passes_only_as_itself():
    check(WHOLE)
    for other in (identity(1), identity(0, epoch=b"e" * 16), identity(0, namespace=bytes(32))):
        with pytest.raises(Damaged, match="another block"):
            check(WHOLE, other)


@pytest.mark.parametrize("kind", [BLAKE3, XXH3])
def test_no_flipped_bit_passes(kind):
    entries = (path.read_bytes() for path in FIXTURES.glob("disk-v1/*/blocks/*/*"))
    [whole] = [entry for entry in entries if parse(entry[:HEADER_BYTES]).checksum == kind]
    expected = parse(whole[:HEADER_BYTES]).identity
    check(whole, expected)
    for position in range(len(whole)):
        data = bytearray(whole)
        data[position] ^= 1 << position % 8
        with pytest.raises(Damaged):
            check(bytes(data), expected)


@seeded
@given(st.integers(0, 140) | st.integers(0, len(WHOLE)), st.integers(0, 40) | st.just(10**5), st.binary(max_size=40))
def test_fuzzed_bytes_are_damage_and_nothing_worse(start, length, replacement):
    data = WHOLE[:start] + replacement + WHOLE[start + length :]
    if data != WHOLE:
        with pytest.raises(Damaged):
            check(data)


@pytest.fixture
def store(tmp_path):
    shutil.copytree(FIXTURES / "disk-v1", tmp_path, dirs_exist_ok=True)
    return DiskStore(tmp_path, 1 << 20)


def test_a_blake3_entry_is_read_and_its_replacement_has_xxh3(store):
    def kind():
        [header] = [entry.header for entries in store.scan() for entry in entries if entry.name == block.name]
        return header.checksum

    block = identity(0, store.epoch(NAMESPACE))
    assert kind() == BLAKE3
    assert reads_back(store, block, size=64, lane=16)
    store.remove([block.name])
    store.write(block, payload(block, 64, 16))
    assert kind() == XXH3
    assert reads_back(store, block, size=64, lane=16)


def test_a_directory_of_format_version_1_opens_whole(store):
    epoch = store.epoch(NAMESPACE)
    assert store.maintain() == (2, 2 * 8192)
    assert all(reads_back(store, identity(number, epoch), size=64, lane=16) for number in range(2))
    assert [problem for _, problem in store.verify()] == [None, None]


def test_tags_erasures_model_records_and_priorities_of_format_version_1_open_whole(tmp_path):
    shutil.copytree(FIXTURES / "disk-v1-tags", tmp_path, dirs_exist_ok=True)
    store, tenant, erased_at = DiskStore(tmp_path, 8192), tenant_of("sälz"), 1_800_000_000_000
    names = [identity(number, store.epoch(NAMESPACE)) for number in range(3)]
    assert all(reads_back(store, name, size=64, lane=16) for name in names)
    tags = {entry.header.identity: entry.header.tag for entries in store.scan() for entry in entries}
    assert [tags[name] for name in names] == [Tag(NO_SALT), Tag(tenant), Tag(tenant, erased_at)]
    assert store.erasures().times == {tenant: erased_at} and store.models() == {NAMESPACE: ["Qwen/Qwen3-8B"]}
    store.refresh(names[1:])
    assert store.maintain() == (1, 8192) and store.contains(names) == [True, False, False]


def test_a_tag_changes_only_the_end_of_the_padding():
    tagged = header_for(BLOCK, payload(BLOCK), Tag(tenant_of("s"), 5))
    assert tagged[:4032] == WHOLE[:4032] and not any(WHOLE[4032:4064]) and any(tagged[4032:4064])
    check(tagged + WHOLE[HEADER_BYTES:])


def test_a_damaged_record_of_erasures_is_an_empty_one():
    record = Erasures({tenant_of("s"): 5}).encode()
    assert Erasures.decode(record).times == {tenant_of("s"): 5}
    assert not any(Erasures.decode(one).times for one in (record[:-1], record[:-1] + b"\6", b"", bytes(len(record))))
