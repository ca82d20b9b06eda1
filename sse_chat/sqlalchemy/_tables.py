"""Version 1 of the tables, which `sse_chat.django` also uses. See docs/conversation-stores.md."""

import sqlalchemy as sa

_SCHEMA_LOCK_ID = int.from_bytes(b"sse_chat")

metadata = sa.MetaData()

conversation_table = sa.Table(
    "sse_chat_conversation",
    metadata,
    sa.Column("key", sa.String(32), primary_key=True),
    sa.Column("owner", sa.String(255), nullable=False),
    sa.Column("conversation_id", sa.String(128), nullable=False),
    sa.Column("title", sa.String(100), nullable=False),
    sa.Column("created_at", sa.BigInteger, nullable=False),
    sa.Column("updated_at", sa.BigInteger, nullable=False),
    sa.Column("version", sa.BigInteger, nullable=False),
    sa.Column("head_id", sa.String(32), nullable=False),
    sa.Column("run_id", sa.String(32), nullable=False),
    sa.Column("lease_expires_at", sa.BigInteger, nullable=False),
    sa.Column("max_history_tokens", sa.BigInteger),
    sa.UniqueConstraint("owner", "conversation_id", name="sse_chat_conversation_owner_id"),
    sa.Index("sse_chat_conversation_list", "owner", "updated_at", "key"),
)

message_table = sa.Table(
    "sse_chat_message",
    metadata,
    sa.Column("id", sa.String(32), primary_key=True),
    sa.Column(
        "conversation_key",
        sa.ForeignKey(conversation_table.c.key, deferrable=True, initially="DEFERRED"),
        nullable=False,
    ),
    sa.Column("parent_id", sa.String(32), nullable=False),
    sa.Column("role", sa.String(16), nullable=False),
    sa.Column("status", sa.String(32), nullable=False),
    sa.Column("data", sa.Text, nullable=False),
    sa.Index("sse_chat_message_conversation", "conversation_key"),
)

usage_table = sa.Table(
    "sse_chat_usage",
    metadata,
    sa.Column("run_id", sa.String(32), primary_key=True),
    sa.Column("owner", sa.String(255), nullable=False),
    sa.Column("ended_at", sa.BigInteger, nullable=False),
    sa.Column("prompt_tokens", sa.BigInteger, nullable=False),
    sa.Column("completion_tokens", sa.BigInteger, nullable=False),
    sa.Column("total_tokens", sa.BigInteger, nullable=False),
    sa.Column("cached_tokens", sa.BigInteger),
    sa.Column("reasoning_tokens", sa.BigInteger),
    sa.Column("cache_write_tokens", sa.BigInteger),
    sa.Column("cost", sa.Double().with_variant(sa.REAL(), "sqlite")),
    sa.Column("estimated", sa.Boolean, nullable=False),
    sa.Index("sse_chat_usage_owner", "owner", "ended_at"),
)


def create_missing_tables(engine: sa.Engine) -> None:
    """Create the tables that the database of `engine` lacks, under a database lock that serializes concurrent calls."""
    with engine.begin() as connection:
        if engine.dialect.name == "postgresql":
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_SCHEMA_LOCK_ID)))
        else:
            if connection.connection.in_transaction:  # an application's engine may emit its own deferred BEGIN
                connection.exec_driver_sql("ROLLBACK")
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        metadata.create_all(connection)
