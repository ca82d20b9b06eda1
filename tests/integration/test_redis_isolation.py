"""Tests of failure isolation in `RedisStore`, with oversized streams and Redis outages."""

import threading
from functools import partial

from hypothesis import given
from hypothesis import strategies as st

from sse_chat import NetworkError, Workflow, sse
from sse_chat.redis import RedisStore
from sse_chat.redis._cursor import Cursor, read_chunk
from sse_chat.testing import Reply, Wait
from sse_chat.wsgi import StreamHub

from ..support.browser import join_content, parse_events
from ..support.calls import TEST_TIMEOUT, wait_until
from ..support.hubs import HubPair, start_hub_stream


@given(st.lists(st.text().map(lambda text: text.replace("\n", "").encode())), st.integers(5, 64))
def test_read_chunk_with_arbitrary_events_returns_utf8_within_max_bytes(events, max_bytes):
    cursor = Cursor()
    text = ""
    while cursor.event_index < len(events):
        chunk, cursor = read_chunk(events, cursor, max_bytes)
        assert 0 < len(chunk) <= max_bytes
        text += chunk.decode()
    assert text.encode() == b"".join(event + b"\n" for event in events)
    assert cursor.stream_offset == len(text.encode())


def test_redis_store_with_large_event_splits_write_into_small_commands(redis_server):
    redis_server.client.config_set("client-query-buffer-limit", "1mb")
    text = "é😀" * 500_000
    resume_event = threading.Event()

    def write_text(run, request):
        resume_event.wait(TEST_TIMEOUT)
        run.write(text)

    hub = HubPair(partial(RedisStore, redis_server.url))
    stream_id = hub.start(Workflow(write_text), "hi")
    live_response = hub.relay(stream_id)
    resume_event.set()
    # Version 0.2.0 can read the events key only if its value ends with a newline.
    assert wait_until(lambda: redis_server.client.getrange(f"sse-chat:3:{stream_id}:events", -1, -1)) == b"\n"
    for response in (live_response, hub.relay(stream_id)):
        events = parse_events(response)
        assert [name for name, _ in events] == ["content", "done"]
        assert events[0][1]["text"] == text


def test_redis_store_with_stream_above_string_limit_fails_only_that_stream(redis_server, serve):
    redis_server.client.config_set("proto-max-bulk-len", "1mb")
    resume_event = threading.Event()
    hub = HubPair(partial(RedisStore, redis_server.url))
    small_stream_id, _ = start_hub_stream(hub, serve(Reply("a", Wait(resume_event), "b")))
    _, wait_for_large_outcome = start_hub_stream(hub, serve(Reply("x" * 600_000, "x" * 600_000, Wait(resume_event))))
    assert type(wait_for_large_outcome()[1]) is NetworkError
    resume_event.set()
    assert [name for name, _ in parse_events(hub.relay(small_stream_id))] == ["content", "content", "done"]


def test_stream_with_local_relay_during_redis_outage_completes(redis_server, serve):
    resume_event = threading.Event()
    server = serve(Reply("a", Wait(resume_event), "b"))
    hub = StreamHub(RedisStore(redis_server.url, lease=0.3, timeout=0.2))
    stream_id, wait_for_outcome = start_hub_stream(hub, server)
    events = sse.decode(hub.relay(stream_id))
    assert join_content([next(events)]) == "a"
    _, wait_for_unwatched_outcome = start_hub_stream(hub, server)
    redis_server.client.config_set("min-replicas-to-write", 1)
    assert type(wait_for_unwatched_outcome()[1]) is NetworkError
    resume_event.set()
    assert [event.event for event in events] == ["content", "done"]
    assert wait_for_outcome()[1] is None
    assert join_content(sse.decode(hub.relay(stream_id))) == "ab"
    redis_server.client.config_set("min-replicas-to-write", 0)
    wait_until(lambda: redis_server.client.hget(f"sse-chat:3:{stream_id}:info", "ended") == b"1")
    assert join_content(sse.decode(StreamHub(RedisStore(redis_server.url)).relay(stream_id))) == "ab"
