"""The `Framing` base class, which splits a response body into payloads, and its SSE and binary implementations.

The default implementation, `JsonFraming`, is in `json_framing`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Protocol

import orjson

from .._types.exceptions import ProtocolError
from .._types.output import Json
from .._types.size_limits import MAX_EVENT_BYTES, MAX_RESPONSE_BYTES
from .chunk_template import Envelope, PlainDelta
from .event_stream import EventAssembler
from .lenient_json import UNPARSEABLE, parse_lenient_json, serialize_json
from .lines import LineSplitter, build_size_error

type PayloadHandler = Callable[[Json], PlainDelta | None]


class Sink(Protocol):
    """The part of the `Answer` interface that a framing uses.

    Attributes:
        ended: Whether an end marker has been received.
    """

    ended: bool

    def record_malformed_payload(self, reason: str, text: str, /) -> None:
        """Record that the payload `text` could not be parsed because of `reason`, so output may be missing."""

    def expect_surrogates(self) -> None:
        """Enable the repair of unpaired surrogates in all subsequent deltas."""


class Framing(ABC):
    """The base class of the parsers that extract payloads from a response body.

    The library creates one instance for each response. It passes the received bytes to `split_lines`, and the resulting
    lines to `parse_lines`. These methods run on the thread that reads the response, which may be the shared selector
    thread, so they must not block.

    Args:
        sink: The `Answer` of the response, which is notified of end markers and malformed payloads.
        handle_payload: The function that decodes each payload.
        envelope: The chunk layout that the decoder declares.

    Attributes:
        payload_count: The number of payloads received.
        is_bare_json: Whether any payload was JSON outside an SSE `data` field.
        ended_mid_payload: Whether the body ended inside a payload. Set by `handle_eof`.
        first_unrecognized_line: The first line that was neither SSE nor JSON, for error messages. Empty if none.
    """

    def __init__(self, sink: Sink, handle_payload: PayloadHandler, envelope: Envelope) -> None:
        self._sink = sink
        self._handle_payload = handle_payload
        self._envelope = envelope
        self._line_splitter = LineSplitter(max_document_bytes=MAX_RESPONSE_BYTES)
        self._last_payload: Json | bytes | None = None  # the unparsed line, if it matched a chunk template
        self.payload_count = 0
        self.is_bare_json = False
        self.ended_mid_payload = False
        self.first_unrecognized_line = b""

    @property
    def last_payload_text(self) -> str:
        """The last payload as JSON text, or an empty string if there is none."""
        return serialize_json(self._last_payload) if self._last_payload else ""

    def split_lines(self, data: bytes) -> list[bytes]:
        """Split `data` into lines, and buffer an incomplete final line.

        Args:
            data: The next bytes of the body.

        Returns:
            The lines that `data` completes, without line terminators.

        Raises:
            ProtocolError: A line exceeds the size limit.
        """
        return self._line_splitter.feed_bytes(data)

    def flush_lines(self) -> list[bytes]:
        """Return the buffered, unterminated last line in a list, or an empty list. Called at the end of the body."""
        line = self._line_splitter.flush_partial_line()
        return [line] if line else []

    @abstractmethod
    def parse_lines(self, lines: Iterable[bytes]) -> None:
        """Parse the payloads in `lines` and pass each to the decoder, stopping at an end marker.

        Args:
            lines: The lines that `split_lines` returned.
        """

    @abstractmethod
    def handle_eof(self) -> None:
        """Process any buffered input. Called if the body ends without an end marker."""

    def parse_json(self, data: bytes) -> Any:
        """Parse `data` as JSON, tolerating NaN, unpaired surrogates, invalid UTF-8 and unescaped control characters.

        Args:
            data: The JSON text.

        Returns:
            The parsed value. If `data` cannot be parsed, a sentinel that is not an instance of any JSON type.
        """
        try:
            return orjson.loads(data)
        except ValueError:
            value = parse_lenient_json(data)
            if value is not UNPARSEABLE:
                self._sink.expect_surrogates()
            return value

    def _dispatch_payloads(self, payloads: Iterable[Json | None]) -> None:
        """Pass each item of `payloads` other than None to `_handle_payload`, stopping at an end marker."""
        for payload in payloads:
            if payload is not None:
                self.payload_count += 1
                self._last_payload = payload
                self._handle_payload(payload)
                if self._sink.ended:
                    break


class EventFraming(Framing):
    """A framing for standard server-sent events whose data need not be JSON.

    The decoder receives each event as `{"event": ..., "data": ..., "id": ...}`, in which all values are strings.
    To use this framing, set it as the `framing` attribute of a `ChatProvider` subclass.
    """

    def __init__(self, sink: Sink, handle_payload: PayloadHandler, envelope: Envelope) -> None:
        super().__init__(sink, handle_payload, envelope)
        self._assembler = EventAssembler()
        sink.expect_surrogates()  # the decoder parses `data` itself, and may produce unpaired surrogates

    def parse_lines(self, lines: Iterable[bytes]) -> None:
        """Assemble `lines` into events, and pass each complete event to the decoder, stopping at an end marker.

        Args:
            lines: The lines that `split_lines` returned.

        Raises:
            ProtocolError: An event exceeds 16 MiB.
        """
        events = self._assembler.iter_events(lines)
        self._dispatch_payloads({"event": event.event, "data": event.data, "id": event.id} for event in events)

    def handle_eof(self) -> None:
        """Set `ended_mid_payload` to whether the body ended inside an event."""
        self.ended_mid_payload = self._assembler.has_pending_data


class ByteFraming(Framing):
    """The base class of framings for binary protocols.

    Implement `frame_size` and `parse`, and set the subclass as the `framing` attribute of a `ChatProvider` subclass.
    Both methods may run on the shared selector thread, so they must not block.

    Attributes:
        contains_only_json: Set this class attribute to True if `parse` obtains all text through `parse_json`. Deltas
            are then checked for unpaired surrogates only when necessary. Defaults to False.
    """

    contains_only_json: ClassVar[bool] = False

    def __init__(self, sink: Sink, handle_payload: PayloadHandler, envelope: Envelope) -> None:
        super().__init__(sink, handle_payload, envelope)
        self._pending_bytes = bytearray()
        if not self.contains_only_json:
            sink.expect_surrogates()

    @abstractmethod
    def frame_size(self, start: bytearray) -> int | None:
        """Return the length in bytes of the first frame in the buffer `start`.

        Args:
            start: The buffered bytes, beginning at a frame boundary. Must not be modified.

        Returns:
            The total length of the frame in bytes, including its header, or None if more bytes are needed to
            determine it. A length of 0 or less marks the stream as invalid, and causes `ProtocolError`.
        """

    @abstractmethod
    def parse(self, frame: bytes) -> Json | None:
        """Convert `frame` to a payload for the decoder.

        Args:
            frame: One complete frame, including its header.

        Returns:
            The payload as a JSON-serializable dict, or None to skip the frame.

        Raises:
            ValueError: The frame is malformed. The frame is skipped, and the call ends in `MalformedError` unless
                `skip_malformed` is set. A `LookupError` has the same effect.
        """

    def split_lines(self, data: bytes) -> list[bytes]:
        """Split `data` into frames, and buffer an incomplete final frame.

        Args:
            data: The next bytes of the body.

        Returns:
            The frames that `data` completes.

        Raises:
            ProtocolError: The next frame has an invalid length, or exceeds 16 MiB.
        """
        frames: list[bytes] = []
        pending_bytes = self._pending_bytes
        pending_bytes += data
        while pending_bytes:
            frame_size = self.frame_size(pending_bytes)
            min_frame_size = len(pending_bytes) if frame_size is None else frame_size
            if not 0 < min_frame_size <= MAX_EVENT_BYTES:
                if frames:
                    break  # return the preceding valid frames first; the next call raises the error
                if min_frame_size <= 0:
                    raise ProtocolError("not a chat response: a frame has an invalid length; check base_url")
                raise build_size_error("a frame", MAX_EVENT_BYTES)
            if frame_size is None or frame_size > len(pending_bytes):
                break
            frames.append(bytes(pending_bytes[:frame_size]))
            del pending_bytes[:frame_size]
        return frames

    def parse_lines(self, lines: Iterable[bytes]) -> None:
        """Parse each frame in `lines` and pass its payload to the decoder, stopping at an end marker.

        Args:
            lines: The frames that `split_lines` returned.
        """
        self._dispatch_payloads(map(self._try_parse_frame, lines))

    def flush_lines(self) -> list[bytes]:
        """Return any complete frames that are still buffered. Called at the end of the body.

        Raises:
            ProtocolError: The next buffered frame has an invalid length, or exceeds 16 MiB.
        """
        return self.split_lines(b"")

    def handle_eof(self) -> None:
        """Set `ended_mid_payload` to whether the body ended inside a frame."""
        self.ended_mid_payload = bool(self._pending_bytes)

    def _try_parse_frame(self, frame: bytes) -> Json | None:
        """Return `parse(frame)`. On ValueError or LookupError, record `frame` as malformed and return None."""
        try:
            return self.parse(frame)
        except ValueError, LookupError:
            self._sink.record_malformed_payload("a frame can't be parsed", frame.decode(errors="replace"))
            return None
