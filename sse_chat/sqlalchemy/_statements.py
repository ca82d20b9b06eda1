"""The store's SQL statements. They are built once, because building one costs more CPU time than executing it."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from .._types.usage import USAGE_COUNT_FIELDS
from ._tables import conversation_table, message_table, usage_table


class Statements:
    """The statements for the dialect `dialect_name`. Each query labels its columns with the fields of its result."""

    def __init__(self, dialect_name: str) -> None:
        insert: Any = postgresql.insert if dialect_name == "postgresql" else sqlite.insert
        conversation = conversation_table.c
        message = message_table.c
        usage = usage_table.c

        select_by_owner = sa.select(
            *(column.label("id") if column is conversation.conversation_id else column for column in conversation)
        ).where(conversation.owner == sa.bindparam("owner"))
        self.select_conversation = select_by_owner.where(conversation.conversation_id == sa.bindparam("id"))
        self.select_first_page = select_by_owner.order_by(
            conversation.updated_at.desc(), conversation.key.desc()
        ).limit(sa.bindparam("limit"))
        self.select_next_page = self.select_first_page.where(
            sa.tuple_(conversation.updated_at, conversation.key)
            < sa.tuple_(sa.bindparam("updated_at", type_=sa.BigInteger), sa.bindparam("key", type_=sa.String))
        )
        self.insert_conversation = (
            insert(conversation_table).on_conflict_do_nothing().execution_options(preserve_rowcount=True)
        )
        self.update_conversation = conversation_table.update().where(
            conversation.key == sa.bindparam("expected_key"), conversation.version == sa.bindparam("expected_version")
        )
        self.delete_conversation = conversation_table.delete().where(conversation.key == sa.bindparam("key"))

        is_in_conversation = message.conversation_key == sa.bindparam("key")
        content_columns = (message.parent_id, message.role, message.status, message.data)
        self.select_messages = sa.select(message.id, *content_columns).where(is_in_conversation)
        insert_message = insert(message_table)
        self.upsert_message = insert_message.on_conflict_do_update(
            index_elements=[message.id],
            set_={column.name: insert_message.excluded[column.name] for column in content_columns},
        )
        self.delete_messages = message_table.delete().where(is_in_conversation)

        self.insert_usage = insert(usage_table).on_conflict_do_nothing()
        self.sum_usage = sa.select(
            # PostgreSQL's sum of integers is a decimal.
            *(sa.cast(sa.func.sum(usage[name]), usage[name].type).label(name) for name in USAGE_COUNT_FIELDS),
            (sa.func.count().filter(usage.estimated) > 0).label("estimated"),
        ).where(usage.owner == sa.bindparam("owner"), usage.ended_at >= sa.bindparam("since"))
        self.delete_usage = usage_table.delete().where(usage.owner == sa.bindparam("owner"))
