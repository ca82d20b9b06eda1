"""The exception that becomes an HTTP error response, and the conversion of database errors."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from .._concurrency.log import log
from .._types.exceptions import ConfigError, NetworkError
from .._types.validation import check_type


class RequestRejected(Exception):
    """An exception that refuses a request. Raise it in the function that creates a conversation's client.

    Nothing is stored, and the browser receives `message` as plain text, which `useChat` reports as `error.message`.

    Args:
        message: The text for the user.
        status: The HTTP status, from 400 to 599. Defaults to 403.

    Raises:
        ConfigError: `status` is not an error status.
    """

    def __init__(self, message: str, status: int = HTTPStatus.FORBIDDEN) -> None:
        check_type("status", status, int, "an HTTP status")
        if not 400 <= status <= 599:
            raise ConfigError(f"status must be from 400 to 599, not {status}")
        super().__init__(message)
        self.status = status


@contextmanager
def access_store() -> Iterator[None]:
    """Convert an exception in the `with` block, other than ConfigError, to NetworkError.

    The exception's message is not logged, because a database error may quote a query's parameters.
    """
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        log.error(
            "The conversation store raised %s.%s. Check that its database is reachable and that its tables exist "
            "(Django: manage.py migrate). Traceback:\n%s",
            type(error).__module__,
            type(error).__name__,
            "\n".join(f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}' for frame in frames),
        )
        raise NetworkError(f"The conversation store is unavailable ({type(error).__name__})") from None
