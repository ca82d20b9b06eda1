"""A read-only admin for conversations and usage. Only the service may write, because it maintains the leases."""

from collections.abc import Iterator
from datetime import UTC, datetime

from django.conf import settings
from django.contrib import admin
from django.http import HttpRequest
from django.utils import formats, timezone

from .._protocols.message_helpers import text_of
from .._types.output import Json
from ..conversations._messages import decode_message
from ..conversations._store import StoredMessage
from ._writes import MESSAGE_COLUMNS
from .models import Conversation, Message, RunUsage

_MICROSECONDS_PER_SECOND = 1_000_000


class _ReadOnlyMixin:
    """Denies every permission except viewing, even to a superuser."""

    def has_add_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return False


class MessageInline(_ReadOnlyMixin, admin.TabularInline):
    """The messages of all branches of a conversation, oldest first."""

    model = Message
    ordering = ("id",)
    fields = ("parent_id", "role", "status", "format_content")
    readonly_fields = fields

    @admin.display(description="content")
    def format_content(self, row: Message) -> str:
        """Return the text, tool calls and tool results in `row` as plain text, which Django escapes."""
        message = decode_message(StoredMessage(**{column: getattr(row, column) for column in MESSAGE_COLUMNS}))
        return "\n".join(line for history_message in message.history for line in _iter_lines(history_message))


@admin.register(Conversation)
class ConversationAdmin(_ReadOnlyMixin, admin.ModelAdmin):
    """The list of conversations, and the page of one conversation."""

    list_display = ("__str__", "owner", "conversation_id", "get_update_time")
    ordering = ("-updated_at",)
    search_fields = ("owner__exact", "conversation_id__exact", "title")
    fields = ("title", "owner", "conversation_id", "get_update_time", "head_id")
    readonly_fields = fields
    inlines = (MessageInline,)

    @admin.display(description="latest run", ordering="updated_at")
    def get_update_time(self, row: Conversation) -> str:
        """Return the `updated_at` of `row`."""
        return _format_time(row.updated_at)


@admin.register(RunUsage)
class RunUsageAdmin(_ReadOnlyMixin, admin.ModelAdmin):
    """The token counts and the cost of each run."""

    list_display = ("run_id", "owner", "get_end_time", "prompt_tokens", "completion_tokens", "cost", "estimated")
    ordering = ("-ended_at",)
    search_fields = ("owner__exact",)
    exclude = ("ended_at",)
    readonly_fields = ("get_end_time",)

    @admin.display(description="ended at", ordering="ended_at")
    def get_end_time(self, row: RunUsage) -> str:
        """Return the `ended_at` of `row`."""
        return _format_time(row.ended_at)


def _format_time(unix_microseconds: int) -> str:
    time = datetime.fromtimestamp(unix_microseconds / _MICROSECONDS_PER_SECOND, UTC if settings.USE_TZ else None)
    return str(formats.localize(timezone.template_localtime(time)))


def _iter_lines(message: Json) -> Iterator[str]:
    """Yield the text of the history message `message`, and a line for each attachment and tool call."""
    if text := text_of(message):
        yield f"[tool result] {text}" if message["role"] == "tool" else text
    if isinstance(message.get("content"), list):
        yield from (f"[{part['type']}]" for part in message["content"] if part["type"] != "text")
    for call in message.get("tool_calls") or ():
        yield f"[tool call] {call['function']['name']}({call['function']['arguments']})"
