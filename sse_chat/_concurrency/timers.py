"""The timer service: one thread for all deadlines and periodic work, which exits when no timer is pending."""

import heapq
import math
import time
from collections.abc import Callable
from contextlib import suppress

from .._types.exceptions import BusyError
from .auto_reset_event import AutoResetEvent
from .background_loop import BackgroundLoop
from .log import log
from .per_process import PerProcess

_MAX_WAIT_SECONDS = 0.5
"""The maximum interval at which the timer thread checks whether it can exit."""
_MAX_OBSOLETE_ENTRIES = 1024
"""The number of heap entries, beyond two per pending timer, at which the heap is rebuilt."""

type TimerCallback = Callable[[float], float | None]
"""A non-blocking function of the current monotonic time. It returns its next deadline if it must run again."""


class Timer:
    """A callback that `TimerService.call_at` has scheduled. Any thread may call its methods.

    Attributes:
        callback: The function to call, or None after `cancel`.
        deadline: The time on the monotonic clock at which `callback` is called.
        check_time: The time at which the timer thread next reads `deadline`. Never later than `deadline`, except that
            it is infinite after the timer has fired.
        fires_before_fork: See `TimerService.call_at`.
    """

    __slots__ = ("_service", "callback", "check_time", "deadline", "fires_before_fork")

    def __init__(
        self, service: TimerService, deadline: float, callback: TimerCallback, *, fires_before_fork: bool
    ) -> None:
        self._service = service
        self.callback: TimerCallback | None = callback
        self.deadline = deadline
        self.check_time = deadline
        self.fires_before_fork = fires_before_fork

    def set_deadline(self, deadline: float) -> None:
        """Move the timer to `deadline`. A timer that has already fired fires again, unless it was cancelled.

        Postponing a timer only stores `deadline`, so it is cheap enough to do for every token.
        """
        self.deadline = deadline
        if deadline < self.check_time:
            self.check_time = deadline
            with suppress(BusyError):  # the timer stays pending, and fires once the thread can start
                self._service.schedule_timer(self)

    def advance_deadline(self, deadline: float) -> None:
        """Make the timer fire at `deadline`, unless it is already due to fire earlier."""
        self.set_deadline(min(deadline, self.check_time))

    def cancel(self) -> None:
        """Cancel the timer permanently, and release `callback`. An invocation that has already begun continues."""
        self.callback = None
        self._service.remove_timer(self)


class TimerService:
    """A heap of timers, and the thread that fires them.

    Only the timer thread accesses the heap, so no lock is needed. Other threads add to `_changed_timers`.
    """

    def __init__(self) -> None:
        self._pending_timers: set[Timer] = set()
        self._changed_timers: set[Timer] = set()
        """The pending timers that are new or have an earlier deadline, and so need a new heap entry."""
        self._heap: list[tuple[float, int, Timer]] = []
        """Entries of `(check_time, id(timer), timer)`. An entry is obsolete if the timer's `check_time` differs."""
        self._next_wake_time = math.inf
        self._is_fork_imminent = False
        self._wakeup = AutoResetEvent()
        self._loop = BackgroundLoop("timers", self._fire_due_timers, self._prepare_for_fork)

    def call_at(self, deadline: float, callback: TimerCallback, *, fires_before_fork: bool = False) -> Timer:
        """Schedule `callback` to run on the timer thread at `deadline`, and return its `Timer`.

        Args:
            deadline: A time on the monotonic clock. May be infinite, for a timer whose deadline is set later.
            callback: The function to call. For periodic work, it returns its next deadline.
            fires_before_fork: Whether to call `callback` with an infinite time when the thread must exit before a
                fork. Set it for a timer that expires idle resources.

        Raises:
            BusyError: The timer thread is not running and cannot be started.
        """
        timer = Timer(self, deadline, callback, fires_before_fork=fires_before_fork)
        try:
            self.schedule_timer(timer)
        except BaseException:
            timer.cancel()
            raise
        return timer

    def schedule_timer(self, timer: Timer) -> None:
        """Make the timer thread read `timer.deadline` again. Raises BusyError if the thread cannot be started."""
        self._pending_timers.add(timer)
        self._changed_timers.add(timer)
        self._loop.ensure_running()
        if timer.check_time < self._next_wake_time:
            self._wakeup.set()

    def remove_timer(self, timer: Timer) -> None:
        self._pending_timers.discard(timer)
        self._changed_timers.discard(timer)

    def _prepare_for_fork(self, should_cancel: bool) -> None:
        self._is_fork_imminent = bool(self._pending_timers)
        self._wakeup.set()

    def _fire_due_timers(self) -> bool:
        """Fire the timers that are due, and wait for the next one. Return whether any timer is still pending."""
        self._next_wake_time = math.inf  # so that a timer that is scheduled meanwhile always sets `_wakeup`
        if self._is_fork_imminent:
            self._is_fork_imminent = False
            for timer in self._pending_timers.copy():
                if timer.fires_before_fork:
                    self._check_timer(timer, now=math.inf)
        heap = self._heap
        if len(heap) > 2 * len(self._pending_timers) + _MAX_OBSOLETE_ENTRIES:
            heap.clear()
            self._changed_timers.update(self._pending_timers)
        now = time.monotonic()
        for timer in self._changed_timers.copy():
            self._changed_timers.discard(timer)
            self._check_timer(timer, now)
        while heap and heap[0][0] <= now:
            check_time, _, timer = heapq.heappop(heap)
            if check_time == timer.check_time:
                self._check_timer(timer, now)
        self._next_wake_time = min(heap[0][0] if heap else math.inf, now + _MAX_WAIT_SECONDS)
        self._wakeup.wait(self._next_wake_time - time.monotonic())
        return bool(self._pending_timers)

    def _check_timer(self, timer: Timer, now: float) -> None:
        """Fire `timer` if its deadline has expired at `now`, and otherwise push a heap entry for the deadline."""
        # These two statements precede the read of `deadline`, so that a concurrent `set_deadline` is never missed.
        self._pending_timers.discard(timer)
        timer.check_time = math.inf
        deadline = timer.deadline
        callback = timer.callback
        if callback is None:
            return
        if deadline <= now:
            try:
                if (next_deadline := callback(now)) is not None:
                    timer.set_deadline(next_deadline)
            except Exception:
                log.exception("A timer callback raised an exception")
            return
        timer.check_time = deadline
        self._pending_timers.add(timer)
        if timer.callback is None:  # another thread has cancelled the timer meanwhile
            self._pending_timers.discard(timer)
        elif deadline < math.inf:
            heapq.heappush(self._heap, (deadline, id(timer), timer))


timer_service = PerProcess(TimerService)
