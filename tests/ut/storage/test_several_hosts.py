"""Hosts that share a directory. A host is a boot id, and its mounts are a table in the kernel's format."""

import re
from contextlib import closing
from sqlite3 import connect
from unittest import mock

import psutil
import pytest

from tests.ut.storage.test_disk import ENTRY, opened, write
from vllm_ascend_cache import settings
from vllm_ascend_cache.kv_offload import tier_specs
from vllm_ascend_cache.storage.disk import mounts, upkeep
from vllm_ascend_cache.storage.disk.files import EntryFiles
from vllm_ascend_cache.storage.disk.store import DiskStore


def scans(store, boot):
    """Whether the upkeep that follows each write lists the files, on the host with this boot id."""
    with (
        mock.patch.object(upkeep, "boot_id", return_value=boot),
        mock.patch.object(EntryFiles, "starting_with", autospec=True, side_effect=EntryFiles.starting_with) as listing,
    ):
        store.maintain()
    return listing.called


def sql(store, statement):
    with closing(connect(store.root / "index.sqlite")) as database, database:
        return database.execute(statement).fetchall()


def test_each_host_scans_the_directory_once_after_its_boot(tmp_path):
    store, scanned = DiskStore(tmp_path, 100 * ENTRY), []
    for number, boot in enumerate(["a", "b", "a", "b", "a", "b rebooted", "a", "b rebooted"]):
        scanned.append(scans(store, boot))
        write(store, number)
    assert scanned == [True, True, False, False, False, True, False, False]
    (store.root / "index.sqlite").unlink()
    assert scans(store, "a")
    assert sql(store, "SELECT count FROM totals") == [(8,)]


def test_an_index_without_the_table_of_boots_is_kept_and_scanned_once(tmp_path):
    write(store := opened(tmp_path), 0)
    sql(store, "DROP TABLE boots")
    sql(store, "UPDATE totals SET boot = 'a'")
    rows = sql(store, "SELECT * FROM entries")
    assert [scans(store, boot) for boot in "aa"] == [True, False]
    assert sql(store, "SELECT * FROM entries") == rows
    assert sql(store, "SELECT * FROM totals") == [(1, ENTRY, "a")]
    assert sql(store, "PRAGMA user_version") == [(1,)]


@pytest.fixture
def mount(tmp_path, monkeypatch):
    def set_table(*lines):
        (table := tmp_path / "proc/self/mounts").parent.mkdir(parents=True)
        table.write_text("".join(f"server:/kv {line} 0 0\n" for line in lines))
        monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path / "proc"))

    return set_table


@pytest.mark.parametrize(
    ("kind", "options", "named"),
    [
        ("nfs4", "rw,vers=4.2,hard,local_lock=none", ["lookupcache=positive"]),
        ("nfs4", "rw,lookupcache=pos,local_lock=none", []),
        ("nfs4", "rw,lookupcache=none", []),
        ("nfs", "rw,sync,acdirmin=0,acdirmax=0,noac", []),
        ("nfs", "rw,vers=3,nolock,local_lock=all", ["lookupcache=positive", "local_lock=all"]),
        ("nfs4", "rw,nocto,lookupcache=pos", ["nocto"]),
        ("ext4", "rw", []),
    ],
)
def test_each_nfs_option_that_keeps_hosts_apart_is_named(mount, tmp_path, kind, options, named):
    mount("/ ext4 rw", f"{tmp_path} {kind} {options}")
    assert re.findall(r"Mount it with(?:out)? ([\w=]+)", mounts.advice(tmp_path / "kv") or "") == named


def test_the_mount_that_counts_is_the_one_that_holds_the_directory(mount, tmp_path):
    mount(
        f"{tmp_path}/a\\040b autofs rw", f"{tmp_path}/a\\040b nfs4 rw", f"{tmp_path}/a\\040b/local xfs rw", "/ xfs rw"
    )
    (tmp_path / "link").symlink_to(tmp_path / "a b/kv")
    places = ["a b/kv", "link", "a b/local/kv", "a bc"]
    assert [bool(mounts.advice(tmp_path / place)) for place in places] == [True, True, False, False]


def test_start_up_warns_of_such_a_mount(mount, tmp_path, caplog):
    mount(f"{tmp_path} nfs4 rw")
    tier_specs.check(
        settings.parse({f"{settings.PREFIX}DISK_DIR": str(tmp_path), f"{settings.PREFIX}DISK_SIZE": "1GB"})
    )
    assert "lookupcache=positive" in caplog.text
