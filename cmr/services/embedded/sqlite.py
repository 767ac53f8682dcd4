"""Queues and ledger in one SQLite file, shared by every process on the machine.

Each operation is one statement or one short transaction, so it runs on the event loop directly.
"""

import asyncio
import fcntl
import os
import sqlite3
import time
from collections import defaultdict
from collections.abc import Container, Sequence
from contextlib import suppress
from typing import Any

from cmr.errors import MissingError, ServiceError, UnavailableError
from cmr.services.interfaces import DURABLE_GROUPS, TASK_QUEUES, LedgerKey, Message

_POLL_SECONDS = 0.025
_BUSY_SECONDS = 10
_SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS queues (name TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS messages (
    id INTEGER PRIMARY KEY, queue TEXT NOT NULL REFERENCES queues ON DELETE CASCADE,
    visible_at REAL NOT NULL, receipt TEXT, body TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS rows (
    grp TEXT, name TEXT, value TEXT NOT NULL, PRIMARY KEY (grp, name)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS members (
    grp TEXT, name TEXT, member INTEGER, PRIMARY KEY (grp, name, member)) WITHOUT ROWID;
"""
_GROUP_OLD_MESSAGES = """
UPDATE messages SET grp = coalesce(json_extract(body, '$.job'), '')
WHERE queue IN (?, ?) AND json_valid(body)
"""


class Database:
    def __init__(self, path: str) -> None:
        self.path = path
        self._connection = sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None)
        # The switch to WAL does not wait for other writers, so newcomers take turns.
        with open(f"{path}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.run("PRAGMA synchronous = NORMAL")
            self.run("PRAGMA foreign_keys = ON")
            for statement in _SCHEMA.split(";"):
                self.run(statement)
            if not self.run("SELECT 1 FROM pragma_table_info('messages') WHERE name = 'grp'"):
                self.run("ALTER TABLE messages ADD COLUMN grp TEXT NOT NULL DEFAULT ''")
                self.run(_GROUP_OLD_MESSAGES, *TASK_QUEUES)
                self.run("DROP INDEX IF EXISTS due")
            self.run("CREATE INDEX IF NOT EXISTS due_by_group ON messages (queue, grp, visible_at)")
            self.run_many("INSERT OR IGNORE INTO queues VALUES (?)", [(q,) for q in TASK_QUEUES])

    def run(self, statement: str, *values: object) -> list[Any]:
        try:
            return self._connection.execute(statement, values).fetchall()
        except (sqlite3.IntegrityError, sqlite3.ProgrammingError):
            raise
        except sqlite3.DatabaseError as error:
            busy = error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)
            raise (UnavailableError if busy else ServiceError)(f"{self.path}: {error}.") from None

    def run_many(self, statement: str, rows: Sequence[Sequence[object]]) -> None:
        self.run("BEGIN IMMEDIATE")
        try:
            for values in rows:
                self.run(statement, *values)
            self.run("COMMIT")
        finally:
            self._connection.rollback()

    def close(self) -> None:
        self._connection.close()


class SqliteQueues:
    def __init__(self, database: Database) -> None:
        self._database = database
        # Receivers in this process hear of a message at once. Others poll.
        self._arrivals: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._latest_group: dict[str, str] = {}

    async def create(self, queue: str) -> None:
        self._database.run("INSERT OR IGNORE INTO queues VALUES (?)", queue)

    async def drop(self, queue: str) -> None:
        self._database.run("DELETE FROM queues WHERE name = ?", queue)
        self._latest_group.pop(queue, None)
        self._announce(queue)

    async def names(self, prefix: str) -> list[str]:
        found = self._database.run("SELECT name FROM queues ORDER BY name")
        return [name for (name,) in found if name.startswith(prefix)]

    async def address(self, queue: str) -> str:
        return f"{self._database.path}#{queue}"

    async def send(self, queue: str, bodies: Sequence[str], group: str = "") -> None:
        now = time.time()
        try:
            self._database.run_many(
                "INSERT INTO messages (queue, grp, visible_at, body) VALUES (?, ?, ?, ?)",
                [(queue, group, now, body) for body in bodies],
            )
        except sqlite3.IntegrityError:
            raise _no_queue(queue) from None
        self._announce(queue)

    async def receive(
        self,
        queue: str,
        limit: int,
        *,
        wait_seconds: float,
        hide_seconds: float,
        unwanted: Container[str] = (),
    ) -> list[Message]:
        deadline = time.monotonic() + wait_seconds
        while not (messages := self._take(queue, limit, hide_seconds, unwanted)):
            if not self._database.run("SELECT 1 FROM queues WHERE name = ?", queue):
                raise _no_queue(queue)
            if time.monotonic() >= deadline:
                break
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._arrivals[queue].wait()
        return messages

    def _take(
        self, queue: str, limit: int, hide_seconds: float, unwanted: Container[str]
    ) -> list[Message]:
        now = time.time()
        due = (
            "SELECT id FROM messages WHERE queue = ? AND grp = ? AND visible_at <= ?"
            " ORDER BY visible_at"
        )
        for group in self._groups_in_turn(queue):
            # Look first, so that an idle worker never takes the write lock.
            if group in unwanted or not self._database.run(f"{due} LIMIT 1", queue, group, now):
                continue
            self._latest_group[queue] = group
            receipt = os.urandom(6).hex()
            taken = self._database.run(
                f"UPDATE messages SET visible_at = ?, receipt = ? WHERE id IN ({due} LIMIT ?)"
                " RETURNING id, body",
                *(now + hide_seconds, receipt, queue, group, now, limit),
            )
            return [Message(body, f"{row}:{receipt}") for row, body in sorted(taken)]
        return []

    def _groups_in_turn(self, queue: str) -> list[str]:
        """Those after the one served last, and then the rest. Each takes one step in the index."""
        after = "SELECT min(grp) FROM messages WHERE queue = ? AND grp > ?"
        groups, latest = [""], self._latest_group.get(queue, "")
        while (group := self._database.run(after, queue, groups[-1])[0][0]) is not None:
            groups.append(group)
        return sorted(groups, key=lambda group: group <= latest)

    async def hide(self, queue: str, message: Message, seconds: float) -> None:
        self._database.run(
            "UPDATE messages SET visible_at = ? WHERE id = ? AND receipt = ?",
            *(time.time() + seconds, *_row_and_receipt(message)),
        )
        self._announce(queue)

    async def acknowledge(self, queue: str, messages: Sequence[Message]) -> None:
        receipts = [_row_and_receipt(message) for message in messages]
        self._database.run_many("DELETE FROM messages WHERE id = ? AND receipt = ?", receipts)

    def _announce(self, queue: str) -> None:
        if arrival := self._arrivals.pop(queue, None):
            arrival.set()


def _row_and_receipt(message: Message) -> tuple[str, str]:
    row, _, receipt = message.receipt.partition(":")
    return row, receipt


def _no_queue(queue: str) -> MissingError:
    return MissingError(f"There is no queue {queue!r}.")


class SqliteLedger:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, keys: Sequence[LedgerKey]) -> list[str | None]:
        select = "SELECT value FROM rows WHERE grp = ? AND name = ?"
        return [
            found[0][0] if (found := self._database.run(select, *key)) else None for key in keys
        ]

    async def swap(self, key: LedgerKey, old: str | None, new: str) -> bool:
        if key.group not in DURABLE_GROUPS:
            return self._swap(key, old, new)
        self._database.run("PRAGMA synchronous = FULL")
        try:
            return self._swap(key, old, new)
        finally:
            self._database.run("PRAGMA synchronous = NORMAL")

    def _swap(self, key: LedgerKey, old: str | None, new: str) -> bool:
        if old is None:
            insert = "INSERT OR IGNORE INTO rows VALUES (?, ?, ?) RETURNING 1"
            return bool(self._database.run(insert, *key, new))
        update = "UPDATE rows SET value = ? WHERE grp = ? AND name = ? AND value = ? RETURNING 1"
        return bool(self._database.run(update, new, *key, old))

    async def add(self, key: LedgerKey, member: int) -> set[int]:
        self._database.run("INSERT OR IGNORE INTO members VALUES (?, ?, ?)", *key, member)
        return self._members(key)

    async def members(self, keys: Sequence[LedgerKey]) -> list[set[int]]:
        return [self._members(key) for key in keys]

    def _members(self, key: LedgerKey) -> set[int]:
        select = "SELECT member FROM members WHERE grp = ? AND name = ?"
        return {member for (member,) in self._database.run(select, *key)}

    async def rows(self, group: str) -> dict[str, str]:
        select = "SELECT name, value FROM rows WHERE grp = ? ORDER BY name"
        return dict(self._database.run(select, group))

    async def delete(self, keys: Sequence[LedgerKey]) -> None:
        for table in ("rows", "members"):
            self._database.run_many(f"DELETE FROM {table} WHERE grp = ? AND name = ?", keys)
