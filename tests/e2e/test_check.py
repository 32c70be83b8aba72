"""`check` on a real model and on hybrid ones. test_monitoring.py runs it on a tiny model with every tier."""

import pytest

from rigs import harness, tiny_models
from rigs.commands import UploadFault, check
from rigs.tiers import IS_SIMULATED, disk
from rigs.tiny_models import HYBRID_OPTIONS
from tests.e2e.test_speculation import mtp

pytestmark = pytest.mark.full
needs_the_stand_in = pytest.mark.skipif(not IS_SIMULATED, reason="Only the stand-in can be told to corrupt a block.")

# Of one layer's keys or values in the real model: 128 tokens, 3 heads of 64, in float16.
BLOCK_BYTES = 128 * 3 * 64 * 2


def statuses(found):
    return [found[name]["status"] for name in ("seeds", "cold", "device", "host", "disk", "store")]


@pytest.fixture(scope="module")
def fault(tmp_path_factory):
    return UploadFault(tmp_path_factory.mktemp("fault"))


@pytest.fixture(scope="module")
def hybrid_model(tmp_path_factory):
    """Its context outweighs its last token. With MTP a hit is followed by a whole block, over which an error fades."""
    tiny_models.hybrid(directory := tmp_path_factory.mktemp("hybrid"), embedding_std=3)
    return directory


@pytest.fixture(scope="class")
def server(tmp_path_factory, fault):
    directory = tmp_path_factory.mktemp("real")
    env = harness.FORK | fault.env | disk(directory / "disk")
    with harness.server(harness.REAL_MODEL, directory, env, kv_offloading_size=0.25) as running:
        yield running


class TestRealModel:
    def test_it_passes(self, server):
        status, found = check(server)
        assert (status, statuses(found)) == (0, ["ok"] * 5 + ["skipped"]), found
        assert [found[cache]["hit_tokens"] for cache in ("device", "host", "disk")] == [384] * 3

    @needs_the_stand_in
    @pytest.mark.parametrize("block", [1, 2])
    def test_one_corrupt_block_fails_it(self, server, fault, block):
        with fault.zeroing(block * BLOCK_BYTES, BLOCK_BYTES):
            status, found = check(server)
        assert (status, statuses(found)) == (1, ["ok"] * 3 + ["failed", "failed", "skipped"]), found
        assert "WRONG BLOCK" in found["host"]["advice"]


@needs_the_stand_in
@pytest.mark.parametrize("options", [HYBRID_OPTIONS, mtp(2, async_scheduling=True)], ids=["plain", "mtp"])
def test_it_passes_on_a_hybrid_model_until_a_restore_is_corrupt(hybrid_model, tmp_path, fault, options):
    env = harness.FORK | fault.env | disk(tmp_path / "disk")
    with harness.server(hybrid_model, tmp_path, env, kv_offloading_size=0.25, **options) as server:
        status, found = check(server)
        assert (status, statuses(found)) == (0, ["ok"] * 5 + ["skipped"]), found
        assert found["disk"]["hit_tokens"] >= 256
        with fault.zeroing(0, 1 << 30):
            status, found = check(server)
        assert (status, statuses(found)) == (1, ["ok"] * 3 + ["failed", "failed", "skipped"]), found


def test_it_passes_on_a_server_without_tiers(dense_model, tmp_path):
    with harness.server(dense_model, tmp_path, harness.FORK, skip_tokenizer_init=True) as server:
        status, found = check(server)
    assert (status, statuses(found)) == (0, ["ok"] * 3 + ["skipped"] * 3), found
    assert found["device"]["hit_tokens"] == 384
