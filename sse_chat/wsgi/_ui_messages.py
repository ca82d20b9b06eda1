"""Conversion of the UI messages that `useChat` posts into a chat history. All of the input is untrusted."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

import orjson

from .._types.data_urls import get_data_url_type, is_data_url, normalize_data_url
from .._types.exceptions import ConfigError
from .._types.media_types import normalize_media_type
from .._types.output import DENIED_RESULT_TEXT, Json, ToolCall
from .._types.size_limits import MIB
from .._types.validation import check_count, check_type
from ._ai_sdk import HIDDEN_TOOL_OUTPUT, INCOMPLETE_CALL_MESSAGE

# The model server fetches file URLs. This pattern excludes gs:// and s3://, which a vendor would read with the
# application's credentials, and syntax that URL parsers interpret differently, such as userinfo or a backslash.
_HTTP_URL_PATTERN = re.compile(
    r"(?P<scheme>https?)://(?P<host>[a-z0-9._:\[\]-]+)([/?#][^\x00-\x1f]*)?", re.IGNORECASE | re.ASCII
)
# Checking the name is sufficient with https. If a public name resolves to a private address, the server at that
# address has no certificate for the name.
_PUBLIC_HOST_PATTERN = re.compile(r"(?:[a-z0-9_-]+\.)+(?P<tld>[a-z][a-z0-9-]+)(?::443)?")
_PRIVATE_TLD_PATTERN = re.compile("local(host|domain)?|internal|intranet|lan|home|corp|arpa|svc|default|consul")


@dataclass(slots=True)
class _Step:
    """The parts of an assistant UI message that came from one model response."""

    texts: list[str] = field(default_factory=list)
    tool_parts: list[Json] = field(default_factory=list)


def from_ui_messages(
    messages: object, *, allow_system: bool = False, max_bytes: int = 8 * MIB, file_hosts: Collection[str] | None = None
) -> list[Json]:
    """Validate the `messages` that React's `useChat` posts, and convert them to a chat history.

    Text, files, tool calls and tool results are converted. The `reasoning`, `source-*` and `data-*` parts are only for
    display, and are dropped. Approvals are dropped too, because a browser can alter a call: see `parse_ui_approvals`.

    Args:
        messages: The `messages` field of the request's JSON body.
        allow_system: Whether to accept system messages from the browser (default False).
        max_bytes: The maximum size of `messages` as JSON (default 8 MiB).
        file_hosts: The hosts, each with an optional port, that an http or https file URL may name. The default, None,
            allows https URLs on any public host name. A `data:` URL is allowed in either case.

    Returns:
        The history, which can be passed as the prompt of a call.

    Raises:
        ConfigError: An argument is invalid, or `messages` is malformed or too large, or contains a system message or a
            file URL that is not allowed. The error message gives the index of the invalid message.
    """
    if file_hosts is not None:
        check_type("file_hosts", file_hosts, (list, tuple, set, frozenset), "a list, such as ['files.example.com']")
    check_count("max_bytes", max_bytes)
    if not isinstance(messages, list) or not messages:
        raise ConfigError("messages must be a list with at least one message: pass the request's `messages`")
    try:
        size_bytes = len(orjson.dumps(messages))
    except TypeError as error:
        raise ConfigError(f"messages must be JSON data: {error}") from None
    if size_bytes > max_bytes:
        raise ConfigError(f"messages has {size_bytes:,} bytes, which exceeds the limit of {max_bytes:,} (max_bytes)")
    history: list[Json] = []
    for index, message in enumerate(messages):
        try:
            history += _convert_message(message, allow_system, file_hosts)
        except ConfigError as error:
            raise ConfigError(f"messages[{index}]: {error}") from None
    return history


def parse_ui_approvals(messages: object) -> dict[str, bool]:
    """Return the approval decisions in the last of the `messages` that `useChat` posts, for the `approvals` option.

    Use them only with a history that the server stored. In the posted history, a browser can alter a call's arguments.

    Args:
        messages: The `messages` field of the request's JSON body.

    Returns:
        True or False for the id of each call that the user has decided, and that has no result yet.

    Raises:
        ConfigError: `messages` is not a list of UI messages, or a decision is malformed.
    """
    match messages:
        case [*_, {"role": "assistant", "parts": list(parts)}]:
            responded_parts = [
                part for part in parts if isinstance(part, dict) and part.get("state") == "approval-responded"
            ]
            return dict(map(_parse_approval, responded_parts))
        case [*_, {"role": str(), "parts": list()}]:
            return {}
    raise ConfigError("messages must be a list whose last item has `role` and `parts`: pass the request's `messages`")


def _parse_approval(part: Json) -> tuple[str, bool]:
    match part:
        case {"approval": {"id": str(call_id), "approved": bool(is_approved)}}:
            return call_id, is_approved
    raise ConfigError("an approval-responded part needs `approval`, with the string `id` and the boolean `approved`")


def _convert_message(message: object, allow_system: bool, file_hosts: Collection[str] | None) -> list[Json]:
    """Convert the UI message `message` to a list of history messages.

    Raises ConfigError if `message` is malformed, is a system message while `allow_system` is False, or has a file URL
    that `file_hosts` does not allow.
    """
    match message:
        case {"role": "system"} if not allow_system:
            raise ConfigError("a browser may not send a system message; pass system= on the server")
        case {"role": "user" | "system" | "assistant" as role, "parts": list(parts)}:
            if not all(isinstance(part, dict) and isinstance(part.get("type"), str) for part in parts):
                raise ConfigError("each part must be an object with a `type`")
            if role == "assistant":
                return _convert_assistant_parts(parts)
            _check_user_parts(parts, file_hosts)
            return [{"role": role, "content": build_user_content(parts)}]
        case {"role": "user" | "system" | "assistant"}:
            raise ConfigError("a message needs `parts`, a list, which version 5 and later of the AI SDK send")
    raise ConfigError("a message must be an object whose `role` is user or assistant")


def _check_user_parts(parts: list[Json], file_hosts: Collection[str] | None) -> None:
    """Raise ConfigError if `parts` has a tool part, an invalid file, or a file URL that `file_hosts` does not allow."""
    if any(_get_tool_name(part) for part in parts):
        raise ConfigError("only the assistant's messages can have tool parts")
    for part in parts:
        if part["type"] == "file":
            _check_file_part(part, file_hosts)


def build_user_content(parts: list[Json]) -> str | list[Json]:
    """Convert the checked `parts` of a user or system message to its `content`: a string, or a list if it has files."""
    content: list[Json] = []
    for part in parts:
        if part["type"] == "text":
            content.append({"type": "text", "text": _get_text(part)})
        elif part["type"] == "file":
            content.append(_convert_file_part(part))
    if all(part["type"] == "text" for part in content):
        return "\n\n".join(part["text"] for part in content)
    return content


def _get_text(part: Json) -> str:
    text = part.get("text")
    if not isinstance(text, str):
        raise ConfigError("a text part needs `text`, a string")
    return text


def _check_file_part(part: Json, file_hosts: Collection[str] | None) -> None:
    url = part.get("url")
    declared_media_type = part.get("mediaType")
    filename = part.get("filename")
    if not (isinstance(url, str) and isinstance(declared_media_type, str)):
        raise ConfigError("a file part needs `mediaType`, a string, and `url`, an http(s) URL or a data: URL")
    if is_data_url(url):
        # Called only to validate, so that an invalid URL raises before the application stores the message.
        normalize_data_url(
            url, normalize_media_type(declared_media_type), filename if isinstance(filename, str) else ""
        )
    elif not _is_url_allowed(url, file_hosts):
        if file_hosts is None:
            raise ConfigError(
                "a file's `url` must be a data: URL or a public https URL; list other hosts in file_hosts"
            )
        raise ConfigError("a file's `url` must be a data: URL, or an http(s) URL whose host is in file_hosts")


def _convert_file_part(part: Json) -> Json:
    url = part["url"]
    filename = part.get("filename")
    media_type = normalize_media_type(part["mediaType"])
    url_has_media_type = is_data_url(url) and get_data_url_type(url)
    fields = {"media_type": media_type} if media_type and not url_has_media_type else {}
    if media_type.partition("/")[0] == "image":
        return {"type": "image_url", "image_url": {"url": url, **fields}}
    if isinstance(filename, str):
        fields["filename"] = filename
    return {"type": "file", "file": {**fields, "file_data": url}}


def _is_url_allowed(url: str, file_hosts: Collection[str] | None) -> bool:
    """Return whether the model server may fetch the file URL `url`.

    If `file_hosts` is None, `url` must be an https URL with a public host name. Otherwise, `url` must be an http or
    https URL whose host is in `file_hosts`.
    """
    url_match = _HTTP_URL_PATTERN.fullmatch(url)
    if not url_match:
        return False
    host = url_match["host"].lower()
    if file_hosts is not None:
        return host in (str(allowed_host).strip().lower() for allowed_host in file_hosts)
    if url_match["scheme"].lower() != "https":
        return False
    host_match = _PUBLIC_HOST_PATTERN.fullmatch(host)
    return host_match is not None and not _PRIVATE_TLD_PATTERN.fullmatch(host_match["tld"])


def _convert_assistant_parts(parts: list[Json]) -> list[Json]:
    """Convert the `parts` of one assistant UI message, which may span a tool loop, to assistant and tool messages."""
    history: list[Json] = []
    for step in _split_steps(parts):
        text = "".join(step.texts)
        if step.tool_parts:
            tool_calls = [_build_tool_call(part) for part in step.tool_parts]
            history.append({"role": "assistant", "content": text or None, "tool_calls": tool_calls})
            for part in step.tool_parts:
                if result_message := _build_tool_result_message(part):
                    history.append(result_message)
        elif text:
            history.append({"role": "assistant", "content": text})
    return history


def _split_steps(parts: list[Json]) -> list[_Step]:
    """Group the text parts and tool parts in `parts` into steps.

    A new step starts at each `step-start` part, and at a `text` part that follows a tool part.
    """
    steps = [_Step()]
    for part in parts:
        if part["type"] == "step-start" or (part["type"] == "text" and steps[-1].tool_parts):
            steps.append(_Step())
        if part["type"] == "text":
            steps[-1].texts.append(_get_text(part))
        elif _get_tool_name(part) and not _is_incomplete_call(part):
            steps[-1].tool_parts.append(part)
    return steps


def _is_incomplete_call(part: Json) -> bool:
    return part.get("state") == "input-streaming" or part.get("errorText") == INCOMPLETE_CALL_MESSAGE


def _get_tool_name(part: Json) -> str:
    """Return the tool name in `part`, or "" if `part` is not a tool part."""
    part_type: str = part["type"]
    if part_type == "dynamic-tool":
        tool_name = part.get("toolName")
        if not (isinstance(tool_name, str) and tool_name):
            raise ConfigError("a dynamic-tool part needs `toolName`")
        return tool_name
    if part_type.startswith("tool-"):
        return part_type.removeprefix("tool-")
    return ""


def _build_tool_call(part: Json) -> Json:
    call_id = part.get("toolCallId")
    if not isinstance(call_id, str):
        raise ConfigError("a tool part needs `toolCallId`, a string")
    arguments = orjson.dumps(part.get("input") or {}).decode()
    return ToolCall(call_id, _get_tool_name(part), arguments).build_message_part()


def _build_tool_result_message(part: Json) -> Json | None:
    """Return the `tool` message for the tool part `part`, or None if the call has no result."""
    message = {"role": "tool", "tool_call_id": part["toolCallId"]}
    match part.get("state"):
        case "output-available" if part.get("output") == HIDDEN_TOOL_OUTPUT:
            return message | {"content": "The tool ran, but its result was not kept."}
        case "output-available":
            output = part.get("output")
            return message | {"content": output if isinstance(output, str) else orjson.dumps(output).decode()}
        case "output-error":
            return message | {"content": str(part.get("errorText") or "The tool failed."), "is_error": True}
        case "output-denied":
            return message | {"content": DENIED_RESULT_TEXT, "is_error": True}
    return None
