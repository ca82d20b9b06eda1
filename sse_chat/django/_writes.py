"""The SQL of `save_conversation`, which every run calls every 4 s. The ORM would use over twice the CPU time."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any

from ..conversations._store import StoredConversation, StoredMessage

CONVERSATION_COLUMNS = {
    field.name: "conversation_id" if field.name == "id" else field.name for field in fields(StoredConversation)
}
"""The column of each field of `StoredConversation`."""
MESSAGE_COLUMNS = [field.name for field in fields(StoredMessage)]


def _build_insert(table: str, columns: Iterable[str]) -> str:
    quoted_columns = [f'"{column}"' for column in columns]
    return f"INSERT INTO {table} ({', '.join(quoted_columns)}) VALUES ({', '.join(['%s'] * len(quoted_columns))})"


_INSERT_CONVERSATION = f"{_build_insert('sse_chat_conversation', CONVERSATION_COLUMNS.values())} ON CONFLICT DO NOTHING"
_UPDATE_CONVERSATION = (
    f"UPDATE sse_chat_conversation SET {', '.join(f'"{column}" = %s' for column in CONVERSATION_COLUMNS.values())} "
    'WHERE "key" = %s AND "version" = %s'
)
_UPSERT_MESSAGE = (
    f"{_build_insert('sse_chat_message', ['conversation_key', *MESSAGE_COLUMNS])} ON CONFLICT (id) DO UPDATE SET "
    + ", ".join(f'"{column}" = excluded."{column}"' for column in MESSAGE_COLUMNS if column != "id")
)


def write_conversation(cursor: Any, conversation: StoredConversation, messages: Sequence[StoredMessage]) -> bool:
    """Implement `ConversationStore.save_conversation` with `cursor`, which must be in a new transaction.

    The first statement is a write, because SQLite does not wait for its lock in a transaction that has read.
    """
    values = [getattr(conversation, name) for name in CONVERSATION_COLUMNS]
    if conversation.version == 1:
        cursor.execute(_INSERT_CONVERSATION, values)
    else:
        cursor.execute(_UPDATE_CONVERSATION, [*values, conversation.key, conversation.version - 1])
    if not cursor.rowcount:
        return False
    for message in messages:
        cursor.execute(_UPSERT_MESSAGE, [conversation.key, *(getattr(message, name) for name in MESSAGE_COLUMNS)])
    return True
