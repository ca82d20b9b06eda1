"""The implementation of `ChatClient.map`: concurrent calls whose results are yielded in input order."""

import contextvars
import queue
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from functools import partial

from .._concurrency.app_scope import AppScope, release_idle_connections, retain_request, snapshot_requests
from .._concurrency.background_loop import start_daemon_thread
from .._concurrency.cancellation import CancellationGroup
from .._types.exceptions import BusyError, ChatError, StreamCancelled
from .._types.results import ChatResult
from .attempt import coerce_chat_error
from .call_group import current_call_group

type ResultOrError = ChatResult | ChatError
type BatchTask = Callable[[], ChatResult]

_READ_AHEAD_FACTOR = 2
"""The maximum number of pending tasks per thread. Read-ahead prevents one slow call from stalling the others."""


class Batch:
    """The threads and calls of one `ChatClient.map` invocation, with at most `concurrency` threads.

    The calls have no queue timeout. They run on dedicated threads, so a full executor cannot reject them.
    """

    def __init__(self, concurrency: int) -> None:
        self._concurrency = concurrency
        self.calls = CancellationGroup()
        self._work_queue: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()  # None stops a thread
        self._thread_count = 0
        self._request_snapshots = snapshot_requests()  # iteration may start after the view has returned

    def iter_results(self, tasks: Iterator[BatchTask]) -> Generator[ResultOrError]:
        """Run `tasks` concurrently, and yield the result or the error of each in order."""
        pending_futures: deque[Future[ResultOrError]] = deque()
        max_pending_count = _READ_AHEAD_FACTOR * self._concurrency
        submission_error: Exception | None = None
        has_more_tasks = True
        try:
            while has_more_tasks or pending_futures:
                _raise_if_workflow_cancelled()
                can_submit = has_more_tasks and len(pending_futures) < max_pending_count
                if pending_futures and (pending_futures[0].done() or not can_submit):
                    if not pending_futures[0].done():
                        release_idle_connections()
                        # Wait before removing the future, so that an interrupt during the wait cancels its call.
                        pending_futures[0].result()
                    yield pending_futures.popleft().result()
                    continue
                try:
                    self._submit_task(next(tasks), pending_futures)
                except StopIteration:
                    has_more_tasks = False
                except Exception as error:
                    # Usually raised by the input iterator. First yield the results of the already billed calls.
                    has_more_tasks = False
                    submission_error = error
            if submission_error:
                raise submission_error
        finally:
            self._stop_threads(should_cancel=bool(pending_futures))

    def _submit_task(self, task: BatchTask, pending_futures: deque[Future[ResultOrError]]) -> None:
        """Queue `task`, and append its future to `pending_futures`."""
        if self._thread_count < self._concurrency:
            try:
                start_daemon_thread("sse-chat-map", self._run_worker, self._prepare_for_fork)
                self._thread_count += 1
            except BusyError:
                if not self._thread_count:
                    raise
        context = contextvars.copy_context()
        retain_request(context)
        future: Future[ResultOrError] = Future()
        pending_futures.append(future)  # before the task can run, so that an interrupt always cancels its call
        self._work_queue.put(partial(context.run, self._run_task, task, future))

    def _run_task(self, task: BatchTask, future: Future[ResultOrError]) -> None:
        current_batch.set(self)
        with AppScope():
            try:
                outcome: ResultOrError = task()
            except BaseException as error:
                outcome = coerce_chat_error(error)
        future.set_result(outcome)
        del task, future, outcome  # an error's traceback references this frame

    def _run_worker(self) -> None:
        while work_item := self._work_queue.get():
            if self.calls.is_cancelled:
                return
            work_item()
            del work_item  # free the request while waiting for the next item

    def _stop_threads(self, *, should_cancel: bool) -> None:
        if should_cancel:
            self.calls.cancel_all_tokens()
        for _ in range(self._thread_count):
            self._work_queue.put(None)

    def _prepare_for_fork(self, should_cancel: bool) -> None:
        """Signal the threads to exit after the queued tasks. If `should_cancel` is True, first cancel the calls.

        The threads then exit even if the iterator is never exhausted.
        """
        self._stop_threads(should_cancel=should_cancel)
        self._thread_count = 0


def _raise_if_workflow_cancelled() -> None:
    call_group = current_call_group.get()
    if call_group and call_group.is_cancelled:
        raise StreamCancelled("The workflow that called map() was cancelled")


current_batch: ContextVar[Batch | None] = ContextVar("sse_chat.batch", default=None)
