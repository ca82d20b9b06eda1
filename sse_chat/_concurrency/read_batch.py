"""Read batches, through which a consumer flushes its deltas once per read and applies backpressure without blocking."""

from collections.abc import Callable
from contextvars import Context, ContextVar

from .cancellation import CancellationToken

type WaitForCapacity = Callable[[CancellationToken], object]
"""A function that blocks until the consumer can accept more output, or until the given token is triggered."""
type FlushCallback = Callable[[], WaitForCapacity | None]
"""A non-blocking function that forwards the consumer's buffered output.

It returns a `WaitForCapacity` if the consumer's buffer is full, and otherwise None.
"""


class ReadBatch:
    """The callbacks to run after the current read of one attempt.

    Attributes:
        cancellation: The attempt's cancellation token.
        flush_callbacks: The callbacks queued during the current read. None unless a read is being delivered to a
            consumer that never blocks.
    """

    __slots__ = ("cancellation", "flush_callbacks")

    def __init__(self, cancellation: CancellationToken) -> None:
        self.cancellation = cancellation
        self.flush_callbacks: list[FlushCallback] | None = None


current_read_batch: ContextVar[ReadBatch | None] = ContextVar("sse_chat.read_batch", default=None)


def run_after_read(flush: FlushCallback) -> None:
    """Call `flush` after all deltas of the current read have been delivered.

    If no read is being batched, call `flush` immediately. That happens when the consumer is wrapped in a callback that
    may block, in which case this function also waits for capacity, and when the client is a test double.
    """
    batch = current_read_batch.get()
    if batch and batch.flush_callbacks is not None:
        batch.flush_callbacks.append(flush)
        return
    wait_for_capacity = flush()
    if wait_for_capacity and batch:
        wait_for_capacity(batch.cancellation)


def copy_context_variables(context: Context) -> None:
    """Set each variable of `context` in the current context.

    Callbacks that run on another thread use a copy of the call's context. The values that they set
    must be visible to later callbacks.
    """
    for variable, value in context.items():
        variable.set(value)
