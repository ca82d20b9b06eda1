"""First-in, first-out waiting for capacity: a worker slot, a concurrency limit or a rate limit."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import takewhile

from .cancellation import CancellationToken

POLL_INTERVAL = 0.05
"""Seconds between two polls by a waiting call. Other processes cannot wake it when they release a shared limit."""


class WaitQueue[Waiter]:
    """Waiters in order of arrival, oldest first. Not thread-safe: the owner of the capacity guards it with its lock.

    A waiter that has a thread blocks in `wait_for_capacity`. A job in the executor's queue has none.
    """

    def __init__(self) -> None:
        self._arrival_times: OrderedDict[Waiter, float] = OrderedDict()

    def add_waiter(self, waiter: Waiter, arrival_time: float) -> None:
        """Insert `waiter` at the position of `arrival_time`, so that a waiter that returns regains its position."""
        arrival_times = self._arrival_times
        if arrival_times.get(waiter) == arrival_time:
            return
        arrival_times.pop(waiter, None)
        is_newest = not arrival_times or arrival_times[next(reversed(arrival_times))] <= arrival_time
        older_waiters = [] if is_newest else list(self.iter_older_waiters(arrival_time))
        arrival_times[waiter] = arrival_time
        if not is_newest:
            for front_waiter in reversed([*older_waiters, waiter]):
                arrival_times.move_to_end(front_waiter, last=False)

    def remove_waiter(self, waiter: Waiter) -> bool:
        """Remove `waiter`, and return whether it was in the queue."""
        return self._arrival_times.pop(waiter, None) is not None

    def iter_older_waiters(self, arrival_time: float) -> Iterator[Waiter]:
        """Yield the waiters that arrived before `arrival_time`, oldest first."""
        return takewhile(lambda waiter: self._arrival_times[waiter] < arrival_time, self._arrival_times)

    def __iter__(self) -> Iterator[Waiter]:
        return iter(self._arrival_times)

    def __len__(self) -> int:
        return len(self._arrival_times)

    def __contains__(self, waiter: object) -> bool:
        return waiter in self._arrival_times


def wait_for_capacity(
    try_acquire: Callable[[], bool], cancellation: CancellationToken, poll_interval: float = POLL_INTERVAL
) -> bool:
    """Call `try_acquire` until it returns True, and return True; or return False once `cancellation` is triggered.

    `try_acquire` is called again when `cancellation.wakeup` is set, and at least every `poll_interval` seconds. The
    deadline of `cancellation` limits the wait.

    Raises:
        BusyError: The timer thread, which enforces the deadline, cannot be started.
    """
    while not cancellation.reason:
        if try_acquire():
            return True
        cancellation.enforce_deadline()
        cancellation.wakeup.wait(poll_interval)
    return False
