"""Admission control: the state that decides which jobs are accepted, which are queued, and which start next.

This module has no threads and no locks. `Scheduler` provides both.
"""

import heapq
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Protocol

from .._concurrency.cancellation import CancellationToken, Deadline
from .._concurrency.wait_queue import WaitQueue
from .._types.call_record import CallStatus
from .._types.exceptions import BusyError, ChatError
from .handle import CancellationHandle, Completion


class Job(Protocol):
    """The interface that the executor requires of a call."""

    cancellation: CancellationToken
    completion: Completion
    handle: CancellationHandle
    handles: tuple[object, ...]
    """The job's handle, and the handles of the workflows that the job was started in."""
    tenant: str | int | None
    queue_key: object
    """A hashable key. Jobs with equal keys wait for the same provider limits."""
    queue_deadline: Deadline
    not_before: float
    """The `time.monotonic()` value at which the job's backoff expires."""
    use_selector: bool
    """Whether the job's worker may delegate its reads to the selector thread. The executor sets it."""

    @property
    def is_finishing(self) -> bool:
        """Whether the call has its result or error, so that only its terminal callback and done callbacks remain."""

    def reserve_capacity(self, on_capacity: Callable[[], object]) -> bool:
        """Try to acquire a permit from a provider's limiter without blocking, and return whether that succeeded.

        If no permit is available, the limiter calls `on_capacity` later, when one may have been released.
        """

    def run_job(self) -> CallStatus | None:
        """Run the call and its terminal callback. Never raises.

        Returns:
            The final status, or None if the job must wait for a limit or a backoff. The job then holds no permit.
        """

    def finish_unstarted_call(self, error: ChatError | None) -> CallStatus:
        """Run the terminal callback of a call that has no worker, and return the final status. Never raises.

        The call ends with `error`. If `error` is None, it ends with the error for `cancellation.reason`.
        """

    def run_done_callbacks(self) -> None:
        """Run the functions that were passed to `handle.add_done_callback`."""

    def disable_buffer_limit(self) -> None:
        """Disable backpressure, so that the call can finish even if no consumer reads its `ChatStream`."""


@dataclass(frozen=True, slots=True)
class ExecutorStats:
    """A snapshot of the call counts of a `StreamAsyncExecutor` in the current process.

    Attributes:
        running: The number of calls that hold a worker slot.
        queued: The number of admitted calls that hold no worker slot, including those in a retry backoff.
        peak: The highest value that `running` has reached.
        completed: The total number of calls that succeeded.
        failed: The total number of calls that ended with an error.
        cancelled: The total number of calls that were cancelled.
        rejected: The total number of calls that were not admitted, and raised `BusyError`.
    """

    running: int = 0
    queued: int = 0
    peak: int = 0
    completed: int = 0
    failed: int = 0
    cancelled: int = 0
    rejected: int = 0


class Admission:
    """The queues and counters of one executor. Not thread-safe.

    An admitted job is in one of four states: queued, in backoff, running, or removed from the queue with its
    terminal callback still to run.
    """

    def __init__(self, max_workers: int, max_queue: int, max_per_tenant: int | None) -> None:
        self._max_workers = max_workers
        self._max_queue = max_queue
        self._max_per_tenant = max_per_tenant
        self._sequence_numbers = count()
        self.admitted_jobs: dict[Job, int] = {}
        """The sequence number of each admitted job, in order of admission."""
        self._running_jobs: set[Job] = set()
        self._jobs_in_backoff: set[Job] = set()
        self.task_count = 0
        """The number of worker slots that are held by tasks (hedged requests) instead of jobs."""
        self._queues: dict[object, WaitQueue[Job]] = {}
        self._running_count_by_tenant: Counter[object] = Counter()
        self._admitted_count_by_tenant: Counter[object] = Counter()
        self._tenant_by_handle: dict[object, object] = {}
        """The tenant of each admitted job that counts toward `max_per_tenant`."""
        self._stats_counts: Counter[str] = Counter()
        """The cumulative fields of `ExecutorStats`, by field name."""

    def admit_job(self, job: Job, on_capacity: Callable[[], object]) -> bool:
        """Mark `job` as running and return True, or queue it and return False.

        If a provider limit blocks `job`, the limiter calls `on_capacity` when a permit may be available.

        Raises:
            BusyError: The job cannot start now, and the queue or its tenant's share of the queue is full.
        """
        if self._counts_toward_tenant_limit(job):
            self._tenant_by_handle[job.handle] = job.tenant
        has_jobs_ahead = self._get_queue_key(job) in self._queues
        is_started = not has_jobs_ahead and self._try_start_job(job, on_capacity)
        if not is_started:
            rejection_reason = self._find_rejection_reason(job)
            if rejection_reason is not None:
                self._tenant_by_handle.pop(job.handle, None)
                self._stats_counts["rejected"] += 1
                raise BusyError(rejection_reason)
        self.admitted_jobs[job] = next(self._sequence_numbers)
        self._adjust_tenant_count(self._admitted_count_by_tenant, job, 1)
        if not is_started:
            self._enqueue_job(job)
        return is_started

    def start_queued_jobs(self, on_capacity: Callable[[], object]) -> list[Job]:
        """Mark the queued jobs that can start as running, oldest first, and return them.

        A queue that is blocked by a provider limit or a tenant limit does not block the other queues. The limiter of a
        blocked job calls `on_capacity` when a permit may be available.
        """
        started_jobs: list[Job] = []
        if not self.has_queued_jobs_and_capacity:
            return started_jobs
        queue_heads = [self._get_queue_head(queue) for queue in self._queues.values()]
        heapq.heapify(queue_heads)
        saturated_providers: set[object] = set()
        while queue_heads and self.has_capacity:
            _, job = heapq.heappop(queue_heads)
            if job.queue_key in saturated_providers or self._is_tenant_at_limit(job):
                continue
            if not self._try_start_job(job, on_capacity):
                saturated_providers.add(job.queue_key)
                continue
            self.dequeue_job(job)
            started_jobs.append(job)
            if queue := self._queues.get(self._get_queue_key(job)):
                heapq.heappush(queue_heads, self._get_queue_head(queue))
        return started_jobs

    def dequeue_job(self, job: Job) -> bool:
        """Remove `job` from its queue or from backoff, and return whether it was in either. `job` remains admitted."""
        if job in self._jobs_in_backoff:
            self._jobs_in_backoff.remove(job)
            return True
        queue_key = self._get_queue_key(job)
        queue = self._queues.get(queue_key)
        if queue is None or not queue.remove_waiter(job):
            return False
        if not queue:
            del self._queues[queue_key]
        return True

    def requeue_job(self, job: Job, now: float) -> bool:
        """Release the worker slot of `job`, reinsert `job` into its queue in order of admission, and return True.

        If `job.not_before` is after `now`, return False instead. The job then waits outside the queue, so that it does
        not block other jobs, until `end_backoff` is called.
        """
        self._release_slot(job)
        if job.not_before > now:
            self._jobs_in_backoff.add(job)
            return False
        self._enqueue_job(job)
        return True

    def end_backoff(self, job: Job) -> None:
        """Queue `job` if it is still in backoff."""
        if job in self._jobs_in_backoff:
            self._jobs_in_backoff.remove(job)
            self._enqueue_job(job)

    def finish_job(self, job: Job, status: CallStatus) -> None:
        """Remove `job` from the admitted jobs, release its worker slot, and count its final `status`."""
        self._release_slot(job)
        del self.admitted_jobs[job]
        self._adjust_tenant_count(self._admitted_count_by_tenant, job, -1)
        self._tenant_by_handle.pop(job.handle, None)
        self._stats_counts[status] += 1

    @property
    def has_queued_jobs_and_capacity(self) -> bool:
        return bool(self._queues) and self.has_capacity

    @property
    def has_capacity(self) -> bool:
        """Whether the running jobs and tasks hold fewer than `_max_workers` worker slots."""
        return len(self._running_jobs) + self.task_count < self._max_workers

    @property
    def running_count(self) -> int:
        return len(self._running_jobs)

    def get_stats(self) -> ExecutorStats:
        return ExecutorStats(
            running=self.running_count,
            queued=max(0, len(self.admitted_jobs) - self.running_count),
            **dict(self._stats_counts),
        )

    def _find_rejection_reason(self, job: Job) -> str | None:
        """Return the `BusyError` message for `job`, or None if `job` can be queued."""
        if len(self.admitted_jobs) >= self._max_workers + self._max_queue:
            return (
                f"The executor is full (max_workers={self._max_workers}, max_queue={self._max_queue}); "
                "retry later, or increase max_workers or max_queue"
            )
        if job.handle in self._tenant_by_handle:
            queued_count = self._admitted_count_by_tenant[job.tenant] - self._running_count_by_tenant[job.tenant]
            max_queued_per_tenant = (self._max_queue + 1) // 2
            if queued_count >= max_queued_per_tenant:
                return (
                    f"Per-tenant queue limit reached: {queued_count} calls are queued "
                    f"(half of max_queue={self._max_queue}; max_per_tenant={self._max_per_tenant})"
                )
        return None

    def _try_start_job(self, job: Job, on_capacity: Callable[[], object]) -> bool:
        if not self.has_capacity or self._is_tenant_at_limit(job) or not job.reserve_capacity(on_capacity):
            return False
        self._running_jobs.add(job)
        self._adjust_tenant_count(self._running_count_by_tenant, job, 1)
        self._stats_counts["peak"] = max(self._stats_counts["peak"], len(self._running_jobs))
        return True

    def _release_slot(self, job: Job) -> None:
        if job in self._running_jobs:
            self._running_jobs.remove(job)
            self._adjust_tenant_count(self._running_count_by_tenant, job, -1)

    def _enqueue_job(self, job: Job) -> None:
        self._queues.setdefault(self._get_queue_key(job), WaitQueue()).add_waiter(job, self.admitted_jobs[job])

    def _get_queue_key(self, job: Job) -> object:
        if self._max_per_tenant is None:
            return job.queue_key
        return job.queue_key, self._get_limited_tenant(job)

    def _get_queue_head(self, queue: WaitQueue[Job]) -> tuple[int, Job]:
        """Return the first job of `queue` as a heap entry: `(sequence_number, job)`."""
        job = next(iter(queue))
        return self.admitted_jobs[job], job

    def _is_tenant_at_limit(self, job: Job) -> bool:
        return self._running_count_by_tenant.get(self._get_limited_tenant(job), 0) == self._max_per_tenant

    def _get_limited_tenant(self, job: Job) -> object:
        """Return the tenant of `job`, or None if the job does not count toward `max_per_tenant`."""
        return self._tenant_by_handle.get(job.handle)

    def _counts_toward_tenant_limit(self, job: Job) -> bool:
        """Return whether `max_per_tenant` applies to `job`.

        A job is exempt inside a workflow that holds a slot of the same tenant, where waiting would deadlock.
        """
        if self._max_per_tenant is None or job.tenant is None:
            return False
        return all(self._tenant_by_handle.get(handle) != job.tenant for handle in job.handles)

    def _adjust_tenant_count(self, count_by_tenant: Counter[object], job: Job, increment: int) -> None:
        if job.handle in self._tenant_by_handle:
            count_by_tenant[job.tenant] += increment
            if count_by_tenant[job.tenant] == 0:
                del count_by_tenant[job.tenant]
