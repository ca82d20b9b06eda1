"""Request snapshots, which detach a framework's request object from the WSGI server's per-request state.

uWSGI reuses the environ dict and the structure behind `wsgi.input` for the next request, and other servers close or
discard the input. The request object is modified in place, so references in closures are detached too.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from wsgiref.types import WSGIEnvironment

from .._concurrency.log import call_and_log_errors

type DetachRequest = Callable[[Any, WSGIEnvironment, Callable[[], bool]], None]
"""A function of `(request, environ, is_active)` that detaches `request` from the server.

`environ` is the copy to install in `request`. `is_active()` returns whether the server is still handling the request.
"""


class RequestSnapshot:
    """A shared reference to a request, which the view and each of its streams hold.

    `request.close()`, which closes uploaded files, is deferred until the last of them releases this object.
    """

    def __init__(self, request: Any) -> None:
        self._request = request

    def __del__(self) -> None:
        call_and_log_errors("Closing the request", type(self._request).close, self._request)


def take_snapshot(request: Any, detach_request: DetachRequest) -> RequestSnapshot | None:
    """Return the snapshot of `request`, or None if it has been closed.

    The first call for `request` creates the snapshot, and calls `detach_request` with a copy of `request.environ`.
    """
    attributes = vars(request)
    with attributes.setdefault("_sse_chat_lock", threading.RLock()):
        if reference := attributes.get("_sse_chat_snapshot"):
            existing_snapshot: RequestSnapshot | None = reference()
            return existing_snapshot
        server_environ = request.environ
        environ = dict(server_environ)
        is_active = partial(_has_same_input, server_environ, server_environ.get("wsgi.input"))
        detach_request(request, environ, is_active)
        snapshot = RequestSnapshot(request)
        attributes["_sse_chat_snapshot"] = weakref.ref(snapshot)
        request.close = _ViewReference(snapshot, server_environ, environ, is_active).release_snapshot
        return snapshot


class _ViewReference:
    """The view's reference to a snapshot. `release_snapshot` replaces `request.close`."""

    def __init__(
        self,
        snapshot: RequestSnapshot,
        server_environ: WSGIEnvironment,
        environ: WSGIEnvironment,
        is_active: Callable[[], bool],
    ) -> None:
        self._state: tuple[Any, ...] | None = (snapshot, server_environ, environ, is_active)

    def release_snapshot(self) -> None:
        """Release the snapshot, and copy `environ` to `server_environ` if the request is still active.

        WSGI middleware and access logs can then read the values that the view assigned.
        """
        if state := self._state:
            self._state = None
            _, server_environ, environ, is_active = state
            if is_active():
                for name in environ.keys() - {"wsgi.input"}:
                    server_environ[name] = environ[name]
                server_environ.pop("werkzeug.request", None)  # a reference cycle, which Flask clears only in the copy


def _has_same_input(server_environ: WSGIEnvironment, wsgi_input: object) -> bool:
    """Return whether `server_environ["wsgi.input"]` is `wsgi_input`.

    The result is False once the server has cleared or reused `server_environ`.
    """
    return server_environ.get("wsgi.input") is wsgi_input


def isolate_environ(environ: WSGIEnvironment) -> WSGIEnvironment:
    """Under uWSGI, return a copy of `environ` whose `wsgi.input` is a `_GuardedInput`.

    An application that retains the dict or `wsgi.input` then cannot read the data of a later request. Under other
    servers, or if `wsgi.input` is already a `_GuardedInput`, return `environ` itself.
    """
    if "uwsgi.version" not in environ or isinstance(environ["wsgi.input"], _GuardedInput):
        return environ
    return environ | {"wsgi.input": _GuardedInput(environ)}


def isolate_framework_environ(environ: WSGIEnvironment) -> WSGIEnvironment:
    """Return `isolate_environ(environ)`, wrapped in a `_WriteThroughEnviron` if it is a copy.

    Assignments by the view are then forwarded to `environ`, where outer middleware can read them.
    """
    isolated_environ = isolate_environ(environ)
    return environ if isolated_environ is environ else _WriteThroughEnviron(isolated_environ, environ)


class _WriteThroughEnviron(dict[str, Any]):
    """A copy of an environ that forwards assignments to `server_environ` until the request ends."""

    def __init__(self, values: WSGIEnvironment, server_environ: WSGIEnvironment) -> None:
        super().__init__(values)
        self._server_environ = server_environ
        self._server_input = server_environ["wsgi.input"]

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        if name != "wsgi.input" and _has_same_input(self._server_environ, self._server_input):
            self._server_environ[name] = value


class _GuardedInput:
    """A proxy for uWSGI's `wsgi.input` whose methods raise RuntimeError once the request has ended.

    The original object would read the body of the next request.
    """

    def __init__(self, server_environ: WSGIEnvironment) -> None:
        self._server_environ = server_environ
        self._input = server_environ["wsgi.input"]

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._input, name)
        return partial(self._call_method, attribute) if callable(attribute) else attribute

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.readline, b"")

    def _call_method(self, method: Callable[..., object], *arguments: object) -> object:
        if not _has_same_input(self._server_environ, self._input):
            raise RuntimeError("wsgi.input was used after its request ended; read it before starting the stream")
        return method(*arguments)
