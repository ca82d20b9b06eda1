"""Removal of reference cycles through errors, which would keep a request in memory until a garbage collection.

An error references its traceback, whose frames reference their local variables and their callers' frames.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from traceback import clear_frames, walk_tb
from types import FrameType

from .._types.exceptions import AllProvidersFailedError
from .._types.request import ChatRequest
from .._types.results import Attempt

_LIBRARY_PACKAGES = (__name__.partition(".")[0], "tenacity")


def detach_attempt_error(attempt: Attempt, *, has_call_failed: bool) -> Attempt:
    """Return a copy of `attempt` whose `error` is a copy without a traceback.

    The original error would form a reference cycle through its own `partial.stats.attempts`. A `__cause__` that has a
    traceback is retained only if `has_call_failed` is True, since a successful result must not reference the caller's
    frames.
    """
    error = attempt.error
    if error is None:
        return attempt
    error_copy = type(error).__new__(type(error))  # a subclass's __init__ may take other arguments
    error_copy.args = error.args
    if error.__cause__ and (has_call_failed or error.__cause__.__traceback__ is None):
        error_copy.__cause__ = error.__cause__
    vars(error_copy).update(vars(error))
    return replace(attempt, error=error_copy)


def clear_error_frames(error: BaseException) -> None:
    """Clear the local variables in the traceback of `error`, and in every finished library frame that it references.

    The application's frames in the traceback of a cause retain their variables, for error reporting.
    """
    clear_frames(error.__traceback__)
    visited_frames: set[FrameType] = set()
    for exception in _iter_related_exceptions(error):
        for frame, _ in walk_tb(exception.__traceback__):
            _clear_frame_and_callers(frame, visited_frames)


def clear_workflow_frames(error: BaseException, request: ChatRequest) -> None:
    """Clear the frames that hold `request`, in the tracebacks of `error` and of the exceptions chained to it."""
    for exception in _iter_related_exceptions(error):
        for frame, _ in walk_tb(exception.__traceback__):
            if any(value is request for value in frame.f_locals.values()):
                with suppress(RuntimeError):  # the frame is still executing
                    frame.clear()


def _clear_frame_and_callers(frame: FrameType | None, visited_frames: set[FrameType]) -> None:
    """Clear the local variables of `frame` and its finished callers, except generator and application frames.

    Each frame is added to `visited_frames`, and the traversal stops at a frame that is already in it.
    """
    while frame and frame not in visited_frames:
        visited_frames.add(frame)
        package_name = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package_name in _LIBRARY_PACKAGES and frame.f_generator is None:
            try:
                frame.clear()
            except RuntimeError:  # the frame is still executing, and so are its callers
                return
        frame = frame.f_back


def _iter_related_exceptions(error: BaseException) -> Iterator[BaseException]:
    """Yield `error` and each exception reachable through `__cause__`, `__context__` or `errors`, once each."""
    pending_exceptions: list[BaseException | None] = [error]
    visited_ids = set()
    while pending_exceptions:
        exception = pending_exceptions.pop()
        if exception is not None and id(exception) not in visited_ids:
            visited_ids.add(id(exception))
            yield exception
            pending_exceptions += [exception.__cause__, exception.__context__]
            if isinstance(exception, AllProvidersFailedError):
                pending_exceptions += exception.errors
