"""Questions and responses, and their encoding as version 1 of `StoredMessage.data`. See docs/conversation-stores.md."""

import uuid
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from typing import Literal

import orjson

from .._types.exceptions import ConfigError
from .._types.output import Json
from .._types.usage import NO_USAGE, Usage
from ..wsgi._events import Event
from ..wsgi._ui_messages import build_user_content
from ._store import MessageStatus, StoredMessage

_FORMAT_VERSION = 1
_OPTIONAL_FIELD_NAMES = ("rejection_cause", "omits_rejected_turns", "models", "last_run", "fallback_id")
_USAGE_FIELD_NAMES = tuple(usage_field.name for usage_field in fields(Usage))

type RejectionCause = Literal["content", "unknown"]
"""Why the vendor rejected a request: because of its newest content, or for a reason that may be the configuration."""


def generate_id() -> str:
    return uuid.uuid7().hex


@dataclass(frozen=True, slots=True, kw_only=True)
class Question:
    """A user's message.

    Attributes:
        ui_id: The id that the browser gave the message. The versions of an edited question share it.
        parts: The validated text and file parts, as the browser posted them.
    """

    id: str = field(default_factory=generate_id)
    parent_id: str = ""
    ui_id: str
    parts: list[Json]

    @property
    def history(self) -> list[Json]:
        """The content as history messages, for the model."""
        return [{"role": "user", "content": build_user_content(self.parts)}]


@dataclass(frozen=True, slots=True, kw_only=True)
class Response:
    """An assistant's message, which one or more runs have produced.

    Attributes:
        events: The events of all runs, including hidden ones. The browser's parts are rendered from them.
        history: The assistant and tool messages, for the model.
        usage: The total usage of the finished runs.
        dropped_message_count: The number of old history messages that the latest run did not send.
        rejection_cause: Why the latest request was rejected, or None if it was not.
        omits_rejected_turns: Whether the vendor accepted this response's request only without the content of the
            directly preceding turns that it had rejected for an unknown cause.
        models: The `provider` and the `model` of each run that produced output, without duplicates.
        last_run: The report of the latest finished run, or None.
        fallback_id: The id of the message that becomes the head again if this regeneration ends without output.
    """

    id: str = field(default_factory=generate_id)
    parent_id: str
    status: MessageStatus = "running"
    events: list[Event] = field(default_factory=list)
    history: list[Json] = field(default_factory=list)
    usage: Usage = NO_USAGE
    dropped_message_count: int = 0
    rejection_cause: RejectionCause | None = None
    omits_rejected_turns: bool = False
    models: list[Json] = field(default_factory=list)
    last_run: Json | None = None
    fallback_id: str = ""


type Message = Question | Response


def has_assistant_message(history: Iterable[Json]) -> bool:
    """Return whether the model produced a message in `history`, which shows that the vendor accepted a request."""
    return any(message["role"] == "assistant" for message in history)


def encode_message(message: Message) -> StoredMessage:
    data: Json = {"version": _FORMAT_VERSION}
    if isinstance(message, Question):
        data |= {"ui_id": message.ui_id, "parts": message.parts}
    else:
        data |= {
            "history": message.history,
            "events": message.events,
            "usage": asdict(message.usage),
            "dropped_message_count": message.dropped_message_count,
        }
        data |= {name: value for name in _OPTIONAL_FIELD_NAMES if (value := getattr(message, name))}
    return StoredMessage(
        id=message.id,
        parent_id=message.parent_id,
        role="user" if isinstance(message, Question) else "assistant",
        status="complete" if isinstance(message, Question) else message.status,
        data=orjson.dumps(data).decode(),
    )


def decode_message(row: StoredMessage) -> Message:
    """Decode `row`, ignoring unknown keys. Raises ConfigError if a later release wrote it in another format."""
    data = orjson.loads(row.data)
    if data["version"] != _FORMAT_VERSION:
        raise ConfigError(f"The message {row.id} has format version {data['version']}; upgrade sse-chat to read it")
    if row.role == "user":
        return Question(id=row.id, parent_id=row.parent_id, ui_id=data["ui_id"], parts=data["parts"])
    return Response(
        id=row.id,
        parent_id=row.parent_id,
        status=row.status,
        events=[(name, event_data) for name, event_data in data["events"]],
        history=data["history"],
        usage=Usage(**{name: value for name, value in data["usage"].items() if name in _USAGE_FIELD_NAMES}),
        dropped_message_count=data["dropped_message_count"],
        **{name: data[name] for name in _OPTIONAL_FIELD_NAMES if name in data},
    )
