"""Cancellation tokens and deadlines.

An expired deadline is a cancellation with a different `reason`, so both use one code path.
"""

import math
import os
import time
from collections.abc import Callable

from .auto_reset_event import AutoResetEvent
from .locks import create_lock
from .timers import Timer, timer_service

CANCEL = "cancel"
"""The `CancellationToken.reason` of an explicit cancellation. Every other reason names a deadline."""

type Deadline = tuple[float, str]
"""A pair of an expiry time on the monotonic clock and the `CancellationToken.reason` to set at that time."""
NO_DEADLINE: Deadline = (math.inf, "")


def build_deadline(start_time: float, timeout: float | None, reason: str) -> Deadline:
    """Return a `Deadline` that expires `timeout` seconds after `start_time`, or `NO_DEADLINE` if `timeout` is None.

    `start_time` is on the monotonic clock. `reason` becomes the token's `reason` when the deadline expires.
    """
    return NO_DEADLINE if timeout is None else (start_time + timeout, reason)


class CancellationToken:
    """A token through which any thread can interrupt a call's blocking operation. The blocked thread then cleans up.

    Each call has a token. Each of its attempts has a child token, whose deadlines end only that attempt. Socket
    timeouts cannot serve as deadlines, because heartbeats and slowly sent headers reset them.

    Attributes:
        reason: None until the token is triggered, and then `CANCEL` or the reason of the deadline that expired.
        is_shutdown: Whether the first cancellation came from a process, client or executor that is shutting down.
        wakeup: An event that is set when the token is triggered. Every wait that is not on a socket uses it.
    """

    __slots__ = (
        "_children",
        "_deadline",
        "_interrupt",
        "_is_finished",
        "_lock",
        "_parent_group",
        "_pid",
        "_timer",
        "is_shutdown",
        "reason",
        "wakeup",
    )

    def __init__(self, parent_group: set[CancellationToken] | None = None) -> None:
        """Create a token that is a member of `parent_group` until `mark_finished` is called."""
        self.reason: str | None = None
        self.is_shutdown = False
        self.wakeup = AutoResetEvent()
        self._lock = create_lock()  # guards reason, _is_finished, _interrupt and the creation of _timer
        self._interrupt: Callable[[], object] | None = None
        self._is_finished = False
        self._deadline = NO_DEADLINE
        self._pid = os.getpid()
        self._timer: Timer | None = None
        self._children: set[CancellationToken] = set()
        self._parent_group = set() if parent_group is None else parent_group
        self._parent_group.add(self)

    def create_child(self) -> CancellationToken:
        """Return a child token that is triggered with this token. The caller must call `mark_finished` on the child."""
        child = CancellationToken(self._children)
        if self.reason:
            child.trigger_cancellation(self.reason)
        return child

    def cancel(self, *, is_shutdown: bool = False) -> bool:
        """Trigger the token with `CANCEL`, and return whether the call's final status is, or will be, "cancelled".

        `is_shutdown` is whether a shutdown caused the cancellation. The first cancellation stores it in
        `self.is_shutdown`.
        """
        if os.getpid() != self._pid:  # a forked child shares the parent's socket, and must not shut it down
            return False
        with self._lock:
            if self.reason != CANCEL:
                self.is_shutdown = is_shutdown
            self.trigger_cancellation(CANCEL)
        return self.reason == CANCEL

    def trigger_cancellation(self, reason: str) -> None:
        """Store `reason`, interrupt the current blocking operation, and trigger the child tokens with `reason`.

        Only the first reason takes effect, except that `CANCEL` replaces the reason of a deadline.
        """
        with self._lock:
            if self._is_finished or self.reason == CANCEL:
                return
            if self.reason and reason != CANCEL:
                return
            self.reason = reason
            if self._interrupt:
                self._interrupt()
            for child in self._children.copy():
                child.trigger_cancellation(reason)
            self.wakeup.set()

    def attach_interrupt(self, interrupt: Callable[[], object]) -> None:
        """Register `interrupt` as the function that interrupts the current blocking operation on cancellation.

        `interrupt` must not block. It is called immediately if the token has already been triggered.
        """
        with self._lock:
            self._interrupt = interrupt
            if self.reason:
                interrupt()

    def detach_interrupt(self) -> None:
        """Remove the interrupt function. Once this returns, that function is not running and will not be called."""
        with self._lock:
            self._interrupt = None

    def set_deadline(self, deadline: Deadline) -> None:
        """Replace the token's deadline with `deadline`, which has no effect until `enforce_deadline` is called."""
        self._deadline = deadline
        if timer := self._timer:
            timer.set_deadline(deadline[0])

    def enforce_deadline(self) -> None:
        """Start a timer that triggers the token when its deadline expires, unless the token already has one.

        The timer also applies to any deadline that `set_deadline` sets later.

        Raises:
            BusyError: The timer thread is not running and cannot be started.
        """
        if self._timer is not None or self._is_finished:
            return
        # The timer is scheduled without `_lock`. A signal handler may cancel this token while its thread holds the
        # lock of the timer thread's loop, so acquiring the two locks in the opposite order could deadlock.
        timer = timer_service.get().call_at(math.inf, self._check_deadline)
        with self._lock:
            is_timer_needed = self._timer is None and not self._is_finished
            if is_timer_needed:
                self._timer = timer
        if is_timer_needed:
            timer.advance_deadline(self._deadline[0])
        else:
            timer.cancel()

    def get_remaining_time(self) -> float:
        """Return the seconds until the deadline: negative after it has expired, and infinite if there is none."""
        return self._deadline[0] - time.monotonic()

    def mark_finished(self) -> bool:
        """Mark the token as finished, and return whether `reason` is `CANCEL`.

        Later cancellations and deadlines are ignored, so `reason` no longer changes.
        """
        with self._lock:
            self._is_finished = True
            self._interrupt = None
        self._parent_group.discard(self)
        if self._timer:
            self._timer.cancel()
        return self.reason == CANCEL

    def sleep(self, seconds: float) -> None:
        """Block for `seconds`, or until the token is triggered."""
        wake_time = time.monotonic() + seconds
        while not self.reason and (remaining_time := wake_time - time.monotonic()) > 0:
            self.wakeup.wait(remaining_time)

    def _check_deadline(self, now: float) -> None:
        """Trigger the token if its deadline has expired at `now`. Another thread may have just postponed it."""
        expires_at, reason = self._deadline
        if expires_at <= now:
            self.trigger_cancellation(reason)
        elif self._timer:
            self._timer.advance_deadline(expires_at)


class CancellationGroup(set[CancellationToken]):
    """A set of tokens that are cancelled together, including any that join after the cancellation.

    No lock is needed: adding a token precedes reading `is_cancelled`, and setting it precedes reading the tokens.
    """

    is_cancelled = False

    def add_token(self, cancellation: CancellationToken) -> None:
        """Add `cancellation` to the group, and cancel it if the group has already been cancelled."""
        self.add(cancellation)
        if self.is_cancelled:
            cancellation.cancel()

    def cancel_all_tokens(self, *, is_shutdown: bool = False) -> None:
        self.is_cancelled = True
        for cancellation in list(self):
            cancellation.cancel(is_shutdown=is_shutdown)
