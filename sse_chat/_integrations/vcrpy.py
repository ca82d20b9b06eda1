"""Support for recording and replaying requests with vcrpy.

While a cassette is open, vcrpy replaces urllib3's connection classes with stubs. The transport's own connection classes
would bypass those stubs.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any

from .._concurrency.per_process import PerProcess
from .._http.mock_hooks import register_mock_adapter


class _VcrpyAdapter:
    """The `HttpMockAdapter` for vcrpy."""

    def __init__(self) -> None:
        # vcrpy temporarily removes its patches while it handles a request, so a concurrent request would not detect
        # the cassette. The lambda looks up `threading.Lock` at first use, which is after gevent has patched it.
        self._cassette_lock = PerProcess(lambda: threading.Lock())

    def intercept_request[Response](self, pool_class: Any, send_request: Callable[[], Response]) -> Response | None:
        """Return `send_request()` if `pool_class.ConnectionCls` is a vcrpy stub with a cassette, and otherwise None."""
        if "vcr" not in sys.modules:
            return None
        with self._cassette_lock.get():
            if not hasattr(pool_class.ConnectionCls, "cassette"):
                return None
            return send_request()

    def unwrap_connection_class(self, connection_class: type) -> type:
        """Return the original class if `connection_class` is a vcrpy stub, and otherwise `connection_class`.

        sse_chat imports the stubs if it is imported while a cassette is open.
        """
        return getattr(connection_class, "_baseclass", connection_class)


def register_hooks() -> None:
    register_mock_adapter(_VcrpyAdapter())
