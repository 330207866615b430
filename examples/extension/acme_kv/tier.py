"""A tier in one SQLite file. It has no bound of its own: trim it with `kv-offload prune`."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from vllm_kv_offload_plugin import ConfigError, Listing, Record, Tier, TierSettings


class SqliteSettings(TierSettings):
    path: str


class SqliteTier(Tier):
    Settings = SqliteSettings
    settings: SqliteSettings

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        """A connection for each call, since calls come from many threads."""
        with closing(sqlite3.connect(self.settings.path, timeout=10)) as database, database:
            yield database

    def open(self) -> None:
        try:
            with self._database() as database:
                database.execute("CREATE TABLE IF NOT EXISTS kv (key PRIMARY KEY, used_ns, value)")
        except sqlite3.Error as error:
            raise ConfigError(f"The sqlite tier's path can't be used: {error}.") from None

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        query = "SELECT 1 FROM kv WHERE key = ?"
        with self._database() as database:
            return [bool(database.execute(query, [key]).fetchone()) for key in keys]

    def refresh(self, records: Sequence[Record]) -> list[bool]:
        query = "UPDATE kv SET used_ns = ? WHERE key = ?"
        with self._database() as database:
            return [bool(database.execute(query, [r.used_ns, r.key]).rowcount) for r in records]

    def read(self, records: Sequence[Record]) -> list[int | None]:
        query = "SELECT value FROM kv WHERE key = ?"
        with self._database() as database:
            rows = [database.execute(query, [record.key]).fetchone() for record in records]
        return [row and record.fill(row[0]) for record, row in zip(records, rows, strict=True)]

    def write(self, records: Sequence[Record]) -> int:
        rows = [(record.key, record.used_ns, record.to_bytes()) for record in records]
        with self._database() as database:
            database.executemany("REPLACE INTO kv VALUES (?, ?, ?)", rows)
        return len(records)

    def delete(self, keys: Sequence[bytes]) -> None:
        with self._database() as database:
            database.executemany("DELETE FROM kv WHERE key = ?", [[key] for key in keys])

    def scan(self) -> Iterator[Listing]:
        with self._database() as database:
            rows = database.execute("SELECT key, length(value), used_ns FROM kv").fetchall()
        return map(Listing._make, rows)
