"""Accumulation and validation of tool calls whose arguments arrive in fragments."""

import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import orjson

from .._framing.lenient_json import UNPARSEABLE, parse_lenient_json, replace_unpaired_surrogates
from .._types.output import Json, ToolArgumentsDelta, ToolCall

_MAX_PARSE_COUNT = 32
_MAX_SUFFIX_LENGTH = 256
_MAX_EXTRA_ENCODING_LAYERS = 2
_GENERATED_ID_BYTES = 12


@dataclass(slots=True, eq=False)
class PendingCall:
    """A tool call that is still being received. `Answer.add_call` creates it, and the decoder may set its attributes.

    Attributes:
        id: The id that the vendor assigned, or "".
        name: The name of the tool.
        fragments: The fragments of JSON text that `Answer.add_arguments` has appended.
        is_truncated: True if the protocol marked the call as incomplete, even if its arguments can be parsed.
        is_discarded: True if the vendor invalidated the call, which is then neither delivered nor reported as an error.
        has_placeholder_arguments: True if `fragments` is a placeholder that the next non-blank fragment replaces.
        extra: Data that the vendor attached to the call and requires in later requests, or None.
        parse_count: The number of times that `has_complete_arguments` has parsed the arguments.
        streamed_id: The id under which `fragments` has been delivered to the consumer, or "".
    """

    id: str = ""
    name: str = ""
    fragments: list[str] = field(default_factory=list)
    is_truncated: bool = False
    is_discarded: bool = False
    has_placeholder_arguments: bool = False
    extra: Json | None = None
    parse_count: int = 0
    streamed_id: str = ""

    @property
    def arguments(self) -> str:
        """The concatenation of `fragments`, with lone surrogates replaced by U+FFFD."""
        return replace_unpaired_surrogates("".join(self.fragments))

    def has_complete_arguments(self) -> bool:
        """Return whether `fragments` forms a complete JSON object.

        Returns:
            True if the last fragment ends with "}" and the arguments can be parsed. Always False once they have
            been parsed 32 times, so that the total cost is linear in the length of the arguments.
        """
        suffix = self.fragments[-1][-_MAX_SUFFIX_LENGTH:] if self.fragments else ""
        if not suffix.rstrip().endswith("}") or self.parse_count >= _MAX_PARSE_COUNT:
            return False
        self.parse_count += 1
        return parse_lenient_json(self.arguments) is not UNPARSEABLE


class ArgumentStreamer:
    """The source of the `ToolArgumentsDelta` objects of one response, which it passes to `on_delta`.

    `earlier_ids` are the call ids in the history. They are read when the first call starts.
    """

    def __init__(self, on_delta: Callable[[ToolArgumentsDelta], object], earlier_ids: Iterable[str]) -> None:
        self._on_delta = on_delta
        self._earlier_ids = earlier_ids
        self._used_ids: set[str] | None = None

    def stream_last_fragment(self, call: PendingCall) -> None:
        """Deliver the last fragment of `call`. The earlier ones are included if `call` had no id or name until now."""
        text = call.fragments[-1]
        if not call.streamed_id:
            if not (call.id and call.name) or text.strip() in ("", "{}"):
                return
            if self._used_ids is None:
                self._used_ids = set(self._earlier_ids)
            call.streamed_id = _allocate_call_id(call.id, self._used_ids)
            text = "".join(call.fragments)
        if text:
            self._on_delta(ToolArgumentsDelta(call.streamed_id, call.name, replace_unpaired_surrogates(text)))


def _allocate_call_id(preferred_id: str, used_ids: set[str]) -> str:
    """Return `preferred_id`, or a random id if it is empty or in `used_ids`. Add the result to `used_ids`."""
    is_usable = preferred_id and preferred_id not in used_ids
    call_id = preferred_id if is_usable else f"call_{os.urandom(_GENERATED_ID_BYTES).hex()}"
    used_ids.add(call_id)
    return call_id


def normalize_arguments_json(arguments: str) -> str:
    """Return `arguments` as the text of a JSON object that a strict parser accepts, or "" if it is not an object."""
    try:
        if isinstance(orjson.loads(arguments), dict):
            return arguments
    except ValueError:
        pass
    value = parse_lenient_json(arguments)  # accepts invalid JSON such as unescaped line breaks in a string
    for _ in range(_MAX_EXTRA_ENCODING_LAYERS):
        if isinstance(value, str):  # the JSON text was itself encoded as a JSON string
            value = parse_lenient_json(value)
    if not isinstance(value, dict):
        return ""
    return replace_unpaired_surrogates(json.dumps(value, ensure_ascii=False))


def _recover_repeated_arguments(call: PendingCall) -> str:
    """Return the JSON object text in the last fragment of `call` if it repeats the earlier fragments, or else "".

    Some servers send cumulative fragments, and some repeat the complete arguments in the last fragment.
    """
    if len(call.fragments) < 2:
        return ""
    *earlier_fragments, last_fragment = call.fragments
    if last_fragment.startswith("".join(earlier_fragments)) or all(map(last_fragment.startswith, earlier_fragments)):
        return normalize_arguments_json(replace_unpaired_surrogates(last_fragment))
    return ""


def finalize_calls(
    pending_calls: list[PendingCall], earlier_ids: Iterable[str]
) -> tuple[list[ToolCall], list[PendingCall]]:
    """Split `pending_calls` into (valid calls, invalid calls), and skip those that are discarded or empty.

    A valid call is assigned a random id if its id is empty, is in `earlier_ids`, or belongs to a previous valid call.
    """
    if not pending_calls:
        return [], []  # avoids iterating `earlier_ids`, which scans the history
    valid_calls = []
    invalid_calls = []
    used_ids = set(earlier_ids)
    for call in pending_calls:
        arguments = call.arguments
        if call.is_discarded or not (call.name or arguments):
            continue
        if arguments.strip() in ("", "null"):
            arguments = "{}"
        arguments = normalize_arguments_json(arguments) or _recover_repeated_arguments(call)
        if call.is_truncated or not call.name or not arguments:
            invalid_calls.append(call)
            continue
        call.id = _allocate_call_id(call.streamed_id or call.id, used_ids)
        valid_calls.append(ToolCall(call.id, call.name, arguments))
    return valid_calls, invalid_calls
