"""A conversation store for SQLite and PostgreSQL. Requires the extra `sse-chat[sqlalchemy]`."""

try:
    import sqlalchemy as _sqlalchemy  # noqa: F401
except ImportError as error:
    raise ModuleNotFoundError(
        "sse_chat.sqlalchemy requires SQLAlchemy: install the extra sse-chat[sqlalchemy]"
    ) from error

from ._store import SQLAlchemyConversationStore

__all__ = ["SQLAlchemyConversationStore"]
