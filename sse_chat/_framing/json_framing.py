"""A lenient parser that extracts JSON objects from the lines of a chat response.

The format is detected from the body, not from the Content-Type. The supported formats are SSE, SSE without blank lines,
JSON Lines and a single JSON document. A payload is dispatched as soon as its line parses, without waiting for the
blank line that ends the event. "Bare" JSON is JSON outside an SSE `data` field.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import orjson

from .._types.output import Json
from .._types.size_limits import MAX_EVENT_BYTES, MAX_RESPONSE_BYTES
from .chunk_template import ASCII_DIGITS, NO_CHUNK_TEMPLATE, Envelope, build_chunk_template
from .corrupt_json import is_corrupt_json, is_corrupt_line
from .event_stream import EventAssembler, ServerSentEvent, encode, split_field
from .framings import Framing, PayloadHandler, Sink
from .lenient_json import UNPARSEABLE
from .lines import build_size_error

_OPENING_BRACE = ord("{")
_END_MARKER = b"[DONE]"
_END_MARKER_LENGTH = len(_END_MARKER)
_IGNORED_FIELDS = (b"", b"id", b"retry")  # a comment has an empty field name
_INVALID_JSON_MESSAGE = "a chunk is not valid JSON"

# Building a chunk template takes as long as parsing two chunks, so builds are limited by a budget. A chunk that matches
# the template adds _TEMPLATE_HIT_CREDIT to the budget, and any other chunk adds _TEMPLATE_MISS_CREDIT. If all chunks of
# a vendor differ, a template is therefore built only once in 64 chunks.
#
# To keep the fast path short, the balance is not stored. Each miss adds the difference between the two credits to
# `_template_cost`, so the balance is `payload_count * _TEMPLATE_HIT_CREDIT - _template_cost`.
_TEMPLATE_BUILD_COST = 64
_TEMPLATE_HIT_CREDIT = 16
_TEMPLATE_MISS_CREDIT = 1
_TEMPLATE_MISS_COST = _TEMPLATE_HIT_CREDIT - _TEMPLATE_MISS_CREDIT
_INITIAL_TEMPLATE_BUDGET = 4 * _TEMPLATE_BUILD_COST


class JsonFraming(Framing):
    """The default framing, in which each payload is a JSON object.

    The object may be in an SSE `data` field, on a line of its own, or the entire body. `[DONE]` is the end marker.
    An SSE event of type `error`, or an `error:` field, reaches the decoder as a payload with an `error` key.
    Non-streaming responses always use this framing.
    """

    def __init__(self, sink: Sink, handle_payload: PayloadHandler, envelope: Envelope) -> None:
        super().__init__(sink, handle_payload, envelope)
        self._pending_bytes = bytearray()  # the lines of a JSON value that is not complete yet
        self._is_pending_bare = False
        self._is_in_error_event = False
        self._can_use_fast_path = True  # no bytes are pending, and no error event is open
        self._last_event_line = b""  # the last `event:` line that was not an error; a repetition is skipped
        self._template = NO_CHUNK_TEMPLATE
        self._template_cost = -_INITIAL_TEMPLATE_BUDGET

    @property
    def last_payload_text(self) -> str:
        """The last payload as JSON text, or an empty string if there is none."""
        if type(self._last_payload) is not bytes:
            return super().last_payload_text
        line = self._last_payload
        data = line if line[0] == _OPENING_BRACE else split_field(line)[1]
        return data.decode(errors="replace")

    def parse_lines(self, lines: Iterable[bytes]) -> None:
        """Parse the JSON objects in `lines` and pass each to the decoder, stopping at an end marker.

        Args:
            lines: The lines that `split_lines` returned.

        Raises:
            ProtocolError: An event exceeds 16 MiB, or a JSON document exceeds 64 MiB.
        """
        # This loop runs for each line of each token, so both fast paths are inlined, and attributes are cached in
        # local variables.
        loads = orjson.loads
        can_use_fast_path = self._can_use_fast_path
        last_event_line = self._last_event_line
        prefix, after_counter, after_text, matches_suffix, deliver_text = self._template
        for line in lines:
            if can_use_fast_path:
                if not line:
                    continue

                # Fast path 1: the line matches the chunk template, so only its text is parsed.
                # One `removeprefix` call both tests for the prefix and removes it.
                if prefix and len(remainder := line.removeprefix(prefix)) < len(line):
                    if after_counter:
                        remainder = remainder.lstrip(ASCII_DIGITS).removeprefix(after_counter)
                    quoted_text, separator, suffix = remainder.partition(after_text)
                    try:
                        text = loads(quoted_text) if separator and matches_suffix(suffix) else None
                    except ValueError:
                        text = None
                    if type(text) is str:
                        self.payload_count += 1
                        self._last_payload = line
                        if text:
                            deliver_text(text)
                        continue
                if line == last_event_line:
                    continue

                # Fast path 2: the line contains one complete JSON object.
                is_bare = line[0] == _OPENING_BRACE
                if is_bare:
                    field_name = b"data"
                    value = line
                else:
                    field_name, value = split_field(line)
                try:
                    payload = loads(value) if field_name == b"data" else None
                except ValueError:
                    payload = None
                if type(payload) is dict:
                    if is_bare:
                        self.is_bare_json = True
                    self.payload_count += 1
                    self._last_payload = payload
                    plain_delta = self._handle_payload(payload)
                    if self._sink.ended:
                        return
                    self._template_cost += _TEMPLATE_MISS_COST
                    if plain_delta and self.payload_count * _TEMPLATE_HIT_CREDIT >= self._template_cost:
                        self._template_cost += _TEMPLATE_BUILD_COST
                        self._template = build_chunk_template(line, plain_delta, self._envelope)
                        prefix, after_counter, after_text, matches_suffix, deliver_text = self._template
                    else:
                        self._template = NO_CHUNK_TEMPLATE
                        prefix = b""
                    continue
                if field_name == b"event" and b"error" not in value:
                    self._last_event_line = line
                    last_event_line = line
                    continue

            self._template = NO_CHUNK_TEMPLATE
            prefix = b""
            self._dispatch_payloads(self._parse_line_slow_path(line))
            if self._sink.ended:
                return
            can_use_fast_path = not (self._pending_bytes or self._is_in_error_event)
            self._can_use_fast_path = can_use_fast_path

    def handle_eof(self) -> None:
        """Dispatch the payloads in `_pending_bytes`, and set `ended_mid_payload` if the body ended inside a payload."""
        self._dispatch_payloads(self._flush_pending_lines(is_eof=True))

    def _parse_line_slow_path(self, line: bytes) -> Iterator[Json]:
        """Parse `line`, and yield each payload that is now complete.

        Unlike the fast paths in `parse_lines`, this method handles multi-line values, error events and nonstandard
        input.
        """
        stripped_line = line.lstrip()
        field_name, value = split_field(stripped_line)
        if not stripped_line:
            if not self._is_pending_bare:  # a blank line ends an SSE event, but may occur inside a JSON document
                yield from self._flush_pending_lines()
        elif field_name == b"data":
            yield from self._parse_data(value, is_bare=False)
        elif field_name == b"event":
            is_error_event = value.strip() == b"error"
            if self._is_pending_bare or not is_error_event:
                yield from self._flush_pending_lines()
            self._is_in_error_event = is_error_event
        elif field_name == b"error":
            yield from self._flush_pending_lines()
            self._is_in_error_event = True
            yield from self._parse_data(value.strip(), is_bare=False)
        elif field_name not in _IGNORED_FIELDS:
            yield from self._parse_data(line, is_bare=True)

    def _parse_data(self, data: bytes, *, is_bare: bool) -> Iterator[Json]:
        """Parse `data`, or buffer it if it is part of a multi-line JSON value, and yield each complete payload.

        `data` is an entire line if `is_bare` is True, and otherwise the value of an SSE field.
        """
        text = data.strip()
        if len(text) == _END_MARKER_LENGTH and text.upper() == _END_MARKER:
            yield from self._flush_pending_lines()
            self._sink.ended = True
            return
        if self._pending_bytes:
            is_field_after_bare_json = self._is_pending_bare and not is_bare
            if not is_field_after_bare_json and not self._is_complete_chunk(data):
                self._buffer_line(data)
                return
            yield from self._flush_pending_lines()
        starts_json_value = text.startswith((b"{", b"["))
        value = self.parse_json(text) if starts_json_value else UNPARSEABLE
        if value is not UNPARSEABLE:
            yield from self._iter_payloads(value, is_bare)
        elif starts_json_value or (text and self._is_in_error_event):
            self._is_pending_bare = is_bare
            self._buffer_line(data)
        else:
            is_corrupt = is_corrupt_line(text) if is_bare else is_corrupt_json(text)
            if is_corrupt:
                self._sink.record_malformed_payload(_INVALID_JSON_MESSAGE, text.decode(errors="replace"))
            if is_bare and not self.first_unrecognized_line:
                self.first_unrecognized_line = text

    def _is_complete_chunk(self, data: bytes) -> bool:
        """Return whether `data` is a JSON object that contains the field named by `_envelope.marker`.

        In a stream without blank lines, this distinguishes a new chunk from the next line of a multi-line value.
        """
        marker = self._envelope.marker
        if not marker or b'"%b"' % marker.encode() not in data:
            return False
        return data.startswith(b"{") and isinstance(self.parse_json(data), dict)

    def _buffer_line(self, data: bytes) -> None:
        self._pending_bytes += data + b"\n"
        if self._is_pending_bare:
            if len(self._pending_bytes) > MAX_RESPONSE_BYTES:
                raise build_size_error("the response", MAX_RESPONSE_BYTES)
        elif len(self._pending_bytes) > MAX_EVENT_BYTES:
            raise build_size_error("an event", MAX_EVENT_BYTES)

    def _flush_pending_lines(self, *, is_eof: bool = False) -> Iterator[Json]:
        """Clear `_pending_bytes`, parse its content as one JSON value, and yield the payloads.

        Content that is not valid JSON becomes an error payload if the current event has the type `error`. Otherwise it
        is parsed line by line. `is_eof` is True at the end of the body, where the content may be truncated.
        """
        data = bytes(self._pending_bytes)
        is_bare = self._is_pending_bare
        self._pending_bytes.clear()
        self._is_pending_bare = False
        value = self.parse_json(data) if data else UNPARSEABLE
        if value is not UNPARSEABLE:
            yield from self._iter_payloads(value, is_bare)
        elif self._is_in_error_event:
            # If the event has no data, its `event: error` line may have followed its `data` line, which has then
            # already been dispatched as the previous payload.
            error_text = data.decode(errors="replace").strip()
            yield _build_error_payload(error_text or self._get_last_unmarked_payload())
        elif data:
            yield from self._recover_valid_lines(data, is_bare, is_eof)

    def _get_last_unmarked_payload(self) -> Json | None:
        """Return `_last_payload` if it is a dict without the key `_envelope.marker`, and otherwise None.

        A payload without that key may be an error payload.
        """
        if isinstance(self._last_payload, dict) and self._envelope.marker not in self._last_payload:
            return self._last_payload
        return None

    def _recover_valid_lines(self, data: bytes, is_bare: bool, is_eof: bool) -> Iterator[Json]:
        """Yield the payloads of the lines in `data` that are valid JSON objects, and record any corrupt line.

        `is_bare` is True if `data` is outside an SSE field. If `is_eof` is True, a single corrupt value at the end
        of `data` is recorded as truncation, not as a malformed payload.
        """
        first_line, *other_lines = data.splitlines()
        corrupt_values = [data] if is_corrupt_json(first_line) else []
        may_be_truncated = is_eof
        for line in other_lines:
            if line.startswith(b'{"'):
                value = self.parse_json(line)
                if value is UNPARSEABLE:
                    corrupt_values.append(line)
                else:
                    if corrupt_values:
                        may_be_truncated = False
                    yield from self._iter_payloads(value, is_bare)
            elif not corrupt_values and is_corrupt_json(line):
                corrupt_values.append(line)
        if may_be_truncated and len(corrupt_values) == 1:
            self.ended_mid_payload = True
        elif corrupt_values:
            self._sink.record_malformed_payload(_INVALID_JSON_MESSAGE, corrupt_values[0].decode(errors="replace"))
        elif is_bare and not self.first_unrecognized_line:
            self.first_unrecognized_line = data

    def _iter_payloads(self, value: object, is_bare: bool) -> Iterator[Json]:
        """Yield `value` if it is a JSON object, or each JSON object in `value` if it is an array.

        In an `error` event, each item is converted to an error payload. If `is_bare` is True, `value` was outside an
        SSE field, and `is_bare_json` is set to True.
        """
        if is_bare:
            self.is_bare_json = True
        items = value if isinstance(value, list) else [value]
        for item in items:
            if self._is_in_error_event:
                yield _build_error_payload(item)
            elif isinstance(item, dict):
                yield item


def _build_error_payload(value: object) -> Json:
    if isinstance(value, dict) and value.get("error"):
        return value
    return {"error": value or "the server sent an error event with no message"}


def apply_event_hook(
    lines: Iterable[bytes], hook: Callable[[Iterator[ServerSentEvent]], Iterable[ServerSentEvent]]
) -> Iterator[bytes]:
    """Pass the events in `lines` through `hook`, a provider's `read_events`, and yield the resulting lines.

    A body that is not SSE, such as a JSON document, has no events and bypasses `hook`.
    """
    remaining_lines = iter(lines)
    first_line = next(filter(bytes.strip, remaining_lines), b"")  # skips leading blank lines
    body_lines = chain([first_line], remaining_lines, [b""])  # the blank line terminates the last event
    first_field_name = split_field(first_line)[0]
    if first_field_name not in (b"data", b"event", b"error", *_IGNORED_FIELDS):
        yield from body_lines
        return
    standard_lines = chain.from_iterable(map(_normalize_error_field, body_lines))
    for event in hook(EventAssembler().iter_events(standard_lines)):
        yield from encode(event).splitlines()


def _normalize_error_field(line: bytes) -> list[bytes]:
    """Return the lines of an `error` event if `line` is a nonstandard `error:` field, and otherwise `[line]`."""
    field_name, value = split_field(line)
    return [b"event: error", b"data: " + value] if field_name == b"error" else [line]
