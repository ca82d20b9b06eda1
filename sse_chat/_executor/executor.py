"""The public executor class, and the default executor of each process."""

from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import Self

from .._concurrency.per_process import PerProcess, get_default_max_streams
from .._types.exceptions import ClosedError
from .._types.validation import check_count, check_type
from .admission import ExecutorStats, Job
from .handle import CancellationHandle
from .scheduler import SHUT_DOWN_MESSAGE, Scheduler


class StreamAsyncExecutor:
    """A thread pool with a bounded queue, which runs the blocking reads of streams on a `ThreadPoolExecutor`.

    Pass an instance as the `executor` argument of a client. Clients without one share a default executor.

    The executor admits up to `max_workers + max_queue` calls, and rejects further calls with `BusyError`. Threads
    start on demand, and a check every 2 s stops them if more than half were unused. An instance is thread-safe, and a
    forked child process gets its own threads and queue.

    Leaving a `with` block calls `shutdown()`, which waits for the admitted calls. If the block raised an exception,
    the calls are cancelled first.

    Args:
        max_workers: The maximum number of calls that run concurrently. Defaults to 256.
        max_queue: The number of calls that are admitted in addition to `max_workers`. May be 0. Defaults to 256.
        max_per_tenant: The maximum number of calls with the same `tenant` option that run concurrently. If it is
            set, each tenant may also fill at most half of the queue. Defaults to None, for no limit.
        use_selector: Whether one selector thread may read on behalf of the workers whose consumers never block, which
            uses less CPU. If False, each worker makes all of its own blocking reads. Defaults to True.

    Raises:
        ConfigError: An argument has the wrong type, or is below its minimum.
    """

    def __init__(
        self,
        max_workers: int = 256,
        max_queue: int = 256,
        max_per_tenant: int | None = None,
        *,
        use_selector: bool = True,
    ) -> None:
        check_type("use_selector", use_selector, bool, "True or False")
        check_count("max_workers", max_workers)
        check_count("max_queue", max_queue, minimum=0)
        if max_per_tenant is not None:
            check_count("max_per_tenant", max_per_tenant)
        self.max_workers = max_workers
        self.max_queue = max_queue
        self.max_per_tenant = max_per_tenant
        self.use_selector = use_selector
        self._schedulers = PerProcess(partial(Scheduler, max_workers, max_queue, max_per_tenant))
        self._is_closed = False

    def submit(self, job: Job) -> CancellationHandle:
        """Admit `job`, and return its handle without waiting for it to start.

        `do_stream_chat` calls this method. Applications call `stream` or `stream_chat` on a client instead.

        Args:
            job: The call to run.

        Returns:
            The handle of the call.

        Raises:
            BusyError: The queue is full, or the process has too few file descriptors or cannot start a thread.
            ClosedError: The executor has been shut down, or the process is exiting.
        """
        if self._is_closed:
            raise ClosedError(SHUT_DOWN_MESSAGE)
        job.use_selector = self.use_selector
        self._schedulers.get().submit_job(job)
        return job.handle

    def try_submit_task(self, task: Callable[[], object]) -> bool:
        """Run `task` on an executor thread if a worker slot is free now. Never blocks, and never queues the task.

        The library uses this method for hedged requests.

        Args:
            task: The function to run. Must not raise.

        Returns:
            True if the task was accepted. An accepted task is still dropped if no thread can be started for it.
        """
        return not self._is_closed and self._schedulers.get().try_submit_task(task)

    def stats(self) -> ExecutorStats:
        """Return the executor's call counts. Safe to call from any thread, and from a signal handler.

        Returns:
            A snapshot of the counts in the current process.
        """
        return self._schedulers.get().get_stats()

    def shutdown(self, wait: bool = True, cancel: bool = False) -> None:
        """Stop admitting calls, and by default block until the admitted calls have finished.

        Safe to call more than once, from any thread, and from a signal handler.

        Args:
            wait: Whether to block until the admitted calls have finished and the worker threads have exited.
                Defaults to True. Ignored where waiting could deadlock: in a callback of one of those calls, on the
                selector thread, and in a signal handler that interrupted the library while it held a lock.
            cancel: Whether to cancel the admitted calls, both running and queued. Defaults to False, which lets
                them run to completion.
        """
        self._is_closed = True
        scheduler = self._schedulers.get()
        scheduler.stop_admitting_jobs(cancel=cancel)
        if wait:
            scheduler.join_threads()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, error_class: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.shutdown(cancel=error_class is not None)

    def __repr__(self) -> str:
        return f"StreamAsyncExecutor(max_workers={self.max_workers}, max_queue={self.max_queue})"


# `max_workers` scales with the file descriptor limit: a stream that is relayed to a browser uses two sockets, and half
# of the descriptors are left for the application.
_default_executor = PerProcess(lambda: StreamAsyncExecutor(get_default_max_streams()))


def get_default_executor() -> StreamAsyncExecutor:
    """Return the executor that clients without an `executor` argument share in the current process."""
    return _default_executor.get()
