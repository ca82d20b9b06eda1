"""Flask's application context and request, for code that runs outside the view. Flask is never imported here."""

import io
import sys
from collections.abc import Callable, Iterator, MutableMapping
from functools import cache
from types import SimpleNamespace
from typing import Any
from wsgiref.types import WSGIEnvironment

from .._concurrency.log import call_and_log_errors
from .request_body import DEFAULT_MAX_BODY_BYTES, BufferedBody
from .request_snapshot import RequestSnapshot, isolate_framework_environ, take_snapshot

_FORM_MEDIA_TYPES = ("multipart/form-data", "application/x-www-form-urlencoded")


class _CallGlobals(MutableMapping[str, Any], dict[str, Any]):  # type: ignore[misc,metaclass]  # __dict__ must be a dict
    """The `__dict__` of Flask's `g` inside a call, which shares most of its values with the view's `g`.

    A value that the call assigns is private to the call if it has a `close` method, so that the view and the call each
    tear down their own resources. The view's database connections are hidden from the call, because they belong to
    another thread and may be closed at any time.
    """

    def __init__(self, view_values: dict[str, Any]) -> None:
        self._view_values = view_values
        self._call_values: dict[str, Any] = {}

    def detach_from_request(self) -> None:
        """Replace `_view_values` with a copy that omits the values that have a `close` method.

        The call's teardown functions can then read the view's values, but cannot remove or close them.
        """
        view_items = list(self._view_values.items())
        self._view_values = {name: value for name, value in view_items if not hasattr(value, "close")}

    def __getitem__(self, name: str) -> Any:
        if name in self._call_values:
            return self._call_values[name]
        value = self._view_values[name]
        if _is_database_resource(value):
            raise KeyError(name)
        return value

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._call_values or hasattr(value, "close"):
            self._call_values[name] = value
        else:
            self._view_values[name] = value

    def __delitem__(self, name: str) -> None:
        if name in self._call_values:
            del self._call_values[name]
        else:
            del self._view_values[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name in {*self._view_values, *self._call_values} if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _is_database_resource(value: object) -> bool:
    """Return whether `value` is a DB-API connection or cursor, or a SQLAlchemy connection or session."""
    return hasattr(value, "close") and any(
        hasattr(type(value), method_name) for method_name in ("cursor", "fetchone", "in_transaction")
    )


def push_app_context() -> Any:
    """Push and return a new context for the current application, or return None if there is no current application.

    A call needs its own context, because extensions tie their sessions to it, and the view's context has been torn
    down or soon will be.
    """
    flask = sys.modules["flask"]
    if not (hasattr(flask, "has_app_context") and flask.has_app_context()):  # Flask may be partially initialized
        return None
    context = flask.current_app.app_context()
    object.__setattr__(context.g, "__dict__", _CallGlobals(flask.g.__dict__))
    context.push()
    return context


def pop_app_context(context: Any, error: BaseException | None) -> None:
    """Pop `context`, which `push_app_context` returned, and pass `error` to the application's teardown functions."""
    app = context.app

    def run_teardown_functions(error: BaseException | None) -> None:
        """Call each `teardown_appcontext` function with `error`, logging exceptions, and send the teardown signal.

        This replaces `Flask.do_teardown_appcontext`, so that one function's exception cannot leave a session open.
        """
        context.app = app
        for function in reversed(app.teardown_appcontext_funcs):
            call_and_log_errors("A teardown_appcontext function", app.ensure_sync(function), error)
        sys.modules["flask"].appcontext_tearing_down.send(app, exc=error)

    context.g.__dict__.detach_from_request()
    context.app = SimpleNamespace(do_teardown_appcontext=run_teardown_functions)
    context.pop(error)


def get_extension(name: str) -> Any:
    """Return the extension `name` from `current_app.extensions`, or None if it or the app context is missing."""
    flask = sys.modules["flask"]
    return flask.current_app.extensions.get(name) if flask.has_app_context() else None


@cache
def install_listeners() -> None:
    """Connect a `request_started` listener that isolates `request.environ`.

    The listener runs before the view can store a reference to the server's environ. Only uWSGI needs this.
    """
    sys.modules["flask"].request_started.connect(_isolate_request_environ)


def _isolate_request_environ(app: object) -> None:
    request = sys.modules["flask"].request
    environ = isolate_framework_environ(request.environ)
    request.environ = environ
    request.headers.environ = environ


def snapshot_request() -> RequestSnapshot | None:
    """Detach the current request from the server, and return its snapshot. Return None outside a request."""
    flask = sys.modules["flask"]
    if not (hasattr(flask, "has_request_context") and flask.has_request_context()):
        return None
    return take_snapshot(flask.request._get_current_object(), _detach_request)


def _detach_request(request: Any, environ: WSGIEnvironment, is_active: Callable[[], bool]) -> None:
    """Replace the environ of `request` with `environ`, and its input stream with a `BufferedBody`.

    The view can read a body that exceeds the size limit only while `is_active()` returns True.
    """
    request.environ = environ
    request.headers.environ = environ
    cached_data = vars(request).get("_cached_data")
    if cached_data is None:
        _buffer_body(request, environ, is_active)
    else:
        body = BufferedBody(cached_data, view_offset=len(cached_data))
        environ["wsgi.input"] = body
        request.stream = body


def _buffer_body(request: Any, environ: WSGIEnvironment, is_active: Callable[[], bool]) -> None:
    """Replace `request.stream` and `environ["wsgi.input"]` with a `BufferedBody`. Blocks while the body arrives.

    The size limit is `request.max_content_length`, or else `DEFAULT_MAX_BODY_BYTES` (64 MiB). Only the view can read a
    larger body, and only while `is_active()` returns True.
    """
    body = BufferedBody()
    max_bytes = request.max_content_length or DEFAULT_MAX_BODY_BYTES
    was_stream_accessed = "stream" in vars(request)
    try:
        source = request.stream
    except Exception:  # Content-Length exceeds MAX_CONTENT_LENGTH, so each later access raises too
        body.restrict_to_view(environ["wsgi.input"], max_bytes, is_active)
        environ["wsgi.input"] = body
        return
    start_offset = source.tell() if isinstance(source, io.IOBase) and source.seekable() else None
    is_complete = body.copy_from(source, request.content_length, max_bytes)
    if start_offset is not None and is_complete:
        source.seek(start_offset)  # waitress passes a file, which the application may hold and iterate
    elif start_offset is None and was_stream_accessed and (body.size or not is_complete):
        source = _redirect_stream(source, body)
    is_parsed_form = "form" in vars(request) and request.mimetype in _FORM_MEDIA_TYPES
    if not is_complete:
        body.restrict_to_view(source, max_bytes, is_active)
    elif was_stream_accessed and request.content_length and not body.size and not is_parsed_form:
        body.mark_consumed()
    environ["wsgi.input"] = body
    request.stream = body


def _redirect_stream(stream: Any, body: BufferedBody) -> Any:
    """Redirect the read methods of `stream` to `body`, and return a clone of `stream` that reads from the server.

    The application may hold `stream` itself, as in `client.map(line.decode() for line in request.stream)`.
    """
    if not hasattr(stream, "__dict__"):
        return stream
    stream_class: Any = type(stream)
    clone = stream_class.__new__(stream_class)
    vars(clone).update(vars(stream))
    for name in ("read", "readall", "readinto", "readline", "readlines"):
        setattr(stream, name, getattr(body, name))
    return clone
