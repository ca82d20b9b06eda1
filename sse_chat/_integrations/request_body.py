"""A copy of a WSGI request body that stays readable after the server has finished the request."""

import copy
import io
import threading
import weakref
from collections.abc import Callable
from typing import IO, Any
lazy import tempfile

from .._concurrency.app_scope import stream_offsets
from .._types.size_limits import MIB

MAX_MEMORY_BYTES = 256 * 1024
"""A body larger than this many bytes is spooled to a temporary file."""
DEFAULT_MAX_BODY_BYTES = 64 * MIB
_CHUNK_BYTES = 64 * 1024


class BufferedBody(io.RawIOBase):
    """A replacement for `wsgi.input`. The view and each stream have separate read offsets.

    Attributes:
        size: The number of buffered bytes.
        unavailable_reason: If set, a read from a stream raises RuntimeError with this message.
    """

    def __init__(self, cached_data: bytes = b"", view_offset: int = 0) -> None:
        """Initialize the buffer with `cached_data`, and the view's read offset with `view_offset`.

        `cached_data` is the request body if the framework has already read it.
        """
        self._file: IO[bytes] = io.BytesIO(cached_data)
        self._lock = threading.RLock()  # guards the position of _file, and _view_offset
        self._view_offset = view_offset
        self._read_error: Exception | None = None
        self._read_remainder: Callable[[str, int], bytes] | None = None
        self.size = len(cached_data)
        self.unavailable_reason: str | None = None

    @property
    def is_in_memory(self) -> bool:
        """Whether the complete body is buffered, without a temporary file."""
        return self.size <= MAX_MEMORY_BYTES and not (self.unavailable_reason or self._read_error)

    def copy_from(self, source: Any, content_length: int | None, max_bytes: int) -> bool:
        """Buffer the unread data of `source`, until EOF or `content_length` bytes.

        Return False if the body exceeds `max_bytes`, in which case `source` may still have unread data.

        An exception from `source` is raised later, by the read that reaches the missing data.
        """
        content_length = content_length or None  # 0 may also mean that the length is unknown
        if content_length and content_length > max_bytes:
            return False
        try:
            while self.size <= max_bytes and self.size != content_length:
                chunk = source.read(_CHUNK_BYTES)
                if not chunk:
                    break
                self._append_chunk(chunk)
        except Exception as error:
            self._read_error = error.with_traceback(None)
        return self.size <= max_bytes

    def restrict_to_view(self, source: Any, max_bytes: int, is_request_active: Callable[[], bool]) -> None:
        """Allow only the current thread, which runs the view, to read the unbuffered data in `source`.

        A read of that data from another thread, or after `is_request_active()` becomes false, raises a RuntimeError
        that reports the limit `max_bytes`.
        """
        view_thread_id = threading.get_ident()
        reason = (
            f"The request body exceeds the {max_bytes} bytes that are buffered for a stream; "
            "read it in the view before starting the stream"
        )
        self.unavailable_reason = reason

        def read_remainder(method_name: str, size: int) -> bytes:
            if threading.get_ident() != view_thread_id or not is_request_active():
                raise RuntimeError(reason)
            read: Callable[[int], bytes] = getattr(source, method_name)
            return read(size)

        self._read_remainder = read_remainder

    def mark_consumed(self) -> None:
        """Record in `unavailable_reason` that the view has consumed the body.

        A later read from a stream raises RuntimeError.
        """
        self.unavailable_reason = (
            "The view consumed the request body without caching it; "
            "use request.get_data() in Flask or request.body in Django"
        )

    def get_buffered_bytes(self) -> bytes:
        """Return the buffered bytes without moving any read offset."""
        with self._lock:
            self._file.seek(0)
            return self._file.read()

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or size < 0:
            return self.readall()
        return self._read_at_offset("read", size)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(MIB), b""))

    def readinto(self, buffer: Any, /) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readline(self, size: int | None = -1, /) -> bytes:
        return self._read_at_offset("readline", -1 if size is None else size)

    def close(self) -> None:
        """Do nothing, because Django closes its input after one complete read, and other streams may still read it."""

    def _append_chunk(self, chunk: bytes) -> None:
        if self.size <= MAX_MEMORY_BYTES < self.size + len(chunk):
            file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, file.close)
            file.write(self.get_buffered_bytes())
            self._file = file
        self._file.write(chunk)
        self.size += len(chunk)

    def _read_at_offset(self, method_name: str, size: int) -> bytes:
        """Read at most `size` bytes at the offset of the current stream or view, and advance that offset.

        `method_name` is the buffer method to call, "read" or "readline". A negative `size` means no limit.
        """
        offsets = stream_offsets.get()
        if offsets is not None and self.unavailable_reason:
            raise RuntimeError(self.unavailable_reason)
        with self._lock:
            self._file.seek(self._view_offset if offsets is None else offsets.get(self, 0))
            data: bytes = getattr(self._file, method_name)(size)
            if offsets is None:
                self._view_offset += len(data)
            else:
                offsets[self] = self._file.tell()
        if len(data) == size or (method_name == "readline" and data.endswith(b"\n")):
            return data
        if self._read_error:
            raise copy.copy(self._read_error)  # the stored exception must not collect tracebacks
        if self._read_remainder:
            return data + self._read_remainder(method_name, size - len(data) if size > 0 else -1)
        return data
