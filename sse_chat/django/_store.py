"""`DjangoConversationStore`, which stores conversations with the Django ORM."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

from django.apps import apps
from django.db import Error, connections, router, transaction
from django.db.models import Count, F, Q, Sum

from .._concurrency.app_scope import release_idle_connections
from .._concurrency.per_process import PerProcess
from .._types.exceptions import ConfigError
from .._types.usage import NO_USAGE, USAGE_COUNT_FIELDS, Usage
from .._types.validation import check_type
from ..conversations._store import ConversationStore, ListPosition, StoredConversation, StoredMessage
from ._writes import CONVERSATION_COLUMNS, MESSAGE_COLUMNS, write_conversation

# Django imports this package before it can define models.
lazy from .models import Conversation, Message, RunUsage

_MAX_CONCURRENT_OPERATIONS = 8
_QUEUE_TIMEOUT = 30.0


class DjangoConversationStore(ConversationStore):
    """A store in a Django project's SQLite or PostgreSQL database. Requires "sse_chat.django" in `INSTALLED_APPS`.

    The methods implement `ConversationStore`, which documents their arguments and results. They use the current
    thread's connection, which the service releases. At most 8 run at once in each process, or 1 on SQLite. A method
    that writes raises ConfigError inside a transaction, because other workers must see its write when it returns.

    Args:
        using: An alias in `DATABASES`. The default is the routers' database for writes, which also serves the reads.

    Raises:
        ConfigError: `using` is not a string.
    """

    def __init__(self, using: str | None = None) -> None:
        if using is not None:
            check_type("using", using, str, "an alias in DATABASES")
        self._using = using
        # Each thread has its own connection, so a burst of writes would exceed the server's connection limit.
        self._server_semaphore = PerProcess(partial(threading.Semaphore, _MAX_CONCURRENT_OPERATIONS))
        # SQLite polls for its lock, so one of many waiting threads would time out with "database is locked".
        self._sqlite_semaphore = PerProcess(threading.Semaphore)

    def get_conversation(self, owner: str, conversation_id: str) -> StoredConversation | None:
        """Return the conversation `conversation_id` of `owner`, or None."""
        with self._access_database() as alias:
            rows = Conversation.objects.using(alias).filter(owner=owner, conversation_id=conversation_id)
            return next(iter(_read_conversations(rows)), None)

    def list_conversations(self, owner: str, before: ListPosition | None, limit: int) -> list[StoredConversation]:
        """Return the `limit` newest conversations of `owner` whose position is less than `before`."""
        with self._access_database() as alias:
            rows = Conversation.objects.using(alias).filter(owner=owner).order_by("-updated_at", "-key")
            if before is not None:
                updated_at, key = before
                rows = rows.filter(Q(updated_at__lt=updated_at) | Q(key__lt=key), updated_at__lte=updated_at)
            return _read_conversations(rows[:limit])

    def list_messages(self, conversation_key: str) -> list[StoredMessage]:
        """Return all messages of the conversation `conversation_key`."""
        with self._access_database() as alias:
            rows = Message.objects.using(alias).filter(conversation=conversation_key)
            return [StoredMessage(**row) for row in rows.values(*MESSAGE_COLUMNS)]

    def save_conversation(self, conversation: StoredConversation, messages: Sequence[StoredMessage]) -> bool:
        """Write `conversation` and `messages` if the preceding version is current, and return whether it was."""
        with (
            self._access_database(is_write=True) as alias,
            transaction.atomic(alias),
            connections[alias].cursor() as cursor,
        ):
            return write_conversation(cursor, conversation, messages)

    def delete_conversation(self, conversation_key: str) -> None:
        """Delete the conversation `conversation_key` and its messages."""
        with self._access_database(is_write=True) as alias, transaction.atomic(alias):
            rows = Conversation.objects.using(alias).filter(key=conversation_key)
            # The update locks the row, so that no message is inserted between Django's two DELETE statements.
            if rows.update(version=F("version") + 1):
                rows.delete()

    def add_usage(self, run_id: str, owner: str, ended_at: int, usage: Usage) -> None:
        """Record `usage` and `ended_at` for the run `run_id` of `owner`, unless it is already recorded."""
        with self._access_database(is_write=True) as alias:
            row = RunUsage(run_id=run_id, owner=owner, ended_at=ended_at, **asdict(usage))
            RunUsage.objects.using(alias).bulk_create([row], ignore_conflicts=True)

    def sum_usage(self, owner: str, since: int) -> Usage:
        """Return the total usage of the runs of `owner` that ended at or after `since`."""
        with self._access_database() as alias:
            rows = RunUsage.objects.using(alias).filter(owner=owner, ended_at__gte=since)
            sums = rows.aggregate(
                run_count=Count("*"),
                estimated_count=Count("run_id", filter=Q(estimated=True)),
                **{name: Sum(name) for name in USAGE_COUNT_FIELDS},
            )
        if not sums["run_count"]:
            return NO_USAGE
        return Usage(**{name: sums[name] for name in USAGE_COUNT_FIELDS}, estimated=sums["estimated_count"] > 0)

    def delete_usage(self, owner: str) -> None:
        """Delete the usage of all runs of `owner`."""
        with self._access_database(is_write=True) as alias:
            RunUsage.objects.using(alias).filter(owner=owner).delete()

    @contextmanager
    def _access_database(self, *, is_write: bool = False) -> Iterator[str]:
        """Yield the database's alias, within the concurrency limit. If `is_write`, refuse an outer transaction."""
        alias = self._get_alias()
        database = connections[alias]
        if _is_in_transaction(database):
            if is_write:
                raise ConfigError(
                    f"DjangoConversationStore cannot write inside a transaction on the database {alias!r}. Call the "
                    "service outside atomic(), in a view with non_atomic_requests. In a test, use "
                    "django_db(transaction=True) or TransactionTestCase."
                )
            yield alias  # without the semaphore, whose holder may be waiting for this transaction
            return
        semaphore = self._sqlite_semaphore if database.vendor == "sqlite" else self._server_semaphore
        with _hold_semaphore(semaphore.get()):
            try:
                yield alias
            except Error:
                database.close()  # outside a request, Django would reuse a broken connection
                raise

    def _get_alias(self) -> str:
        if not apps.is_installed("sse_chat.django"):
            raise ConfigError('DjangoConversationStore requires "sse_chat.django" in INSTALLED_APPS')
        alias: str = self._using or router.db_for_write(Conversation)
        if alias not in connections:
            raise ConfigError(f"using must be an alias in DATABASES, not {alias!r}")
        if (vendor := connections[alias].vendor) not in ("postgresql", "sqlite"):
            raise ConfigError(f"DjangoConversationStore requires PostgreSQL or SQLite, but {alias!r} is {vendor}")
        return alias


@contextmanager
def _hold_semaphore(semaphore: threading.Semaphore) -> Iterator[None]:
    """Hold `semaphore`. Wait for it without a connection, and raise TimeoutError after `_QUEUE_TIMEOUT` (30 s)."""
    if not semaphore.acquire(blocking=False):
        release_idle_connections()
        if not semaphore.acquire(timeout=_QUEUE_TIMEOUT):
            raise TimeoutError(f"Timed out after {_QUEUE_TIMEOUT:g} s waiting for other database operations")
    try:
        yield
    finally:
        semaphore.release()


def _is_in_transaction(database: Any) -> bool:
    """Return whether a write on `database` would not be committed immediately. Does not connect."""
    autocommit = database.settings_dict["AUTOCOMMIT"] if database.connection is None else database.autocommit
    return bool(database.in_atomic_block or not autocommit)


def _read_conversations(rows: Any) -> list[StoredConversation]:
    return [
        StoredConversation(**dict(zip(CONVERSATION_COLUMNS, row, strict=True)))
        for row in rows.values_list(*CONVERSATION_COLUMNS.values())
    ]
