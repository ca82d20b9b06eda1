"""Validation and error handling for the application's workflow functions and tool functions."""

import inspect

from .._types.callback_errors import wrap_callback_error
from .._types.exceptions import CallbackError, ConfigError
from .optional_types import is_named_instance


def check_plain_function(description: str, function: object) -> None:
    """Raise ConfigError if `function` is not callable, is async, or is a generator function.

    `description` is the subject of the error message, such as "a tool".
    """
    if (
        not callable(function)
        or inspect.iscoroutinefunction(function)
        or inspect.isgeneratorfunction(function)
        or inspect.isasyncgenfunction(function)
    ):
        raise ConfigError(f"{description} must be a plain function, not an async function or a generator function")


def is_interrupt(error: BaseException) -> bool:
    """Return whether `error` is a KeyboardInterrupt, a `gevent.Timeout` or a `GreenletExit`.

    These interrupt the calling thread or greenlet, and must not be wrapped in a CallbackError.
    """
    return isinstance(error, KeyboardInterrupt) or is_named_instance(error, "gevent.Timeout", "greenlet.GreenletExit")


def wrap_function_error(cause: BaseException, source_name: str) -> CallbackError:
    """Return a CallbackError that wraps `cause`, which the workflow function or tool `source_name` raised.

    Unlike an error from the consumer's callback, an enclosing workflow may catch this error and continue.
    """
    error = wrap_callback_error(cause, source_name)
    error.is_from_callback = False
    error.__cause__ = cause
    return error
