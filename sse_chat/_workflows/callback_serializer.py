"""`CallbackSerializer`, which runs a consumer's callbacks sequentially if a workflow function uses several threads."""

import threading
from collections import deque
from collections.abc import Callable

_MAX_QUEUED_CALLBACKS = 1024


class CallbackSerializer:
    """A serializer that runs callbacks one at a time, in order.

    `post_callback` queues its callback instead of waiting for a callback on another thread.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # held by the thread that is running a callback
        self._queued_callbacks: deque[Callable[[], object]] = deque()

    def run_callback[*Arguments, T](self, callback: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Call `callback` with `arguments` on the current thread after all earlier callbacks, and return its result."""
        with self._lock:
            if self._queued_callbacks:
                self._run_queued_callbacks()
            result = callback(*arguments)
        if self._queued_callbacks:
            self._drain_queue_if_idle()
        return result

    def post_callback(self, callback: Callable[[], object]) -> None:
        """Call `callback` immediately, or queue it if another thread holds `_lock`. That thread then calls it.

        An exception from `callback` propagates in the thread that calls it. This method waits for another thread only
        if `_MAX_QUEUED_CALLBACKS` (1024) callbacks are queued.
        """
        if len(self._queued_callbacks) >= _MAX_QUEUED_CALLBACKS:
            self.run_callback(callback)
            return
        self._queued_callbacks.append(callback)
        self._drain_queue_if_idle()

    def _drain_queue_if_idle(self) -> None:
        # Each thread checks the queue after releasing the lock, so a callback that was queued meanwhile is not missed.
        while self._queued_callbacks and self._lock.acquire(blocking=False):
            try:
                self._run_queued_callbacks()
            finally:
                self._lock.release()

    def _run_queued_callbacks(self) -> None:
        while self._queued_callbacks:
            callback = self._queued_callbacks.popleft()
            callback()
