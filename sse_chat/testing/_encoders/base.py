"""The base class and the helper functions of the protocol encoders."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import orjson

from ..._types.output import Json
from ..._types.usage import Usage
from .._script import Thinking, Tool

FAKE_SIGNATURE = "fake-signature"

# The two numbers are coprime, so the padding cycles through all the lengths from 0 to 12 in a scattered order.
_PADDING_LENGTH_STEP = 7
_PADDING_LENGTH_MODULUS = 13

type PartType = Literal["text", "thinking", "tool"]


@dataclass(slots=True)
class OutputPart:
    """One tool call, or a sequence of consecutive content deltas or thinking deltas."""

    type: PartType
    call_id: str = ""
    tool_name: str = ""
    fragments: list[str] = field(default_factory=list)
    """The text of each delta. For a tool call, these are the fragments of its arguments."""

    @property
    def text(self) -> str:
        return "".join(self.fragments)

    def parse_arguments(self) -> object:
        """Return the tool call arguments in `text` parsed as JSON, or `text` itself if it is not valid JSON."""
        try:
            return orjson.loads(self.text or "{}")
        except ValueError:
            return self.text


class Encoder(ABC):
    """The encoder for one response. Each step is encoded as stream events, and retained for a non-streaming body.

    Args:
        model: The model name to report.
        is_padded: Whether the bytes around the text vary between deltas, as they do in the responses of the vendor.
        tool_call_numbers: An iterator that supplies the number in each generated tool call id, such as "call_0".
    """

    content_type: ClassVar[str] = "text/event-stream"
    heartbeat: ClassVar[bytes] = b": heartbeat\n\n"
    streams_tool_arguments: ClassVar[bool] = True
    """Whether the arguments of a tool call are split into fragments. If False, a call is one delta."""

    def __init__(self, model: str, is_padded: bool, tool_call_numbers: Iterator[int]) -> None:
        self._model = model
        self._is_padded = is_padded
        self._tool_call_numbers = tool_call_numbers
        # A subclass increments this for each event that has a varying field, such as padding or a timestamp.
        self._sequence_number = 0
        self._parts: list[OutputPart] = []

    def encode_step(self, step: str | Thinking | Tool) -> list[bytes]:
        """Return the bytes for each delta of `step`. The first item includes any events that precede its delta."""
        if isinstance(step, Tool):
            fragments = self._split_arguments(step)
            call_id = step.id or f"call_{next(self._tool_call_numbers)}"
            leading_events = self._start_part(OutputPart("tool", call_id, step.name))
        elif isinstance(step, str):
            fragments = [step]
            leading_events = self._start_or_continue_part("text")
        else:
            fragments = [step.text]
            leading_events = self._start_or_continue_part("thinking")
        part = self._parts[-1]
        part.fragments.extend(fragments)
        encoded_deltas = [self._encode_delta(part, fragment) for fragment in fragments]
        encoded_deltas[0] = leading_events + encoded_deltas[0]
        return encoded_deltas

    def encode_stream_end(self, finish_reason: str, usage: Usage | None) -> bytes:
        """Return the events that end a streaming response with `finish_reason` and `usage`."""
        leading_events = self._encode_part_boundary()
        return leading_events + self._encode_terminal_events(self._resolve_finish_reason(finish_reason), usage)

    def encode_non_streaming_response(self, finish_reason: str, usage: Usage | None) -> bytes:
        """Return the JSON body of a non-streaming response that reports `finish_reason` and `usage`.

        The body contains the output of all earlier `encode_step` calls.
        """
        return orjson.dumps(self._build_response(self._resolve_finish_reason(finish_reason), usage))

    def _split_arguments(self, tool: Tool) -> list[str]:
        """Return `tool.arguments` as a list of JSON fragments of at most `tool.fragment` characters.

        If `streams_tool_arguments` is false, the list has one item with the complete arguments.
        """
        arguments = tool.arguments if isinstance(tool.arguments, str) else orjson.dumps(tool.arguments).decode()
        if not self.streams_tool_arguments:
            return [arguments]
        offsets = range(0, max(len(arguments), 1), tool.fragment)
        return [arguments[offset : offset + tool.fragment] for offset in offsets]

    def _start_or_continue_part(self, part_type: PartType) -> bytes:
        """Start a new part of `part_type`, and return the events from `_start_part`.

        If the current part already has that type, continue it and return b"".
        """
        if self._parts and self._parts[-1].type == part_type:
            return b""
        return self._start_part(OutputPart(part_type))

    def _start_part(self, part: OutputPart) -> bytes:
        """Append `part` to `_parts`, and return the events that end the previous part, if any, and start `part`."""
        leading_events = self._encode_part_boundary()
        self._parts.append(part)
        return leading_events + self._encode_part_start(part)

    def _encode_part_boundary(self) -> bytes:
        """Return the events that end the current part, or that start the stream if there is no part yet."""
        if self._parts:
            return self._encode_part_end(self._parts[-1])
        return self._encode_stream_start()

    def _generate_padding(self, character: str) -> str:
        """Increment `_sequence_number`, and return a padding string of 0 to 12 repetitions of `character`.

        The string is empty if `_is_padded` is false.
        """
        self._sequence_number += 1
        if not self._is_padded:
            return ""
        return character * (self._sequence_number * _PADDING_LENGTH_STEP % _PADDING_LENGTH_MODULUS)

    def _resolve_finish_reason(self, finish_reason: str) -> str:
        if finish_reason == "stop" and self._list_tool_parts():
            return "tool_calls"
        return finish_reason

    def _get_current_part_index(self) -> int:
        return len(self._parts) - 1

    def _list_tool_parts(self) -> list[OutputPart]:
        return [part for part in self._parts if part.type == "tool"]

    def _join_text(self, part_type: PartType) -> str:
        return "".join(part.text for part in self._parts if part.type == part_type)

    def _encode_stream_start(self) -> bytes:
        """Return the events that precede the first part."""
        return b""

    def _encode_part_start(self, part: OutputPart) -> bytes:
        """Return the events that precede the deltas of `part`, which is the current part and has no fragments yet."""
        return b""

    def _encode_part_end(self, part: OutputPart) -> bytes:
        """Return the events that follow the deltas of `part`, which is the current part."""
        return b""

    @abstractmethod
    def _encode_delta(self, part: OutputPart, text: str) -> bytes:
        """Return the event for `text`, a fragment of `part`, which is the current part."""

    @abstractmethod
    def _encode_terminal_events(self, finish_reason: str, usage: Usage | None) -> bytes:
        """Return the events that follow the last part and report `finish_reason` and `usage`."""

    @abstractmethod
    def _build_response(self, finish_reason: str, usage: Usage | None) -> Json:
        """Return the JSON object of a non-streaming response that contains `_parts`, `finish_reason` and `usage`."""


def encode_typed_event(event_type: str, **fields: object) -> bytes:
    """Return a server-sent event named `event_type`.

    Its data is a JSON object with the items of `fields`, and with a `type` field that equals `event_type`.
    """
    return b"event: %b\ndata: %b\n\n" % (event_type.encode(), orjson.dumps({"type": event_type, **fields}))


def build_usage(usage: Usage | None, prompt_field: str, completion_field: str) -> Json | None:
    """Return `usage` as a dict with the keys `prompt_field`, `completion_field` and "total_tokens".

    Return None if `usage` is None.
    """
    if usage is None:
        return None
    return {
        prompt_field: usage.prompt_tokens,
        completion_field: usage.completion_tokens,
        "total_tokens": usage.total_tokens,
    }
