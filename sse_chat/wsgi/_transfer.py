"""The protocol by which an exiting process transfers its finished streams to another process, over a Unix socket.

    sender:    adopt
    receiver:  ready
    sender:    for each stream, "<id> <owner> <seconds to expiry> <event count>" and one line per event; then "end"
    receiver:  1 if it has stored all streams, otherwise 0

A receiver from a release without the `adopt` command responds "unknown", and the sender then sends nothing more.
"""

import socket
import time
from collections.abc import Callable, Iterator, Sequence
from io import BufferedIOBase
from itertools import islice

from ._events import TERMINAL_EVENT_PREFIXES, encode_lines
from ._memory_store import FinishedStream

type AdoptStreams = Callable[[list[FinishedStream]], bool]
"""A function that stores the streams and returns True, or returns False if this process is also exiting."""

_READY_LINE = b"ready\n"
_END_LINE = b"end\n"
_ACCEPTED_LINE = b"1\n"
_REJECTED_LINE = b"0\n"


def send_streams(sock: socket.socket, streams: Sequence[FinishedStream]) -> bool:
    """Send an `adopt` request with `streams` on `sock`, and return whether the receiver has stored them.

    Raises OSError if `sock` fails or times out.
    """
    with sock.makefile("rb") as reader:
        sock.sendall(b"adopt\n")
        if reader.readline(len(_READY_LINE)) != _READY_LINE:
            return False
        for stream in streams:
            time_to_live = stream.expires_at - time.monotonic()
            header = f"{stream.stream_id} {stream.owner} {time_to_live} {len(stream.events)}"
            sock.sendall(encode_lines([header.encode(), *stream.events]))
        sock.sendall(_END_LINE)
        return reader.readline(len(_ACCEPTED_LINE)) == _ACCEPTED_LINE


def receive_streams(sock: socket.socket, adopt_streams: AdoptStreams) -> bytes:
    """Read the streams of an `adopt` request from `sock`, pass them to `adopt_streams`, and return the response line.

    The response is `_REJECTED_LINE` if the input is malformed or `adopt_streams` returns False. Raises OSError if
    `sock` fails or times out.
    """
    sock.sendall(_READY_LINE)
    try:
        with sock.makefile("rb") as reader:
            streams = list(_parse_streams(reader))
    except ValueError:
        return _REJECTED_LINE
    return _ACCEPTED_LINE if adopt_streams(streams) else _REJECTED_LINE


def _parse_streams(reader: BufferedIOBase) -> Iterator[FinishedStream]:
    """Yield the streams in `reader`, up to `_END_LINE`. Raises ValueError if the input is malformed or truncated."""
    while (header := reader.readline()) != _END_LINE:
        stream_id, owner, time_to_live, event_count = header.decode().split(" ")
        expires_at = time.monotonic() + float(time_to_live)
        events = [line[:-1] for line in islice(reader, int(event_count))]
        if not (events and events[-1].startswith(TERMINAL_EVENT_PREFIXES)):
            raise ValueError("a transferred stream has no terminal event")
        yield FinishedStream(stream_id, owner, expires_at, events)
