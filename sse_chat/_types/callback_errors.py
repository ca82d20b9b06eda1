"""Conversion of exceptions from application code to CallbackError."""

import traceback
from collections.abc import Callable

from .exceptions import CallbackError


def wrap_callback_error(cause: BaseException, source_name: str = "the callback") -> CallbackError:
    """Return a CallbackError whose message states that `source_name` raised `cause`."""
    description = traceback.format_exception_only(cause)[-1].strip()
    return CallbackError(f"{source_name} raised {description:.300}")


def invoke_callback(method: Callable[..., object], *arguments: object) -> object:
    """Call `method` with `arguments`, and return its result. If `method` raises, wrap the exception in a CallbackError.

    SystemExit is converted too. Otherwise a pool thread would discard it, and the terminal callback would not run.
    """
    try:
        return method(*arguments)
    except BaseException as cause:
        raise wrap_callback_error(cause) from cause
