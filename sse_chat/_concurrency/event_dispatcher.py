"""Dispatch of socket readiness events, with a thread pool fallback for when another thread is CPU-bound.

With a CPU-bound thread in the process, each system call releases the GIL and then waits 5 ms to reacquire it. A single
thread would wait that long for each token, whereas the waits of several threads overlap.
"""

import queue
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from .worker_pool import WorkerPool

_SLOW_EVENT_SECONDS = 0.003
"""The handler duration in seconds above which an event counts as slow, because it has probably waited for the GIL."""
_MIN_SLOW_EVENT_COUNT = 6
_MIN_SLOW_TIME_FRACTION = 0.8
"""The fraction of a dispatch's duration that slow events must exceed to indicate GIL starvation.

At least `_MIN_SLOW_EVENT_COUNT` (6) events must also be slow.
"""
_STARVATION_SECONDS = 2.0
"""Seconds for which the pool is used after starvation is detected, and for which the idle pool is then retained."""
_MAX_POOL_THREADS = 48


class ReadyEventDispatcher:
    """A dispatcher that handles events on the calling thread, or on a pool while that thread is starved of the GIL.

    Only one thread may dispatch events.

    Attributes:
        starved_until: The time on the monotonic clock until which events are dispatched to the pool.
        registration_change_count: The number of socket registrations and removals, which the owner increments. A
            burst of those also contends for the GIL, and more threads would make that worse, so each change raises
            the number of slow events that indicates starvation by one.
    """

    def __init__(self, thread_name_prefix: str, on_starved: Callable[[], object] | None = None) -> None:
        self._on_starved = on_starved
        self._pool = WorkerPool(_MAX_POOL_THREADS, thread_name_prefix)
        self.starved_until = 0.0
        self.registration_change_count = 0

    def dispatch_events[T](self, handle_event: Callable[[T], object], events: Iterable[T]) -> None:
        """Call `handle_event`, which must not raise, for each of `events`. Block until all calls have returned."""
        remaining_events = iter(events)
        started_at = time.monotonic()
        if started_at < self.starved_until or self._dispatch_until_starved(handle_event, remaining_events, started_at):
            self._dispatch_to_pool(handle_event, remaining_events)
        elif started_at > self.starved_until + _STARVATION_SECONDS:
            self.close()

    def close(self) -> None:
        """Stop the pool's threads without waiting for them. A later dispatch starts new ones if it needs them."""
        self._pool.shut_down_executor()

    def _dispatch_until_starved[T](
        self, handle_event: Callable[[T], object], events: Iterator[T], started_at: float
    ) -> bool:
        """Call `handle_event` for each of `events` on the current thread, and return whether GIL starvation occurred.

        `started_at` is the monotonic time at which the dispatch began. When starvation is detected, this method returns
        without consuming the remaining `events`.
        """
        monotonic = time.monotonic  # a local variable, because the loop runs once per token
        now = started_at
        slow_event_count = 0
        slow_seconds = 0.0
        initial_change_count = self.registration_change_count
        for event in events:
            handle_event(event)
            event_started_at = now
            now = monotonic()
            if now - event_started_at > _SLOW_EVENT_SECONDS:
                slow_event_count += 1
                slow_seconds += now - event_started_at
                min_slow_event_count = _MIN_SLOW_EVENT_COUNT
                # Just after starvation, the changes are delegated reads that return from their workers.
                if now > self.starved_until + _STARVATION_SECONDS:
                    min_slow_event_count += self.registration_change_count - initial_change_count
                is_mostly_slow = slow_seconds > _MIN_SLOW_TIME_FRACTION * (now - started_at)
                if slow_event_count >= min_slow_event_count and is_mostly_slow:
                    self.starved_until = now + _STARVATION_SECONDS
                    if self._on_starved is not None:
                        self._on_starved()
                    return True
        return False

    def _dispatch_to_pool[T](self, handle_event: Callable[[T], object], events: Iterator[T]) -> None:
        """Call `handle_event` for each of `events`, on the current thread and up to `_MAX_POOL_THREADS` (48) others."""
        pending_events = list(events)
        finished_tasks: queue.SimpleQueue[None] = queue.SimpleQueue()

        def handle_pending_events() -> None:
            with suppress(IndexError):  # `pop` is atomic, whereas a test for emptiness would race with other threads
                while True:
                    handle_event(pending_events.pop())
            finished_tasks.put(None)

        task_count = 1  # the current thread's
        while pending_events and task_count <= _MAX_POOL_THREADS:
            if self._pool.submit_task(handle_pending_events) is not None:
                break
            task_count += 1
        handle_pending_events()
        for _ in range(task_count):
            finished_tasks.get()
