"""The upload of one process's streams to Redis. One thread writes all of them, in one request per batch."""

import math
import secrets
import threading
import time
from contextlib import suppress

from .._concurrency.auto_reset_event import AutoResetEvent
from .._concurrency.background_loop import BackgroundLoop
from .._types.exceptions import NetworkError
from ..wsgi import LocalStream
from . import _scripts
from ._connection import Connection, convert_to_milliseconds
from ._cursor import Cursor, read_chunk

# Durations are in seconds. The interval between batches grows with the number of streams, so that tokens accumulate.
_BATCH_INTERVAL_PER_STREAM = 0.0002
_MAX_BATCH_INTERVAL = 0.05
_RETRY_DELAY = 0.1
_UPLOAD_STALL_TIMEOUT = 0.5
_MAX_RENEWAL_INTERVAL = 0.25
_MIN_RENEWALS_PER_LEASE = 5


class _Upload:
    """The upload state of one stream."""

    def __init__(self, stream: LocalStream) -> None:
        self.stream_id = secrets.token_hex(16)
        self.stream = stream
        self.cursor = Cursor()  # the end of the data that Redis has
        self.expires_at = math.inf  # the end of the retention period, once the stream has finished
        self.last_write_time = time.monotonic()
        self.finished_event = threading.Event()

    def wait_until_finished(self) -> None:
        """Block until Redis has every event, or the upload makes no progress for `_UPLOAD_STALL_TIMEOUT` seconds."""
        previous_offset = -1
        while not self.finished_event.is_set() and self.cursor.stream_offset > previous_offset:
            previous_offset = self.cursor.stream_offset
            self.finished_event.wait(_UPLOAD_STALL_TIMEOUT)


class StreamWriter:
    """The background writer that uploads the events of this process's streams, and renews their leases."""

    def __init__(self, connection: Connection, key_prefix: str, channel: str, lease_seconds: float) -> None:
        self._connection = connection
        self._key_prefix = key_prefix
        self._channel = channel
        self._lease_seconds = lease_seconds
        self._uploads: dict[str, _Upload] = {}
        self._renewal_interval = min(lease_seconds / _MIN_RENEWALS_PER_LEASE, _MAX_RENEWAL_INTERVAL)
        self._change_event = AutoResetEvent()
        self._loop = BackgroundLoop("redis-writer", self._write_next_batch)

    def has_streams(self) -> bool:
        return bool(self._uploads)

    def add_stream(self, stream: LocalStream) -> str:
        """Create the Redis keys of `stream`, start its upload, and return its id.

        Raises NetworkError if the request to Redis fails, and BusyError if the writer thread cannot be started.
        """
        upload = _Upload(stream)
        self._write_batch([upload])
        self._uploads[upload.stream_id] = upload
        stream.log.follow(self._change_event.set)
        try:
            self._loop.ensure_running()
        except BaseException:
            self._remove_upload(upload)
            raise
        return upload.stream_id

    def find_stream(self, stream_id: str) -> LocalStream | None:
        upload = self._uploads.get(stream_id)
        return upload.stream if upload else None

    def get_ended_stream_ids(self) -> set[str]:
        """Return the ids of the streams that have ended but are not yet completely uploaded."""
        return {stream_id for stream_id, upload in self._uploads.copy().items() if upload.stream.log.ended}

    def finish_stream(self, stream_id: str) -> None:
        """Wait for the upload of the stream `stream_id` to finish, if its log has ended.

        Otherwise the model call never started, and the upload is discarded.
        """
        upload = self._uploads.get(stream_id)
        if not upload:
            return
        if upload.stream.log.ended:
            upload.expires_at = time.monotonic() + upload.stream.retention
            upload.wait_until_finished()  # the process may be about to exit
            return
        self._remove_upload(upload)  # the application never received the id, so the keys are left to expire
        if upload.stream.key:
            ids_key = f"{self._key_prefix}{upload.stream.key}:ids"
            with suppress(NetworkError):
                self._connection.run_script(_scripts.REMOVE_ID_SCRIPT, [ids_key], stream_id)

    def _write_next_batch(self) -> bool:
        """Write the streams that have new events or need a lease renewal. Return False if `_uploads` is empty."""
        self._change_event.wait(self._renewal_interval / 2)
        now = time.monotonic()
        batch = [
            upload
            for upload in self._uploads.copy().values()
            if upload.cursor.event_index < len(upload.stream.log.events)
            or now - upload.last_write_time >= self._renewal_interval
        ]
        if not batch:
            return self.has_streams()
        try:
            has_backlog = self._write_batch(batch)
        except NetworkError as error:
            for upload in batch:
                if self._should_abort_during_outage(upload):
                    self._abort_stream(upload, str(error))
            time.sleep(_RETRY_DELAY)
        else:
            if has_backlog:
                self._change_event.set()
            else:
                batch_interval = min(len(self._uploads) * _BATCH_INTERVAL_PER_STREAM, _MAX_BATCH_INTERVAL)
                time.sleep(max(0, now + batch_interval - time.monotonic()))
        return self.has_streams()

    def _should_abort_during_outage(self, upload: _Upload) -> bool:
        """Return whether to abort `upload` after a failed write.

        A running stream is aborted after `_lease_seconds` with neither a successful write nor a watcher, because a
        relay in this process reads from memory. A finished stream is aborted after `upload.expires_at`, so that it is
        written if Redis recovers within its retention period.
        """
        now = time.monotonic()
        log = upload.stream.log
        if log.ended:
            return now > upload.expires_at
        return min(now - upload.last_write_time, log.get_unwatched_seconds()) > self._lease_seconds

    def _abort_stream(self, upload: _Upload, error_message: str) -> None:
        self._remove_upload(upload)
        upload.stream.stop(NetworkError(error_message))

    def _write_batch(self, batch: list[_Upload]) -> bool:
        """Write one chunk of each stream in `batch` to Redis, and return whether any events remain unwritten.

        A chunk is limited to `PER_STREAM_BYTES` plus the unused part of `SHARED_BATCH_BYTES`.
        """
        items = []
        chunk_ends = []
        shared_bytes = _scripts.SHARED_BATCH_BYTES
        has_backlog = False
        for upload in batch:  # the body is inline because it can run once per token
            stream = upload.stream
            is_last_chunk = stream.log.ended  # read before the events, or the last events could be missed
            event_count = len(stream.log.events)
            chunk, end_cursor = read_chunk(stream.log.events, upload.cursor, shared_bytes + _scripts.PER_STREAM_BYTES)
            shared_bytes -= max(0, len(chunk) - _scripts.PER_STREAM_BYTES)
            if end_cursor.event_index < event_count:
                has_backlog = True
                is_last_chunk = False
            if is_last_chunk:
                ttl_seconds = min(stream.retention, upload.expires_at - time.monotonic())
            else:
                ttl_seconds = stream.retention + self._lease_seconds
            item = (
                upload.stream_id,
                stream.owner,
                upload.cursor.stream_offset,
                chunk.decode(),
                1 if is_last_chunk else 0,
                convert_to_milliseconds(ttl_seconds),
                stream.key,
                str(stream.started),
            )
            items.append(item)
            chunk_ends.append((end_cursor, is_last_chunk))
        arguments = (self._key_prefix, self._channel, convert_to_milliseconds(self._lease_seconds))
        results = self._connection.run_batch(_scripts.WRITE_SCRIPT, *arguments, items=items)
        self._apply_write_results(batch, chunk_ends, results)
        return has_backlog

    def _apply_write_results(
        self, batch: list[_Upload], chunk_ends: list[tuple[Cursor, bool]], results: list[list[bool | str]]
    ) -> None:
        """Advance the cursor of each upload in `batch`, and apply the stream status that Redis returned.

        `chunk_ends` and `results` have one entry per upload: `(end_cursor, is_last_chunk)` for the chunk that was sent,
        and the result of `WRITE_SCRIPT`. Depending on that result, the upload is restarted, aborted or removed, or its
        stream is cancelled or marked as watched.
        """
        now = time.monotonic()
        for upload, (end_cursor, is_last_chunk), result in zip(batch, chunk_ends, results, strict=True):
            is_stored, is_stop_requested, is_watched, write_error = result
            upload.last_write_time = now
            # If Redis has lost data in a failover or an eviction, the upload restarts from the first event.
            upload.cursor = end_cursor if is_stored else Cursor()
            if write_error:
                self._abort_stream(upload, f"Redis rejected the stream's events: {write_error}")
            elif is_stored and is_last_chunk:
                self._remove_upload(upload)
            elif is_stop_requested:
                upload.stream.stop(None)
            elif is_watched:
                upload.stream.log.note_watched()

    def _remove_upload(self, upload: _Upload) -> None:
        self._uploads.pop(upload.stream_id, None)
        upload.finished_event.set()
