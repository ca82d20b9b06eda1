"""Snapshots of Django's current request. Used only if the application has imported Django.

Django has no global request, so it is read from the WSGI handler's frame. A `request_started` receiver stores that
frame, because it is not on the stack of an async view or of a StreamingHttpResponse's generator.
"""

import importlib
import inspect
import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from types import FrameType
from typing import Any
from wsgiref.types import WSGIEnvironment

from .._concurrency.app_scope import stream_offsets
from .request_body import DEFAULT_MAX_BODY_BYTES, BufferedBody
from .request_snapshot import RequestSnapshot, isolate_framework_environ, take_snapshot

_HANDLER_FUNCTIONS = ("WSGIHandler.__call__", "ClientHandler.__call__")


class _ActiveRequest:
    """A mutable holder of `handler_frame`, so that all copies of the context release it when the request finishes."""

    def __init__(self, handler_frame: FrameType | None) -> None:
        self.handler_frame = handler_frame


_active_request: ContextVar[_ActiveRequest | None] = ContextVar("sse_chat.django_request", default=None)


@cache
def install_listeners() -> None:
    """Connect `request_started` and `request_finished` listeners that track the handler frame. Idempotent."""
    signals = importlib.import_module("django.core.signals")
    signals.request_started.connect(_record_request_start)
    signals.request_finished.connect(_record_request_end)
    _record_request_start()  # Django imports the URLconf, and so creates clients, during the first request


def snapshot_request() -> RequestSnapshot | None:
    """Detach the current request from the server, and return its snapshot. Return None outside a request."""
    active_request = _active_request.get()
    frame = active_request.handler_frame if active_request else None
    if frame is None:
        frame = _find_handler_frame()
    if frame is None:
        return None
    request = frame.f_locals.get("request")
    if request is None:
        return None
    original_close = request.close
    snapshot = take_snapshot(request, _detach_request)
    closers = getattr(frame.f_locals.get("response"), "_resource_closers", [])
    if original_close in closers:  # the view has returned, and the response's generator is starting a stream
        closers[closers.index(original_close)] = request.close
    return snapshot


def _record_request_start(**signal_arguments: object) -> None:
    handler_frame = _find_handler_frame()
    _active_request.set(_ActiveRequest(handler_frame))
    if handler_frame:
        _isolate_request_environ(handler_frame)


def _isolate_request_environ(handler_frame: FrameType) -> None:
    """Replace `environ` in `handler_frame`, and in its request, with an isolated copy. Does nothing outside uWSGI.

    This must happen before the view can store a reference to the server's environ.
    """
    handler_variables = handler_frame.f_locals
    environ = isolate_framework_environ(handler_variables["environ"])
    if environ is handler_variables["environ"]:
        return
    handler_variables["environ"] = environ  # the handler builds the request from this variable
    request = handler_variables.get("request")
    if request is not None:
        request.environ = environ
        request.META = environ


def _record_request_end(**signal_arguments: object) -> None:
    if active_request := _active_request.get():
        active_request.handler_frame = None


def _find_handler_frame() -> FrameType | None:
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_qualname in _HANDLER_FUNCTIONS and frame.f_globals["__name__"].startswith("django."):
            return frame
        frame = frame.f_back
    return None


def _detach_request(request: Any, environ: WSGIEnvironment, is_active: Callable[[], bool]) -> None:
    """Replace the environ of `request` with `environ`, and its input stream with a `BufferedBody`.

    The view can read a body that exceeds the size limit only while `is_active()` returns True.
    """
    request.META = environ if request.META is request.environ else dict(request.META)
    request.environ = environ
    if hasattr(request, "_body"):
        view_offset = request._stream.tell() if request._stream.seekable() else 0
        body = BufferedBody(request.body, view_offset)
    else:
        body = _buffer_body(request, is_active)
    environ["wsgi.input"] = body
    request._stream = body
    if not hasattr(request, "_body"):
        request._load_post_and_files = partial(_parse_form, weakref.ref(request), threading.RLock())


def _buffer_body(request: Any, is_active: Callable[[], bool]) -> BufferedBody:
    """Return a `BufferedBody` with the unread part of the body of `request`. Blocks while that part arrives.

    The size limit is the larger of `DEFAULT_MAX_BODY_BYTES` (64 MiB) and `DATA_UPLOAD_MAX_MEMORY_SIZE`. Only the view
    can read a larger body, and only while `is_active()` returns True.
    """
    body = BufferedBody()
    source = request._stream
    content_length = getattr(source, "limit", None)
    settings = importlib.import_module("django.conf").settings
    max_bytes = max(DEFAULT_MAX_BODY_BYTES, settings.DATA_UPLOAD_MAX_MEMORY_SIZE or 0)
    if not body.copy_from(source, content_length, max_bytes):
        body.restrict_to_view(source, max_bytes, is_active)
    elif request._read_started:
        if content_length and not body.size:
            body.mark_consumed()
    elif body.is_in_memory and body.size <= (settings.DATA_UPLOAD_MAX_MEMORY_SIZE or body.size):
        request._body = body.get_buffered_bytes()  # the first access to `request.body` is not thread-safe
    return body


def _parse_form(request_reference: weakref.ref[Any], lock: threading.RLock) -> None:
    """Parse the form data of a request while holding `lock`, unless it is already parsed.

    `request_reference` is a weak reference to the request.

    This replaces `request._load_post_and_files`, which produces an empty form once any thread has started reading.
    """
    request: Any = request_reference()
    with lock:
        if hasattr(request, "_post") and hasattr(request, "_files"):
            return
        if stream_offsets.get() is not None and not hasattr(request, "_body"):
            request._read_started = False  # this stream has its own read offset
        type(request)._load_post_and_files(request)
