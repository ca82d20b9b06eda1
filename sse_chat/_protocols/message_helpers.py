"""Helper functions for converting messages to a vendor's request format. None of them blocks or modifies a message."""

import re
from collections.abc import Iterable
from functools import lru_cache
lazy import hashlib

from .._framing.lenient_json import coerce_dict, parse_lenient_json
from .._types.exceptions import ConfigError
from .._types.messages import INVALID_STATE_MESSAGE
from .._types.output import STATE_KEY, Json
from .._types.request import ChatRequest

_SCOPE_HASH_LENGTH = 8
_REPLACEMENT_ID_LENGTH = 9  # Mistral requires exactly 9 characters, and the other vendors accept that


def own_state(message: Json, owner: str, **expected_types: type) -> Json:
    """Return the provider state in `message`, such as reasoning and signatures, if `owner` produced it.

    Args:
        message: An assistant message from the history.
        owner: The `state_owner` of the provider that builds the request.
        **expected_types: The type that each named field must have if it is present. A list must contain only objects.

    Returns:
        The stored state, or an empty dict if the message has none or another vendor produced it.

    Raises:
        ConfigError: A field of the state does not match `expected_types`.
    """
    state = coerce_dict(message.get(STATE_KEY))
    if state.get("vendor") != owner:
        return {}
    for name in expected_types.keys() & state:
        value = state[name]
        blocks = value if isinstance(value, list) else ()
        if not isinstance(value, expected_types[name]) or not all(map(_is_content_block, blocks)):
            raise ConfigError(f"a message can't be sent: {INVALID_STATE_MESSAGE}")
    return state


def _is_content_block(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("type", ""), str)


@lru_cache(maxsize=256)
def hash_state_scope(*components: object) -> str:
    """Return a hash of `components`, for use as `state_scope`: the scope in which stored provider state is valid.

    The identifier is a hash because applications may send stored messages to a browser.

    Args:
        *components: The hashable values that define the scope, such as the host, the port and the model name.

    Returns:
        Eight hexadecimal digits.
    """
    scope = ":".join(map(str, components))
    return hashlib.sha256(scope.encode()).hexdigest()[:_SCOPE_HASH_LENGTH]


def acceptable_id(id: str, pattern: re.Pattern[str] | None) -> str:
    """Return the tool call `id` if it matches `pattern`, or else a replacement that is a hash of `id`.

    Another vendor may have generated `id`, in a format that the current vendor rejects.

    Args:
        id: The id of a tool call or a tool result in the history.
        pattern: The pattern that an id must match in full, or None if the vendor accepts any id.

    Returns:
        `id` if it matches, or else nine hexadecimal digits. These depend only on `id`, so a call and its result still
        have the same id.
    """
    if pattern is None or pattern.fullmatch(id):
        return id
    return hashlib.sha256(id.encode()).hexdigest()[:_REPLACEMENT_ID_LENGTH]


def parts_of(message: Json) -> list[Json]:
    """Return `message["content"]` as a list of parts.

    Args:
        message: A message whose `content` is a string, a list of parts, None or absent.

    Returns:
        One text part for a string, the message's own list (not a copy) for a list, or [] for empty content.
    """
    content = message.get("content")
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return content or []


def text_of(message: Json) -> str:
    """Return the text of `message`, without its attachments.

    Args:
        message: A message from the history.

    Returns:
        The text parts, concatenated without a separator.
    """
    return "".join(part["text"] for part in parts_of(message) if part["type"] == "text")


def is_unedited(
    message: Json, stored_text: str, stored_ids: list[object], stored_calls: list[tuple[object, object]] | None = None
) -> bool:
    """Return whether the text and tool calls of `message` match the copy that is stored in its provider state.

    If the application has edited the message, a provider must send the edited version instead of the stored copy.

    Args:
        message: An assistant message from the history.
        stored_text: The text in the stored copy. Differences in whitespace are ignored.
        stored_ids: The tool call ids in the stored copy, in order.
        stored_calls: The (name, parsed arguments) of each tool call in the stored copy. The default, None, skips this
            comparison, for state that has no copy of the calls.

    Returns:
        True if the text, the ids and the tool calls all match.
    """
    calls = message.get("tool_calls") or ()
    current_calls = [(call["function"]["name"], arguments_of(call)) for call in calls]
    if stored_calls is not None and stored_calls != current_calls:
        return False
    if [call["id"] for call in calls] != stored_ids:
        return False
    return _remove_whitespace(text_of(message)) == _remove_whitespace(stored_text)


def _remove_whitespace(text: str) -> str:
    return "".join(text.split())


def without_unset(**fields: object) -> Json:
    """Build a JSON object from the `fields` whose value is not None.

    Args:
        **fields: The fields of the object. False, 0 and empty values are included.

    Returns:
        A new dict.
    """
    return {name: value for name, value in fields.items() if value is not None}


def arguments_of(call: Json) -> Json:
    """Parse the JSON text `call["function"]["arguments"]` into a dict.

    Args:
        call: An item of `message["tool_calls"]` in a normalized history, where the arguments are always a JSON object.

    Returns:
        The arguments as a dict.
    """
    return coerce_dict(parse_lenient_json(call["function"]["arguments"]))


def get_parts_with_cache_control(message: Json) -> list[Json]:
    """Return the content parts of `message`, with `message["cache_control"]`, if set, copied to the last part.

    Args:
        message: A message from the history, which is not modified.

    Returns:
        The parts, in the format of `parts_of`.
    """
    parts = parts_of(message)
    if parts and "cache_control" in message:
        return [*parts[:-1], {**parts[-1], "cache_control": message["cache_control"]}]
    return parts


def mentions_json(messages: Iterable[Json]) -> bool:
    """Return whether the text of any of `messages` contains "json", in any letter case."""
    return any("json" in text_of(message).lower() for message in messages)


def build_sampling_fields(request: ChatRequest) -> Json:
    return without_unset(temperature=request.temperature, top_p=request.top_p, top_k=request.top_k)
