import gc
import os
from pathlib import Path

import pytest

from tests.ut.kv_offload.support import DENSE
from vllm_ascend_cache import settings
from vllm_ascend_cache.common import host_memory
from vllm_ascend_cache.kv_offload import tier_specs
from vllm_ascend_cache.kv_offload.region import Region
from vllm_ascend_cache.storage import fingerprint
from vllm_ascend_cache.storage.disk.store import DiskStore

MIB = 1 << 20
CONTAINERS = {
    "v2, own namespace": ("0::/", "", "memory.max", "memory.current", "inactive_file"),
    "v2, a parent's limit": ("0::/pod/container", "pod", "memory.max", "memory.current", "active_file"),
    "v1": (
        "4:cpu,memory:/docker/1",
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
}


@pytest.mark.parametrize("case", CONTAINERS.values(), ids=CONTAINERS)
def test_a_containers_limit_binds_and_its_page_cache_is_free(tmp_path, monkeypatch, case):
    membership, group, limit, usage, cache = case
    files = {limit: 100 * MIB, usage: 70 * MIB, "memory.stat": f"shmem 5\n{cache} {20 * MIB}"}
    files = {f"sys/fs/cgroup/{group}/{name}": value for name, value in files.items()}
    unlimited = {f"sys/fs/cgroup/pod/container/{name}": value for name, value in [(limit, "max"), (usage, 1)]}
    for name, value in (files | unlimited | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(host_memory, "_ROOT", tmp_path)
    assert host_memory.available() == (50 * MIB, "left under this container's memory limit")


def test_more_than_there_is_gets_a_clear_refusal():
    with pytest.raises(host_memory.NotEnoughMemory, match=r"--kv-offloading-size\) needs 4096 GiB .* only"):
        Region.create(DENSE, 1 << 30)


def test_a_region_is_committed_outside_dev_shm_and_goes_with_its_owner():
    before = set(os.listdir("/dev/shm"))
    region = Region.create(DENSE, 64)
    path, name = region.address
    assert os.stat(path).st_blocks * 512 >= 64 * 4096 and os.readlink(path).startswith("/memfd:")
    assert not [file for file in set(os.listdir("/dev/shm")) - before if "ascend" in file]
    region.views(3, 0)[1][:2] = b"ok"
    assert Region(DENSE, region.address).views(3, 0)[1][:2] == b"ok"
    del region
    gc.collect()
    assert name not in Path("/proc/self/maps").read_text() and not os.path.exists(path)


def test_weights_are_hashed_once_and_again_when_they_change_unseen(tmp_path, monkeypatch):
    hashed, real, weights = [], fingerprint._hash, tmp_path / "model.safetensors"
    monkeypatch.setattr(fingerprint, "_hash", lambda path: hashed.append(path) or real(path))

    def digest():
        return fingerprint.Fingerprints(tmp_path / "notes").of_files(tmp_path, [weights])

    weights.write_bytes(b"old")
    # A file that has only just been written could change again without a new timestamp.
    assert digest() == digest() and len(hashed) == 2
    monkeypatch.setattr(fingerprint, "_SETTLED_NS", 0)
    old, stat = digest(), weights.stat()
    assert digest() == old and len(hashed) == 3

    (note,) = (tmp_path / "notes").iterdir()
    note.write_bytes(b"x" + note.read_bytes()[1:])
    assert digest() == old and len(hashed) == 4

    while weights.stat().st_ctime_ns == stat.st_ctime_ns:
        weights.write_bytes(b"new")
        os.utime(weights, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert digest() != old


def options(**given):
    return settings.parse({settings.variable(name): str(value) for name, value in given.items()})


@pytest.mark.parametrize(("text", "size"), [("500GiB", 500 << 30), ("2 tb", 2 * 10**12), ("1.5G", 15 * 10**8)])
def test_sizes_are_read_as_people_write_them(text, size):
    assert options(disk_dir="/cache", disk_size=text).disk_size == size


@pytest.mark.parametrize(("given", "missing"), [({"disk_dir": "/cache"}, "SIZE"), ({"disk_size": "1GB"}, "DIR")])
def test_a_disk_needs_both_its_settings(given, missing):
    with pytest.raises(settings.SettingError, match=f"needs VLLM_ASCEND_CACHE_DISK_{missing}"):
        options(**given)


@pytest.mark.parametrize("spelling", ["kv", "kv/", "kv/../kv", "link"])
def test_the_processor_cache_may_not_share_the_disk_tiers_directory(tmp_path, spelling):
    (tmp_path / "link").symlink_to("kv")
    given = dict(disk_dir=tmp_path / "kv", disk_size="1GB")
    tier_specs.check(options(**given, processor_dir=tmp_path / "kv" / "media"))
    with pytest.raises(settings.SettingError, match=r"PROCESSOR_DIR and .*DISK_DIR are the same directory"):
        tier_specs.check(options(**given, processor_dir=f"{tmp_path}/{spelling}"))


def test_an_unusable_directory_stops_start_up(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(settings.SettingError, match=r"DISK_DIR=.*no directory"):
        tier_specs.check(options(disk_dir=tmp_path / "file" / "cache", disk_size="1GB"))
    tier_specs.check(shared := options(disk_dir=tmp_path, disk_size="1GB"))
    DiskStore(tmp_path).root.chmod(0o777)
    with pytest.raises(settings.SettingError, match="writable by no other"):
        tier_specs.check(shared)
