"""The threads of one executor in one process.

- The dispatcher thread submits jobs to the worker pool. Callers do not do that themselves, because starting a thread
  blocks the thread that starts it while the GIL is contended.
- The worker pool runs jobs.
- The overflow pool runs what must not wait for a free worker: the terminal callbacks of jobs that are removed from the
  queue, hedged requests, and jobs whose worker is still running a done callback of the previous job.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from .._concurrency.auto_reset_event import AutoResetEvent
from .._concurrency.background_loop import BackgroundLoop
from .._concurrency.descriptors import descriptor_budget
from .._concurrency.locks import create_lock, is_lock_held
from .._concurrency.shutdown import shutdown_coordinator
from .._concurrency.timers import Timer, timer_service
from .._concurrency.wait_queue import POLL_INTERVAL
from .._concurrency.worker_pool import WorkerPool
from .._types.call_record import CallStatus
from .._types.exceptions import BusyError, ChatError, ClosedError
from .admission import Admission, ExecutorStats, Job

SHUT_DOWN_MESSAGE = "The executor has been shut down"

_MAX_START_BATCH_SIZE = 16
"""The maximum number of workers that start together. Many more would contend for the GIL and mostly switch threads."""
_IDLE_WORKER_TIMEOUT_SECONDS = 0.1
"""The time for which a worker that has finished a job waits for the next job in its inbox."""
_IDLE_CHECK_INTERVAL_SECONDS = 2.0
"""The interval between idle checks. The worker threads are stopped if more than half were unused in one interval."""
_LOCK_TIMEOUT_SECONDS = 0.2

type _Inbox = queue.SimpleQueue[Job | None]
"""The queue on which an idle worker waits for its next job. None tells the worker to stop waiting."""


class Scheduler:
    """The implementation of `StreamAsyncExecutor` for one process: `Admission`, its lock, and the threads."""

    def __init__(self, max_workers: int, max_queue: int, max_per_tenant: int | None) -> None:
        # Guards `_admission` and `_idle_worker_inbox`. Lock order: this lock, then a limiter's or a breaker's lock.
        self._lock = create_lock()
        self._admission = Admission(max_workers, max_queue, max_per_tenant)
        self._max_workers = max_workers
        self._is_closed = False
        self._should_cancel_jobs = False
        self._stopped_event = threading.Event()

        self._dispatcher = BackgroundLoop("dispatcher", self._run_dispatcher_step, self._prepare_for_fork)
        self._dispatcher_tasks: deque[Callable[[], object]] = deque()
        self._dispatcher_wakeup = AutoResetEvent()
        self._is_dispatch_requested = False
        self._next_poll_time = 0.0
        self._next_idle_check_time = 0.0

        self._worker_pool = WorkerPool(max_workers, "sse-chat-worker")
        self._overflow_pool = WorkerPool(max_workers + max_queue, "sse-chat-overflow")
        self._idle_worker_inbox: _Inbox | None = None
        self._jobs_to_start: deque[Job] = deque()
        self._backoff_timers: dict[Job, Timer] = {}
        self._jobs_in_done_callbacks: set[Job] = set()
        self._recent_peak_running_count = 0
        """The maximum number of jobs that ran concurrently since the last check for idle threads."""

        self._shutdown_coordinator = shutdown_coordinator.get()
        self._is_registered_for_shutdown = False
        self._descriptor_budget = descriptor_budget.get()
        self._descriptor_rejection_count = 0

    def submit_job(self, job: Job) -> None:
        """Start or queue `job` without waiting for a worker.

        Raises `BusyError` if the queue is full, too few file descriptors are free or the dispatcher cannot start, and
        `ClosedError` if the scheduler is closed or the process is exiting.
        """
        self._descriptor_budget.reservations.add(job)
        try:
            self._check_descriptor_capacity()
            self._admit_job(job)
        except BaseException:
            self._descriptor_budget.reservations.discard(job)
            raise

    def _check_descriptor_capacity(self) -> None:
        """Raise `BusyError` if `_descriptor_budget` has no capacity for a stream, and count the rejection.

        Makes a system call, so `_lock` must not be held.
        """
        try:
            self._descriptor_budget.check_stream_capacity()
        except BusyError:
            with self._lock:
                self._descriptor_rejection_count += 1
            raise

    def _admit_job(self, job: Job) -> None:
        with self._lock:
            self._ensure_started()
            if self._admission.admit_job(job, self._request_dispatch):
                self._assign_worker(job)
            else:
                self._monitor_queued_job(job)
            if self._should_cancel_jobs:  # set by a signal handler since `_ensure_started`
                job.cancellation.cancel(is_shutdown=True)

    def try_submit_task(self, task: Callable[[], object]) -> bool:
        """Run `task` on the overflow pool if a worker slot is free, and return whether the task was accepted."""

        def release_slot() -> None:
            with self._lock:
                self._admission.task_count -= 1
            self._request_dispatch()

        def run_task() -> None:
            try:
                task()
            finally:
                release_slot()

        def start_task() -> None:
            start_error = self._overflow_pool.submit_task(run_task)
            if start_error is not None:
                release_slot()

        with self._lock, suppress(BusyError, ClosedError):
            if self._admission.has_capacity:
                self._ensure_started()
                self._admission.task_count += 1
                self._submit_to_dispatcher(start_task)
                return True
        return False

    def get_stats(self) -> ExecutorStats:
        with self._lock_with_timeout():
            stats = self._admission.get_stats()
            return replace(stats, rejected=stats.rejected + self._descriptor_rejection_count)

    def stop_admitting_jobs(self, *, cancel: bool) -> None:
        """Stop admitting jobs, and cancel the admitted jobs if `cancel` is true. Threads exit after the last job."""
        with self._lock_with_timeout():
            self._is_closed = True
            if cancel:
                self._should_cancel_jobs = True
        if cancel:
            self.cancel_all_calls()
        self._request_dispatch()

    def cancel_all_calls(self, excluded_handles: Set[object] = frozenset()) -> None:
        """Cancel each admitted job, unless its handle or the handle of a parent workflow is in `excluded_handles`."""
        # Newest first. Otherwise queued jobs would start on the workers that the cancelled jobs release.
        for job in reversed(list(self._admission.admitted_jobs)):
            if excluded_handles.isdisjoint(job.handles):
                job.cancellation.cancel(is_shutdown=True)

    def list_unfinished_calls(self) -> list[Job]:
        """Return the admitted jobs, and the finished jobs whose done callbacks are still running."""
        with self._lock_with_timeout():
            return [*self._admission.admitted_jobs, *self._jobs_in_done_callbacks.copy()]

    def join_threads(self) -> None:
        """Block until all jobs have finished and the pools' threads have exited. Call `stop_admitting_jobs` first.

        Returns immediately if a job may be waiting for the current thread, since blocking could deadlock.
        """
        if is_lock_held() or any(job.completion.could_wait_deadlock for job in self.list_unfinished_calls()):
            return
        for job in self.list_unfinished_calls():
            job.disable_buffer_limit()
        # BusyError means that the dispatcher was not running, so there is nothing to wait for.
        with suppress(BusyError):
            self._dispatcher.ensure_running()
            self._stopped_event.wait()
            self._worker_pool.join_threads()
            self._overflow_pool.join_threads()

    @contextmanager
    def _lock_with_timeout(self) -> Iterator[None]:
        """Hold `_lock` during the block, or run the block without it after `_LOCK_TIMEOUT_SECONDS`.

        The caller may be a signal handler that has interrupted a thread for which the lock's holder is waiting.
        """
        is_acquired = self._lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS)
        try:
            yield
        finally:
            if is_acquired:
                self._lock.release()

    def _ensure_started(self) -> None:
        """Register for process shutdown, and start the dispatcher thread if it is not running.

        Raises `ClosedError` if the scheduler is closed or the process is exiting, and `BusyError` if the thread cannot
        start.
        """
        self._shutdown_coordinator.raise_if_exiting()
        if self._is_closed:
            raise ClosedError(SHUT_DOWN_MESSAGE)
        if not self._is_registered_for_shutdown:
            self._shutdown_coordinator.register_scheduler(self)
            self._is_registered_for_shutdown = True
        # A thread inherits `daemon` from the thread that starts it. The dispatcher is a daemon, so workers are too.
        self._dispatcher.ensure_running()

    def _run_dispatcher_step(self) -> bool:
        """Run one iteration of the dispatcher loop, and return False if the dispatcher thread should exit."""
        now = time.monotonic()
        should_poll = self._admission.has_queued_jobs_and_capacity
        if should_poll and now >= self._next_poll_time:
            self._next_poll_time = now + POLL_INTERVAL
            self._dispatch_queued_jobs()
        if now >= self._next_idle_check_time:
            self._next_idle_check_time = now + _IDLE_CHECK_INTERVAL_SECONDS
            self._stop_idle_threads()

        with self._lock:
            is_idle = not (self._admission.admitted_jobs or self._admission.task_count or self._dispatcher_tasks)
        if is_idle and (self._is_closed or not self._has_pool_threads):
            self._stop_all_threads()
            return False

        if self._dispatcher_tasks:
            task = self._dispatcher_tasks.popleft()
            task()
        else:
            self._dispatcher_wakeup.wait(POLL_INTERVAL if should_poll else _IDLE_CHECK_INTERVAL_SECONDS)
        return True

    def _submit_to_dispatcher(self, task: Callable[[], object]) -> None:
        """Schedule `task` to run on the dispatcher thread. Never blocks."""
        self._dispatcher_tasks.append(task)
        self._dispatcher_wakeup.set()

    @property
    def _has_pool_threads(self) -> bool:
        return self._worker_pool.thread_count > 0 or self._overflow_pool.thread_count > 0

    def _prepare_for_fork(self, should_cancel: bool) -> None:
        """Disable the buffer limit of each unfinished job, and cancel the jobs if `should_cancel` is True.

        If no job remains, schedule `_stop_all_threads`.
        """
        jobs = self.list_unfinished_calls()
        for job in jobs:
            job.disable_buffer_limit()  # the thread that would read the job's `ChatStream` is waiting for the job
        if should_cancel:
            self.cancel_all_calls()
        if not jobs and self._has_pool_threads:
            self._submit_to_dispatcher(self._stop_all_threads)

    def _stop_idle_threads(self) -> None:
        """Shut down `_overflow_pool`, and also `_worker_pool` if more than half of its threads were unused.

        Usage is measured by `_recent_peak_running_count`, which this method resets.
        """
        peak_running_count = self._recent_peak_running_count
        self._recent_peak_running_count = self._admission.running_count
        self._overflow_pool.shut_down_executor()
        if self._worker_pool.thread_count > 2 * peak_running_count:
            self._worker_pool.shut_down_executor()

    def _stop_all_threads(self) -> None:
        """Shut down both pools. If the scheduler is closed and has no jobs, also unblock `join_threads`."""
        with self._lock:
            if self._idle_worker_inbox is not None:
                self._idle_worker_inbox.put(None)
                self._idle_worker_inbox = None
            is_drained = self._is_closed and not self._admission.admitted_jobs
        self._worker_pool.shut_down_executor()
        self._overflow_pool.shut_down_executor()
        if is_drained:
            self._stopped_event.set()

    def _monitor_queued_job(self, job: Job) -> None:
        """Register `job` for eviction on cancellation or on expiry of `job.queue_deadline`. Requires `_lock`."""
        self._descriptor_budget.reservations.discard(job)
        job.cancellation.set_deadline(job.queue_deadline)
        job.cancellation.attach_interrupt(partial(self._submit_to_dispatcher, partial(self._evict_queued_job, job)))
        self._submit_to_dispatcher(partial(self._enforce_queue_deadline, job))

    def _enforce_queue_deadline(self, job: Job) -> None:
        try:
            job.cancellation.enforce_deadline()
        except BusyError as error:  # the timer thread could not start
            self._evict_queued_job(job, error)

    def _evict_queued_job(self, job: Job, error: ChatError | None = None) -> None:
        """Remove `job` from the queue or from backoff, and finish it with `error`.

        Do nothing if `job` is no longer waiting, or if `error` and `job.cancellation.reason` are both None.
        """
        with self._lock:
            should_evict = error is not None or job.cancellation.reason is not None
            was_dequeued = should_evict and self._admission.dequeue_job(job)
        if was_dequeued:
            if backoff_timer := self._backoff_timers.pop(job, None):
                backoff_timer.cancel()
            self._finish_unstarted_job(job, error)

    def _request_dispatch(self) -> None:
        """Schedule `_dispatch_queued_jobs` on the dispatcher thread. Requests made before it runs are coalesced."""
        if not self._is_dispatch_requested:
            self._is_dispatch_requested = True
            self._submit_to_dispatcher(self._dispatch_queued_jobs)

    def _dispatch_queued_jobs(self) -> None:
        self._is_dispatch_requested = False
        with self._lock:
            for job in self._admission.start_queued_jobs(self._request_dispatch):
                self._assign_worker(job)

    def _assign_worker(self, job: Job) -> None:
        """Pass `job` to the idle worker, or to the dispatcher if no worker is idle. Requires `_lock`."""
        self._descriptor_budget.reservations.add(job)
        self._recent_peak_running_count = max(self._recent_peak_running_count, self._admission.running_count)
        if self._idle_worker_inbox is not None:
            self._idle_worker_inbox.put(job)
            self._idle_worker_inbox = None
        else:
            self._jobs_to_start.append(job)
            self._submit_to_dispatcher(self._start_job_batch)

    def _start_job_batch(self) -> None:
        """Submit up to `_MAX_START_BATCH_SIZE` jobs to the pools.

        Each worker blocks on a start lock until the entire batch has been submitted, because threads start slowly
        while other workers compete for the GIL.
        """
        failed_starts: list[tuple[Job, BusyError]] = []
        start_locks: list[threading.Lock] = []
        try:
            for _ in range(min(len(self._jobs_to_start), _MAX_START_BATCH_SIZE)):
                job = self._jobs_to_start.popleft()
                start_lock = threading.Lock()  # one per worker, since a shared lock would wake the workers serially
                start_lock.acquire()
                start_locks.append(start_lock)
                start_error = self._select_pool().submit_task(partial(self._run_worker, start_lock, [job]))
                if start_error is not None:
                    failed_starts.append((job, start_error))
        finally:
            for start_lock in start_locks:
                start_lock.release()
        for job, start_error in failed_starts:
            self._finish_unstarted_job(job, start_error)

    def _select_pool(self) -> WorkerPool:
        """Return `_overflow_pool` if more than `_max_workers` threads are busy, and otherwise `_worker_pool`.

        A done callback occupies its thread after its job's slot is released, so the worker pool can be fully busy
        although a slot is free.
        """
        busy_thread_count = self._admission.running_count + len(self._jobs_in_done_callbacks)
        return self._overflow_pool if busy_thread_count > self._max_workers else self._worker_pool

    def _finish_unstarted_job(self, job: Job, error: ChatError | None) -> None:
        """Finish `job` with `error` on `_overflow_pool`, or on the current thread if no thread can start.

        This runs the terminal callback. If `error` is None, the error for `job.cancellation.reason` is used.
        """

        def finish_call() -> None:
            status = job.finish_unstarted_call(error)
            self._finish_job(job, status, inbox=None)

        self._descriptor_budget.reservations.discard(job)
        start_error = self._overflow_pool.submit_task(finish_call)
        if start_error is not None:
            finish_call()

    def _run_worker(self, start_lock: threading.Lock, job_holder: list[Job]) -> None:
        """Wait for `start_lock`, run the job in `job_holder`, and then run each job passed to this worker's inbox.

        Bypassing the dispatcher saves a fifth of the CPU time of a short call. The first job is popped from a list
        because the pool keeps a reference to a task's arguments, which would keep the job's result alive.
        """
        with start_lock:
            job: Job | None = job_holder.pop()
        while job is not None:
            status = self._run_job(job)
            if status is None:
                self._requeue_job(job)
                return
            inbox: _Inbox = queue.SimpleQueue()
            is_idle_worker = self._finish_job(job, status, inbox)
            job = None  # do not keep the result alive while waiting
            if is_idle_worker:
                job = self._wait_for_next_job(inbox)

    def _run_job(self, job: Job) -> CallStatus | None:
        """Transfer the descriptor reservation of `job` to the current thread, and return `job.run_job()`.

        The first request of the thread releases the reservation.
        """
        reservations = self._descriptor_budget.reservations
        thread_id = threading.get_ident()
        reservations.add(thread_id)
        reservations.discard(job)
        try:
            return job.run_job()
        finally:
            reservations.discard(thread_id)

    def _requeue_job(self, job: Job) -> None:
        """Release the worker slot of `job`, and requeue `job` to wait for a provider limit or a backoff."""
        with self._lock:
            if not self._admission.requeue_job(job, time.monotonic()):
                self._submit_to_dispatcher(partial(self._start_backoff_timer, job))
            self._monitor_queued_job(job)
        self._request_dispatch()

    def _start_backoff_timer(self, job: Job) -> None:
        """Schedule the end of the backoff of `job`. Only the dispatcher thread accesses `_backoff_timers`."""

        def end_backoff() -> None:
            self._backoff_timers.pop(job, None)
            with self._lock:
                self._admission.end_backoff(job)
            self._dispatch_queued_jobs()

        try:
            self._backoff_timers[job] = timer_service.get().call_at(
                job.not_before, lambda now: self._submit_to_dispatcher(end_backoff)
            )
        except BusyError as error:
            self._evict_queued_job(job, error)

    def _wait_for_next_job(self, inbox: _Inbox) -> Job | None:
        """Return the next job from `inbox`, or None if no job arrives within `_IDLE_WORKER_TIMEOUT_SECONDS`."""
        try:
            return inbox.get(timeout=_IDLE_WORKER_TIMEOUT_SECONDS)
        except queue.Empty:
            with self._lock:
                if self._idle_worker_inbox is inbox:
                    self._idle_worker_inbox = None
                    return None
            return inbox.get()  # another thread put an item in `inbox` just after the timeout

    def _finish_job(self, job: Job, status: CallStatus, inbox: _Inbox | None) -> bool:
        """Finish `job` with `status`, release its slot, start eligible queued jobs, and run its done callbacks.

        Returns:
            True if `inbox` was registered as the idle worker's inbox. The caller must then wait on `inbox`.
        """
        with self._lock:
            self._admission.finish_job(job, status)
            job.completion.mark_done()
            has_done_callbacks = bool(job.completion.done_callbacks)
            if has_done_callbacks:
                self._jobs_in_done_callbacks.add(job)
            is_idle_worker = (
                inbox is not None and self._idle_worker_inbox is None and not has_done_callbacks and not self._is_closed
            )
            if is_idle_worker:
                self._idle_worker_inbox = inbox
            for next_job in self._admission.start_queued_jobs(self._request_dispatch):
                self._assign_worker(next_job)
            if self._is_closed or self._admission.has_queued_jobs_and_capacity:
                self._request_dispatch()
        if has_done_callbacks:
            job.run_done_callbacks()
            self._jobs_in_done_callbacks.discard(job)
        return is_idle_worker
