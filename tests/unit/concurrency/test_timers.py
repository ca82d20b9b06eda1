"""Tests of `TimerService`."""

import math
import queue
import threading
import time
import weakref

from sse_chat._concurrency.timers import TimerService

from ...support.calls import TEST_TIMEOUT, wait_until


def wait_for_timer(service, deadline):
    """Block until `service` has fired every timer whose deadline is before `deadline`."""
    has_fired = threading.Event()
    service.call_at(deadline, lambda now: has_fired.set())
    assert has_fired.wait(TEST_TIMEOUT)


def test_call_at_with_unordered_deadlines_fires_in_order_and_never_early():
    service = TimerService()
    start_time = time.monotonic() + 0.2
    firings = []
    for offset in (0.03, 0.01, 0.02):
        service.call_at(start_time + offset, lambda now, offset=offset: firings.append((offset, now)))
    wait_for_timer(service, start_time + 0.04)
    assert [offset for offset, _ in firings] == [0.01, 0.02, 0.03]
    assert all(now >= start_time + offset for offset, now in firings)


def test_set_deadline_postpones_advances_and_rearms_timer():
    service = TimerService()
    firing_times = queue.SimpleQueue()
    timer = service.call_at(time.monotonic() + 0.2, firing_times.put)
    timer.set_deadline(math.inf)
    wait_for_timer(service, time.monotonic() + 0.25)
    assert firing_times.empty()
    for _ in range(2):
        deadline = time.monotonic() + 0.01
        timer.set_deadline(deadline)
        assert firing_times.get(timeout=TEST_TIMEOUT) >= deadline


def test_callback_that_returns_deadline_repeats_until_it_returns_none():
    firing_times = []

    def record_firing(now):
        firing_times.append(now)
        return now + 0.001 if len(firing_times) < 3 else None

    service = TimerService()
    service.call_at(0, record_firing)
    wait_until(lambda: len(firing_times) == 3)
    wait_for_timer(service, time.monotonic() + 0.02)
    assert len(firing_times) == 3


def test_cancel_releases_callback_and_lets_thread_exit():
    class Callback:
        def __call__(self, now):
            raise AssertionError

    service = TimerService()
    timer_threads = []
    callback = Callback()
    reference = weakref.ref(callback)
    timer = service.call_at(time.monotonic() + 3600, callback)
    service.call_at(0, lambda now: timer_threads.append(threading.current_thread()))
    wait_until(lambda: timer_threads)
    del callback
    timer.cancel()
    timer.set_deadline(0)
    wait_until(lambda: reference() is None and not timer_threads[0].is_alive())


def test_callback_that_raises_is_logged_and_does_not_affect_other_timers(caplog):
    service = TimerService()
    service.call_at(0, lambda now: 1 / 0)
    wait_for_timer(service, time.monotonic() + 0.05)
    assert "A timer callback raised an exception" in caplog.text
