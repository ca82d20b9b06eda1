"""`SQLAlchemyConversationStore`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from functools import cache
from typing import Any, ClassVar

import sqlalchemy as sa

from .._concurrency.per_process import PerProcess
from .._types.usage import NO_USAGE, Usage
from .._types.validation import check_type
from ..conversations._store import ConversationStore, ListPosition, StoredConversation, StoredMessage
from ._engines import build_engine_factory
from ._statements import Statements
from ._tables import create_missing_tables, metadata

_get_statements = cache(Statements)


class SQLAlchemyConversationStore(ConversationStore):
    """A store in SQLite or PostgreSQL. It is thread-safe, may be created before a fork, and connects on first use.

    The methods implement `ConversationStore`, which documents their arguments and results.

    Args:
        url_or_engine: A database URL, such as "sqlite:///chat.db" or "postgresql://user:password@host/database", for
            which each process opens up to 5 connections. Or an `Engine`, whose pool and timeouts then apply.
        create_tables: Whether to create missing tables on first use. Pass False if migrations create them.

    Attributes:
        metadata: The `MetaData` of the three tables, for Alembic. It is a class attribute.

    Raises:
        ConfigError: The URL is invalid, its driver is not installed, or the database is unsupported or in memory.
    """

    metadata: ClassVar[sa.MetaData] = metadata

    def __init__(self, url_or_engine: str | sa.URL | sa.Engine, *, create_tables: bool = True) -> None:
        check_type("create_tables", create_tables, bool, "True or False")
        self._engine = PerProcess(build_engine_factory(url_or_engine))
        self._should_create_tables = create_tables

    def get_conversation(self, owner: str, conversation_id: str) -> StoredConversation | None:
        """Return the conversation `conversation_id` of `owner`, or None."""
        rows = self._fetch_rows(self._statements.select_conversation, owner=owner, id=conversation_id)
        return StoredConversation(**rows[0]) if rows else None

    def list_conversations(self, owner: str, before: ListPosition | None, limit: int) -> list[StoredConversation]:
        """Return the `limit` newest conversations of `owner` whose position is less than `before`."""
        if before is None:
            rows = self._fetch_rows(self._statements.select_first_page, owner=owner, limit=limit)
        else:
            query = self._statements.select_next_page
            rows = self._fetch_rows(query, owner=owner, limit=limit, updated_at=before[0], key=before[1])
        return [StoredConversation(**row) for row in rows]

    def list_messages(self, conversation_key: str) -> list[StoredMessage]:
        """Return all messages of the conversation `conversation_key`."""
        rows = self._fetch_rows(self._statements.select_messages, key=conversation_key)
        return [StoredMessage(**row) for row in rows]

    def save_conversation(self, conversation: StoredConversation, messages: Sequence[StoredMessage]) -> bool:
        """Write `conversation` and `messages` if the preceding version is current, and return whether it was."""
        values = asdict(conversation)
        values["conversation_id"] = values.pop("id")
        if conversation.version == 1:
            statement = self._statements.insert_conversation
        else:
            statement = self._statements.update_conversation
            values |= {"expected_key": values.pop("key"), "expected_version": conversation.version - 1}
        message_rows = [{**asdict(message), "conversation_key": conversation.key} for message in messages]
        # The first statement is a write, so SQLite never has to upgrade a read lock, which fails without waiting.
        with self._begin_transaction() as connection:
            is_saved = connection.execute(statement, values).rowcount == 1
            if is_saved and message_rows:
                connection.execute(self._statements.upsert_message, message_rows)
        return is_saved

    def delete_conversation(self, conversation_key: str) -> None:
        """Delete the conversation `conversation_key` and its messages."""
        # The first statement waits for a concurrent save, so that the second one sees the messages of that save.
        with self._begin_transaction() as connection:
            connection.execute(self._statements.delete_conversation, {"key": conversation_key})
            connection.execute(self._statements.delete_messages, {"key": conversation_key})

    def add_usage(self, run_id: str, owner: str, ended_at: int, usage: Usage) -> None:
        """Record `usage` and `ended_at` for the run `run_id` of `owner`, unless it is already recorded."""
        values = {"run_id": run_id, "owner": owner, "ended_at": ended_at, **asdict(usage)}
        with self._begin_transaction() as connection:
            connection.execute(self._statements.insert_usage, values)

    def sum_usage(self, owner: str, since: int) -> Usage:
        """Return the total usage of the runs of `owner` that ended at or after `since`."""
        [sums] = self._fetch_rows(self._statements.sum_usage, owner=owner, since=since)
        return NO_USAGE if sums["total_tokens"] is None else Usage(**sums)

    def delete_usage(self, owner: str) -> None:
        """Delete the usage of all runs of `owner`."""
        with self._begin_transaction() as connection:
            connection.execute(self._statements.delete_usage, {"owner": owner})

    @property
    def _statements(self) -> Statements:
        return _get_statements(self._engine.get().dialect.name)

    def _fetch_rows(self, query: sa.Executable, **parameters: object) -> list[dict[str, Any]]:
        with self._begin_transaction() as connection:
            result = connection.execute(query, parameters)
            column_names = tuple(result.keys())
            rows = result.all()
        return [dict(zip(column_names, row, strict=True)) for row in rows]

    def _begin_transaction(self) -> AbstractContextManager[sa.Connection]:
        engine = self._engine.get()
        if self._should_create_tables:
            create_missing_tables(engine)
            self._should_create_tables = False
        return engine.begin()
