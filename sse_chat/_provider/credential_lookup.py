"""Cancellable calls to the application's credential code: an `api_key` function, or the `sign_request` hook."""

import contextvars
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from .._concurrency.app_scope import AppScope
from .._concurrency.blocking_task import BlockingTask
from .._concurrency.cancellation import CANCEL, CancellationToken, Deadline, build_deadline
from .._concurrency.per_process import PerProcess
from .._concurrency.read_batch import copy_context_variables
from .._types.exceptions import BusyError
from .._types.settings import Timeouts
lazy from .._client.attempt import build_cancellation_error

_MAX_ABANDONED_LOOKUPS = 256


class CredentialLookups:
    """A runner for the credential lookups of one provider, each on a separate thread.

    If a call is cancelled or times out, its lookup continues to run, and is tracked in `_abandoned_tasks`.
    """

    def __init__(self) -> None:
        self._abandoned_tasks: PerProcess[set[BlockingTask[Any]]] = PerProcess(set)

    def run_lookup[T](
        self,
        function: Callable[[], T],
        parent_cancellation: CancellationToken,
        timeouts: Timeouts,
        total_deadline: Deadline,
    ) -> T:
        """Call `function` on a new thread with the current context variables, and return its result or re-raise.

        Raises:
            StreamCancelled: `parent_cancellation` was cancelled.
            DeadlineError: `timeouts.first_token`, `total_deadline` or the deadline of `parent_cancellation` expired.
            BusyError: `_MAX_ABANDONED_LOOKUPS` abandoned lookups are still running, or no thread could start.
        """
        self._check_abandoned_count()
        context = contextvars.copy_context()
        task: BlockingTask[T] = BlockingTask()
        cancellation = parent_cancellation.create_child()
        try:
            first_token_deadline = build_deadline(time.monotonic(), timeouts.first_token, "first_token")
            cancellation.set_deadline(min(total_deadline, first_token_deadline))
            cancellation.enforce_deadline()
            task.start_thread("sse-chat-credentials", partial(context.run, _call_in_app_scope, function))
            if not task.wait_until_done(cancellation):
                self._abandoned_tasks.get().add(task)
                raise build_cancellation_error(cancellation.reason or CANCEL, timeouts)
        finally:
            cancellation.mark_finished()
        if task.error is not None:
            try:
                raise task.error
            finally:
                task.error = None  # breaks a reference cycle, since the traceback references `task`
        copy_context_variables(context)
        return task.get_result()

    def _check_abandoned_count(self) -> None:
        tasks = self._abandoned_tasks.get()
        tasks.difference_update([task for task in tasks.copy() if task.is_done])
        if len(tasks) >= _MAX_ABANDONED_LOOKUPS:
            raise BusyError(
                f"{len(tasks)} credential lookups are still blocked after their calls ended; "
                "set a timeout in the api_key function or the credential source"
            )


def _call_in_app_scope[T](function: Callable[[], T]) -> T:
    """Call `function` in a new `AppScope`, and return its result.

    `function` needs a separate database session, because it may outlive the chat call that started it.
    """
    with AppScope():
        return function()
