"""Validation of the body that `useChat` posts. All of it is untrusted, and only the last message is read."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from http import HTTPStatus
from typing import NamedTuple

import orjson

from .._framing.lenient_json import replace_unpaired_surrogates
from .._protocols.message_helpers import parts_of
from .._types.attachments import attachment_in
from .._types.exceptions import ConfigError
from .._types.output import Json
from .._types.request import ChatRequest
from .._types.size_limits import MIB
from ..wsgi._ui_messages import from_ui_messages, parse_ui_approvals
from ._errors import RequestRejected
from ._messages import Question

MAX_POST_BYTES = 32 * MIB
"""The maximum size of a body. By default, `useChat` posts the whole conversation with all of its files."""
_MAX_MESSAGE_BYTES = 8 * MIB
_MAX_MESSAGE_DEPTH = 100
_ID_PATTERN = re.compile(r"[\w-]{1,128}", re.ASCII)
_FIELDS_BY_PART_TYPE = {"text": ("type", "text"), "file": ("type", "mediaType", "filename", "url")}
_TRIGGERS = ("submit-message", "regenerate-message")


@dataclass(frozen=True, slots=True)
class QuestionPost:
    """A new question, an edit or a regeneration.

    Attributes:
        question: The last posted message, without a parent.
        target_id: The `messageId` field, which names the edited question or the response to replace.
        last_message_id: The `lastMessageId` field: the id of the last message that the browser has, "" if it has none,
            or None if the post applies to any state of the conversation.
        should_restore_on_failure: The `restoreOnFailure` field: whether a regeneration that ends without output
            restores the messages that it replaced.
    """

    question: Question
    is_regeneration: bool
    target_id: str | None
    last_message_id: str | None
    should_restore_on_failure: bool


class Decision(NamedTuple):
    is_approved: bool
    reason: str | None


class BrowserOutput(NamedTuple):
    output: object
    is_error: bool


@dataclass(frozen=True, slots=True)
class ToolPost:
    """The decisions and the outputs of browser tools for the response `message_id`, each by call id."""

    message_id: str
    decisions: dict[str, Decision]
    outputs: dict[str, BrowserOutput]


def check_id(name: str, value: object) -> str:
    """Return `value`, or raise RequestRejected (400) if it is not a valid id. `name` is the subject of the message."""
    if not (isinstance(value, str) and _ID_PATTERN.fullmatch(value)):
        raise _build_rejection(f"{name} must be a string of 1 to 128 ASCII letters, digits, '-' and '_'")
    return value


def build_size_rejection(max_bytes: int) -> RequestRejected:
    message = f"The request exceeds {max_bytes / MIB:.3g} MiB; attach smaller files, or post only the last message"
    return RequestRejected(message, HTTPStatus.CONTENT_TOO_LARGE)


def parse_post(body: bytes, file_hosts: Collection[str] | None) -> tuple[str, QuestionPost | ToolPost]:
    """Return the conversation's id and the action in `body`. For `file_hosts`, see `from_ui_messages`.

    Raises RequestRejected with status 400 or 413 if `body` is invalid.
    """
    if len(body) > MAX_POST_BYTES:
        raise build_size_rejection(MAX_POST_BYTES)
    try:
        fields = json.loads(body)  # unlike orjson, it accepts the lone surrogates that JavaScript strings can contain
    except (ValueError, RecursionError) as error:
        raise _build_rejection(f"The body is not valid JSON: {error}") from None
    match fields:
        case {"messages": [*_, dict(message)]} | {"message": dict(message)}:
            message = _normalize_message(message)
        case _:
            raise _build_rejection("The body must be an object with `messages`, a list of UI messages, or `message`")
    conversation_id = check_id("The conversation's `id`", fields.get("id"))
    message_id = check_id("The last message's `id`", message.get("id"))
    trigger = fields.get("trigger") or _TRIGGERS[0]
    if trigger not in _TRIGGERS:
        raise _build_rejection(f"`trigger` must be one of: {', '.join(_TRIGGERS)}")
    target_id = None if fields.get("messageId") is None else check_id("`messageId`", fields["messageId"])
    try:
        if message.get("role") == "assistant":
            return conversation_id, _parse_tool_post(message_id, message)
        question = _parse_question(message_id, message, file_hosts)
    except ConfigError as error:
        raise _build_rejection(f"The last message is invalid: {str(error).removeprefix('messages[0]: ')}") from None
    last_message_id = fields.get("lastMessageId")
    if last_message_id not in (None, ""):
        check_id("`lastMessageId`", last_message_id)
    return conversation_id, QuestionPost(
        question=question,
        is_regeneration=trigger == "regenerate-message",
        target_id=target_id,
        last_message_id=last_message_id,
        should_restore_on_failure=fields.get("restoreOnFailure") is True,
    )


def _normalize_message(message: Json) -> Json:
    """Return `message` without lone surrogates. Raises RequestRejected if it exceeds a size or depth limit."""
    level: list[object] = [message]
    for _ in range(_MAX_MESSAGE_DEPTH):
        containers = [value.values() if isinstance(value, dict) else value for value in level]
        level = [item for container in containers if isinstance(container, Collection) for item in container]
        level = [item for item in level if isinstance(item, dict | list)]
    if level:
        raise _build_rejection(f"The last message is nested more than {_MAX_MESSAGE_DEPTH} levels deep")
    encoded_message = replace_unpaired_surrogates(json.dumps(message, ensure_ascii=False)).encode()
    if len(encoded_message) > _MAX_MESSAGE_BYTES:
        raise RequestRejected(f"The message exceeds {_MAX_MESSAGE_BYTES // MIB} MiB", HTTPStatus.CONTENT_TOO_LARGE)
    try:
        normalized_message: Json = orjson.loads(encoded_message)
    except ValueError:
        raise _build_rejection("The last message contains a number that is not finite") from None
    return normalized_message


def _parse_question(ui_id: str, message: Json, file_hosts: Collection[str] | None) -> Question:
    history = from_ui_messages([message], max_bytes=MAX_POST_BYTES, file_hosts=file_hosts)
    content = history[0]["content"]
    if isinstance(content, str) and not content.strip():
        raise ConfigError("it has no text and no file")
    for part in parts_of(ChatRequest(history).messages[0]):
        attachment_in(part)  # rejects an invalid or empty attachment before it is stored
    parts = [
        {name: part[name] for name in _FIELDS_BY_PART_TYPE[part["type"]] if isinstance(part.get(name), str)}
        for part in message["parts"]
        if part["type"] in _FIELDS_BY_PART_TYPE
    ]
    return Question(ui_id=ui_id, parts=parts)


def _parse_tool_post(message_id: str, message: Json) -> ToolPost:
    approvals = parse_ui_approvals([message])
    decisions = {}
    outputs = {}
    for part in message["parts"]:
        match part:
            case {"state": "approval-responded", "approval": approval}:
                reason = approval.get("reason")
                decisions[approval["id"]] = Decision(
                    approvals[approval["id"]], reason if isinstance(reason, str) else None
                )
            case {"state": "output-available", "toolCallId": str(call_id)}:
                outputs[call_id] = BrowserOutput(part.get("output"), is_error=False)
            case {"state": "output-error", "toolCallId": str(call_id)}:
                outputs[call_id] = BrowserOutput(str(part.get("errorText") or "The tool failed."), is_error=True)
    return ToolPost(message_id, decisions, outputs)


def _build_rejection(message: str) -> RequestRejected:
    return RequestRejected(message, HTTPStatus.BAD_REQUEST)
