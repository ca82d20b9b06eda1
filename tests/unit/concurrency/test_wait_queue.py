"""Tests of `WaitQueue` and `wait_for_capacity`."""

import random
import time

from sse_chat._concurrency.cancellation import CancellationToken, build_deadline
from sse_chat._concurrency.wait_queue import WaitQueue, wait_for_capacity


def test_wait_queue_after_random_changes_is_ordered_by_arrival_time():
    generator = random.Random(1)
    wait_queue = WaitQueue()
    arrival_times = {}
    for _ in range(2000):
        waiter = generator.randrange(20)
        if generator.random() < 0.3:
            assert wait_queue.remove_waiter(waiter) is (arrival_times.pop(waiter, None) is not None)
        else:
            arrival_times[waiter] = generator.random()
            wait_queue.add_waiter(waiter, arrival_times[waiter])
        expected_order = sorted(arrival_times, key=arrival_times.get)
        assert list(wait_queue) == expected_order
        assert list(wait_queue.iter_older_waiters(0.5)) == [
            waiter for waiter in expected_order if arrival_times[waiter] < 0.5
        ]


def test_wait_for_capacity_without_capacity_ends_at_deadline():
    cancellation = CancellationToken()
    cancellation.set_deadline(build_deadline(time.monotonic(), 0.02, "queue"))
    assert not wait_for_capacity(lambda: False, cancellation, poll_interval=3600)
    assert cancellation.reason == "queue"
    cancellation.mark_finished()


def test_wait_for_capacity_on_wakeup_tries_again():
    cancellation = CancellationToken()
    results = [True, False]

    def try_acquire():
        cancellation.wakeup.set()
        return results.pop()

    assert wait_for_capacity(try_acquire, cancellation, poll_interval=3600)
    assert results == []
    cancellation.mark_finished()
