"""Results that cost time or money, kept in the run folder under a digest of what they depend on."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any


class Cache:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "cache.sqlite"

    def connect(self) -> closing[sqlite3.Connection]:
        db = sqlite3.connect(self.path)
        db.execute("CREATE TABLE IF NOT EXISTS result (key PRIMARY KEY, value)")
        return closing(db)

    def get(self, keys: list[str]) -> dict[str, Any]:
        """The values of those keys that are there."""
        query = "SELECT key, value FROM result WHERE key = ?"
        with self.connect() as db:
            return dict(found for key in keys for found in db.execute(query, [key]))

    def put(self, values: dict[str, Any]) -> None:
        """All of them, or, if interrupted, none."""
        with self.connect() as db, db:
            db.executemany("INSERT OR REPLACE INTO result VALUES (?, ?)", values.items())
