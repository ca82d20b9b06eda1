"""Helpers for tests of StreamHub."""

import queue
from functools import partial

from sse_chat.wsgi import StreamHub

from .calls import TEST_TIMEOUT


class HubPair:
    """A facade over two StreamHub instances that simulate two processes, each with a store from `create_store()`.

    `start` uses the local hub. The other methods use the remote hub, which has a separate store instance.
    """

    def __init__(self, create_store, **hub_options):
        local_hub = StreamHub(create_store(), **hub_options)
        remote_hub = StreamHub(create_store(), **hub_options)
        self.start = local_hub.start
        self.start_on_remote_hub = remote_hub.start
        self.relay = remote_hub.relay
        self.cancel = remote_hub.cancel
        self.find = remote_hub.find


def start_hub_stream(hub, server, **options):
    """Start a stream from `server` on `hub` with `options`, and return the stream id and a wait function.

    The function blocks for up to `TEST_TIMEOUT` seconds, and returns the `(result, error)` arguments of `on_end`.
    """
    outcomes = queue.SimpleQueue()
    stream_id = hub.start(server.provider(), "hi", on_end=lambda *outcome: outcomes.put(outcome), **options)
    return stream_id, partial(outcomes.get, timeout=TEST_TIMEOUT)
