"""Which entries a directory holds and in what order they go, shared by all the engines that use it.

Only writers consult it. A row is added before its file and removed after it, so whenever a process is killed, the
files take no more room than the rows say.
"""

import fcntl
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from vllm_ascend_cache.storage.base import Usage
from vllm_ascend_cache.storage.disk.priorities import STEP, Priorities

_OWNER_BYTES = 8
# Nothing uses `totals.boot`. The column stays because a 0.1.0 engine deletes an index that lacks it.
_SCHEMA = """
BEGIN;
CREATE TABLE entries (name BLOB PRIMARY KEY, owner BLOB, size INTEGER, used REAL) WITHOUT ROWID;
CREATE INDEX by_use ON entries (used);
CREATE TABLE totals (count INTEGER, size INTEGER, boot TEXT);
INSERT INTO totals VALUES (0, 0, NULL);
CREATE TRIGGER added AFTER INSERT ON entries BEGIN UPDATE totals SET count = count + 1, size = size + new.size; END;
CREATE TRIGGER removed AFTER DELETE ON entries BEGIN UPDATE totals SET count = count - 1, size = size - old.size; END;
PRAGMA user_version = 1;
COMMIT;
"""
# A stored index may lack this table.
_BOOTS = "CREATE TABLE IF NOT EXISTS boots (id TEXT PRIMARY KEY) WITHOUT ROWID"
# A little older towards a prefix's tail, which is useless without the head. A priority leaves a time fewer digits.
_TOUCH = f"""
UPDATE entries SET used = CASE WHEN used < {STEP} THEN :now - 1e-6 * :position
    ELSE CAST(used / {STEP} AS INTEGER) * {STEP} + :now - 1e-4 * :position END
WHERE name = :name
"""


class Index:
    """One transaction. An `owner` is the start of a namespace, and `used` is a time in seconds."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def __contains__(self, name: str) -> bool:
        return any(self._database.execute("SELECT 1 FROM entries WHERE name = ?", (bytes.fromhex(name),)))

    def usage(self) -> Usage:
        return Usage(*self._database.execute("SELECT count, size FROM totals").fetchone())

    def was_reconciled_in(self, boot: str) -> bool:
        """Whether the host with this boot id has compared the rows with the files. A power cut loses some of each."""
        self._database.execute(_BOOTS)
        return any(self._database.execute("SELECT 1 FROM boots WHERE id = ?", (boot,)))

    def mark_reconciled_in(self, boot: str) -> None:
        self._database.execute(_BOOTS)
        self._database.execute("INSERT OR IGNORE INTO boots VALUES (?)", (boot,))

    def add(self, rows: Iterable[tuple[str, bytes, int, float]]) -> None:
        """Each is a name, a namespace, a size and a time. A name that is there already is left as it is."""
        rows_ = ((bytes.fromhex(name), namespace[:_OWNER_BYTES], *rest) for name, namespace, *rest in rows)
        self._database.executemany("INSERT OR IGNORE INTO entries VALUES (?, ?, ?, ?)", rows_)

    def remove(self, names: Iterable[str]) -> None:
        self._database.executemany("DELETE FROM entries WHERE name = ?", ((bytes.fromhex(name),) for name in names))

    def touch(self, positions: Mapping[str, int], now: float) -> None:
        """`positions` are those in a prefix."""
        rows = ({"name": bytes.fromhex(name), "position": at, "now": now} for name, at in positions.items())
        self._database.executemany(_TOUCH, rows)

    def priorities(self) -> Priorities:
        return Priorities(self._database)

    def demote(self, namespace: bytes) -> None:
        self._database.execute("UPDATE entries SET used = 0 WHERE owner = ?", (namespace[:_OWNER_BYTES],))

    def demoted(self) -> list[str]:
        return [name.hex() for (name,) in self._database.execute("SELECT name FROM entries WHERE used = 0")]

    def oldest(self, count: int) -> list[tuple[str, int]]:
        rows = self._database.execute("SELECT name, size FROM entries ORDER BY used LIMIT ?", (count,))
        return [(name.hex(), size) for name, size in rows]

    def times_from(self, first_byte: int) -> dict[str, float]:
        """The last use of each entry whose name starts with this byte. 0 after `demote`."""
        bounds = (bytes([first_byte]), bytes([first_byte]) + b"\xff" * 32)
        rows = self._database.execute("SELECT name, used FROM entries WHERE name BETWEEN ? AND ?", bounds)
        return {name.hex(): used % STEP for name, used in rows}


@contextmanager
def transaction(root: Path) -> Iterator[Index]:
    """Waits its turn among all processes. A damaged index is deleted, and raises OSError.

    The database is opened afresh under a lock of our own, so that it can be replaced while other engines run.
    It does not use a write-ahead log, which would not work on NFS.
    """
    path = root / "index.sqlite"
    with open(os.open(root / "lock", os.O_RDWR | os.O_CREAT, 0o600), "r+b") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        try:
            with closing(sqlite3.connect(path)) as database:
                database.execute("PRAGMA synchronous = OFF")
                if not database.execute("PRAGMA user_version").fetchone()[0]:
                    database.executescript(_SCHEMA)
                with database:
                    yield Index(database)
        except sqlite3.DatabaseError as error:
            # An operational error is mostly the disk's: full, read-only or failing.
            if not isinstance(error, sqlite3.OperationalError) or "no such" in str(error):
                path.unlink(missing_ok=True)
                path.with_name(f"{path.name}-journal").unlink(missing_ok=True)
            raise OSError(f"{path}: {error}") from None
        finally:
            # Closing would not release it if another thread had forked meanwhile.
            fcntl.flock(lock, fcntl.LOCK_UN)
