"""Splitting of a stream's events into chunks of bounded size."""

from typing import NamedTuple

from ..wsgi._events import encode_lines

_UTF8_CONTINUATION_BYTES = range(0x80, 0xC0)
"""The bytes that cannot start a UTF-8 character."""
_MIN_LINE_BYTES = 8
"""A lower bound on the size of an event with its line break."""


class Cursor(NamedTuple):
    """A position in a stream whose events are serialized as one line each."""

    event_index: int = 0
    event_offset: int = 0
    """Bytes from the start of the event at `event_index`."""
    stream_offset: int = 0
    """Bytes from the start of the stream."""


def read_chunk(events: list[bytes], cursor: Cursor, max_bytes: int) -> tuple[bytes, Cursor]:
    """Return the chunk of `events` that starts at `cursor`, and the cursor after that chunk.

    The chunk is valid UTF-8 of at most `max_bytes` bytes, and `max_bytes` must be at least 5. The chunk ends inside an
    event only if its first event exceeds `max_bytes`.
    """
    index = cursor.event_index
    start_offset = cursor.event_offset
    lines = events[index : index + max_bytes // _MIN_LINE_BYTES + 1]  # later events cannot fit
    if lines and len(lines[0]) - start_offset >= max_bytes:
        end_offset = start_offset + max_bytes - 1
        while lines[0][end_offset] in _UTF8_CONTINUATION_BYTES:
            end_offset -= 1
        chunk = lines[0][start_offset:end_offset]
        return chunk, Cursor(index, end_offset, cursor.stream_offset + len(chunk))
    if start_offset > 0:
        lines[0] = lines[0][start_offset:]
    while sum(map(len, lines)) + len(lines) > max_bytes:
        del lines[len(lines) // 2 :]
    chunk = encode_lines(lines)
    return chunk, Cursor(index + len(lines), 0, cursor.stream_offset + len(chunk))
