"""The library's logger. No log record may contain a prompt, a model's response or an API key."""

import logging
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any


class _SafeLoggerAdapter(logging.LoggerAdapter[logging.Logger]):
    """A logger adapter that catches exceptions from the application's filters and handlers, so that no call fails.

    For example, a filter may raise because the library's threads have no current web request.
    """

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        """Log the format string `msg` with `args` at `level`, passing `kwargs` to `LoggerAdapter.log`.

        If a filter or handler raises and `level` is at least `WARNING`, print the message to stderr instead.
        """
        try:
            super().log(level, msg, *args, stacklevel=2, **kwargs)
        except BaseException as error:
            _reraise_if_interrupt(error)
            if level >= logging.WARNING:
                with suppress(Exception):
                    print(f"sse_chat: {str(msg) % args} (logging this message raised {error!r})", file=sys.stderr)


log = _SafeLoggerAdapter(logging.getLogger("sse_chat"))


def call_and_log_errors(description: str, function: Callable[..., object], *arguments: object) -> BaseException | None:
    """Call `function(*arguments)`, and log its exception instead of raising. Use this where no caller can handle one.

    Args:
        description: The subject of the log message "<description> raised an exception".
        function: The function to call.
        *arguments: The positional arguments for `function`.

    Returns:
        The exception that was logged, or None.
    """
    try:
        function(*arguments)
    except BaseException as error:
        _reraise_if_interrupt(error)
        log.exception("%s raised an exception", description)
        return error
    return None


def _reraise_if_interrupt(error: BaseException) -> None:
    """Re-raise `error` if it is not an `Exception` and the current thread is the main thread.

    On that thread, an `error` such as KeyboardInterrupt or SystemExit terminates the process.
    """
    if not isinstance(error, Exception) and threading.current_thread() is threading.main_thread():
        raise error
