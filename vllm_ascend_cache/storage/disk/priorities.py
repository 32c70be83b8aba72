"""Priorities in a directory's index.

An entry's priority is added to its time of last use, in steps of more than a century. So one order of eviction serves
for both.
"""

import sqlite3
from collections.abc import Iterable

STEP = 1 << 32

_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS priorities (name BLOB, priority INTEGER, until REAL, PRIMARY KEY (name, priority))"
    " WITHOUT ROWID",
    "CREATE INDEX IF NOT EXISTS by_end ON priorities (until)",
    "CREATE TRIGGER IF NOT EXISTS gone AFTER DELETE ON entries BEGIN DELETE FROM priorities WHERE name = old.name; END",
)
# Triggers keep this sum, so it stays right whichever release changes the entries.
_SUM = (
    "SAVEPOINT sum",
    f"CREATE TABLE prioritised AS SELECT total(size) AS size FROM entries WHERE used >= {STEP}",
    f"""CREATE TRIGGER sum_added AFTER INSERT ON entries WHEN new.used >= {STEP}
    BEGIN UPDATE prioritised SET size = size + new.size; END""",
    f"""CREATE TRIGGER sum_removed AFTER DELETE ON entries WHEN old.used >= {STEP}
    BEGIN UPDATE prioritised SET size = size - old.size; END""",
    f"""CREATE TRIGGER sum_changed AFTER UPDATE OF used ON entries WHEN (new.used >= {STEP}) != (old.used >= {STEP})
    BEGIN UPDATE prioritised SET size = size + new.size * ((new.used >= {STEP}) - (old.used >= {STEP})); END""",
    "RELEASE sum",
)
_GRANT = """
INSERT INTO priorities SELECT name, :priority, :until FROM entries WHERE name = :name AND used > 0
ON CONFLICT (name, priority) DO UPDATE SET until = max(until, :until)
"""
_RANK = f"""
UPDATE entries SET used = used + {STEP} * (
    (SELECT coalesce(max(priority), 0) FROM priorities WHERE name = :name) - CAST(used / {STEP} AS INTEGER)
) WHERE name = :name AND used > 0
"""


class Priorities:
    """Within one transaction. An entry has the highest of its live priorities."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        has_sum = database.execute("SELECT 1 FROM sqlite_master WHERE name = 'prioritised'").fetchone()
        for statement in _SCHEMA if has_sum else (*_SCHEMA, *_SUM):
            database.execute(statement)

    def grant(self, names: Iterable[str], priority: int, until: float) -> None:
        keys = [bytes.fromhex(name) for name in names]
        self._database.executemany(_GRANT, ({"name": key, "priority": priority, "until": until} for key in keys))
        self._rank(keys)

    def expire(self, now: float) -> None:
        keys = [key for (key,) in self._database.execute("SELECT name FROM priorities WHERE until <= ?", (now,))]
        if keys:
            self._database.execute("DELETE FROM priorities WHERE until <= ?", (now,))
            self._rank(keys)

    def limit_to(self, num_bytes: float) -> None:
        """The lowest and then the oldest end early."""
        excess, keys = self._database.execute("SELECT size FROM prioritised").fetchone()[0] - num_bytes, []
        for key, size in self._database.execute(f"SELECT name, size FROM entries WHERE used >= {STEP} ORDER BY used"):
            if excess <= 0:
                break
            keys.append(key)
            excess -= size
        self._database.executemany("DELETE FROM priorities WHERE name = ?", ((key,) for key in keys))
        self._rank(keys)

    def _rank(self, keys: Iterable[bytes]) -> None:
        self._database.executemany(_RANK, ({"name": key} for key in keys))
