"""Tests of StreamHub with MemoryStore, MachineStore and RedisStore."""

import gc
import json
import secrets
import threading
import weakref
from functools import partial
from unittest.mock import ANY

import pytest

from sse_chat import BusyError, ConfigError, ProtocolError, StreamCancelled, TruncatedError, UnknownStreamError, sse
from sse_chat.redis import RedisStore
from sse_chat.testing import Cut, Raw, Reply, Stall, Wait
from sse_chat.wsgi import MachineStore, MemoryStore, StreamHub

from ...support.browser import iter_validated_body, join_content, parse_events
from ...support.calls import TEST_TIMEOUT, RecordingCallback, capture_result, encode_chunk, wait_until
from ...support.hubs import HubPair, start_hub_stream
from ...support.programs import run_python


@pytest.fixture(params=["memory", "machine", "machine_hub_pair", "redis", "redis_hub_pair"])
def hub_factory(request):
    """Return a factory for the StreamHub or HubPair that `request.param` selects. It takes StreamHub options."""
    if request.param == "machine_hub_pair":
        return partial(HubPair, partial(MachineStore, secrets.token_hex()))
    if request.param == "redis_hub_pair":
        return partial(HubPair, partial(RedisStore, request.getfixturevalue("redis_server").url))
    if request.param == "redis":
        return partial(StreamHub, RedisStore(request.getfixturevalue("redis_server").url))
    return partial(StreamHub, MemoryStore() if request.param == "memory" else None)


def raise_zero_division_error(result, error):
    raise ZeroDivisionError("on_end failed")


def test_relay_with_last_event_id_resumes_without_gaps_or_duplicates(hub_factory, serve):
    hub = hub_factory()
    stream_id, wait_for_outcome = start_hub_stream(hub, serve(Reply(*"abcdefgh")))
    all_events = list(sse.decode(hub.relay(stream_id)))
    assert [event.id for event in all_events] == list("123456789")
    assert all_events[0].retry
    assert all_events[-1].event == "done"
    result, _ = wait_for_outcome()
    assert join_content(all_events) == result.content == "abcdefgh"

    for received_count in range(1, 9):
        resumed_events = list(sse.decode(hub.relay(stream_id, last_event_id=str(received_count))))
        assert resumed_events == all_events[received_count:]
    assert list(sse.decode(hub.relay(stream_id, last_event_id="invalid"))) == all_events

    empty_response = hub.relay(stream_id, last_event_id="9")
    assert empty_response.status_code == 204
    assert list(empty_response) == []
    assert list(iter_validated_body(hub.relay(stream_id, last_event_id="9"))) == []


def test_relay_on_close_does_not_affect_other_relays(hub_factory, serve):
    hub = hub_factory()
    resume_event = threading.Event()
    stream_id, _ = start_hub_stream(hub, serve(Reply("a", Wait(resume_event), "b")))
    relays = [hub.relay(stream_id) for _ in range(3)]
    event_iterators = [sse.decode(relay) for relay in relays]
    assert [join_content([next(events)]) for events in event_iterators] == ["a"] * 3
    relays[0].close()
    resume_event.set()
    assert [join_content(events) for events in event_iterators[1:]] == ["b", "b"]


def test_hub_with_mismatched_stream_identity_raises_unknown_stream_error(hub_factory, serve):
    hub = hub_factory()
    server = serve(Reply("a", Stall()))
    stream_id, wait_for_outcome = start_hub_stream(hub, server, owner=7)
    invalid_arguments = [(stream_id, 8), (stream_id, None), (stream_id[:-1], 7), ("*\n", 7), (None, 7)]
    error_messages = set()
    for hub_method in (hub.relay, hub.cancel):
        for requested_id, owner in invalid_arguments:
            with pytest.raises(UnknownStreamError) as raised:
                hub_method(requested_id, owner=owner)
            error_messages.add(str(raised.value))
    assert len(error_messages) == 1
    assert len(stream_id) >= 32

    events = sse.decode(hub.relay(stream_id, owner="7"))
    assert next(events).event == "content"
    assert hub.cancel(stream_id, owner=7)
    assert [(event.event, json.loads(event.data)["reason"]) for event in events] == [("cancelled", "stop")]
    assert server.requests[0].client_left.wait(TEST_TIMEOUT)
    result, error = wait_for_outcome()
    assert result.content == "a"
    assert error.reason == "stop"
    assert not hub.cancel(stream_id, owner=7)


def test_hub_on_stream_error_passes_error_to_on_end_and_relays_original_error(hub_factory, serve):
    hub = hub_factory()
    server = serve(Reply("a", Cut()))
    _, wait_for_outcome = start_hub_stream(hub, server)
    result, error = wait_for_outcome()
    assert result.content == "a"
    assert type(error) is TruncatedError

    stream_id = hub.start(server.provider(), "hi", on_end=raise_zero_division_error)
    assert parse_events(hub.relay(stream_id))[-1] == ("error", {"kind": "TruncatedError", "usage": ANY})


@pytest.mark.parametrize("is_cancelled", [False, True], ids=["completed", "cancelled"])
def test_hub_with_failing_on_end_relays_callback_error(hub_factory, serve, caplog, is_cancelled):
    hub = hub_factory()
    reply = Reply("a", Stall()) if is_cancelled else Reply("a")
    stream_id = hub.start(serve(reply).provider(), "hi", on_end=raise_zero_division_error)
    if is_cancelled:
        assert hub.cancel(stream_id)
    event_name, payload = parse_events(hub.relay(stream_id))[-1]
    payload.pop("usage", None)  # absent if the stream was cancelled before the request was sent
    assert event_name == "error"
    assert payload == {"kind": "CallbackError"}
    wait_until(lambda: "ZeroDivisionError" in caplog.text)


def test_relay_with_large_text_and_special_characters_preserves_content(hub_factory, serve):
    hub = hub_factory()
    resume_event = threading.Event()
    deltas = ["a", "é\r\n\u2028\0/\\" * 100_000, "done {}", *"😀" * 9000]
    stream_id, _ = start_hub_stream(hub, serve(Reply(deltas[0], Wait(resume_event), *deltas[1:])))
    live_events = sse.decode(hub.relay(stream_id))
    first_event = next(live_events)
    resume_event.set()
    expected = "".join(deltas)
    assert join_content([first_event, *live_events]) == expected
    assert join_content(sse.decode(hub.relay(stream_id))) == expected


def test_relay_with_out_of_range_last_event_id_sends_no_partial_stream(hub_factory, serve):
    hub = hub_factory()
    stream_id, _ = start_hub_stream(hub, serve("a"))
    all_events = parse_events(hub.relay(stream_id))
    error_events = [("error", {"kind": "UnknownStreamError"})]
    assert parse_events(hub.relay(stream_id, last_event_id=99)) in (all_events, error_events)


def test_hub_after_stream_end_releases_objects_referenced_by_on_end(serve):
    hub = StreamHub()
    request = RecordingCallback()
    stream_id = hub.start(serve("a").provider(), "hi", on_end=lambda result, error, request=request: None)
    request_reference = weakref.ref(request)
    del request

    def is_request_collected():
        gc.collect()
        return request_reference() is None

    assert parse_events(hub.relay(stream_id))[-1][0] == "done"
    wait_until(is_request_collected)


def test_hub_after_grace_timeout_cancels_only_unwatched_streams(hub_factory, serve):
    hub = hub_factory(grace=0.5, heartbeat=0.05)
    server = serve(Reply(Stall()))
    watched_id, wait_for_watched_outcome = start_hub_stream(hub, server)
    relay = hub.relay(watched_id)
    chunks = iter(relay)
    unwatched_errors = []
    hub.start(server.provider(), "hi", on_end=lambda result, error: unwatched_errors.append(error))
    while not unwatched_errors:
        assert b"event:" not in next(chunks)
    assert unwatched_errors[0].reason == "unwatched"
    assert all(b"event:" not in next(chunks) for _ in range(10))

    relay.close()
    _, error = wait_for_watched_outcome()
    assert type(error) is StreamCancelled


def test_hub_after_retention_period_removes_finished_stream(hub_factory, serve):
    hub = hub_factory(retention=0.1)
    stream_id, wait_for_outcome = start_hub_stream(hub, serve("a"))
    wait_for_outcome()
    error = wait_until(lambda: capture_result(lambda: hub.relay(stream_id))[1])
    assert type(error) is UnknownStreamError


def test_hub_at_max_relays_rejects_relay_but_allows_cancel(hub_factory, serve):
    hub = hub_factory(max_relays=2)
    stream_id, _ = start_hub_stream(hub, serve(Reply(Stall())))
    with pytest.raises(UnknownStreamError):
        hub.relay("0")
    relays = [hub.relay(stream_id), hub.relay(stream_id)]
    with pytest.raises(BusyError, match="max_relays"):
        hub.relay(stream_id)
    assert hub.cancel(stream_id)

    # Both closing and garbage collection must release a relay's permit.
    relays[0].close()
    del relays[1]
    new_relays = [hub.relay(stream_id), hub.relay(stream_id)]
    assert [parse_events(relay)[0][0] for relay in new_relays] == ["cancelled"] * 2


def test_hub_with_stream_above_max_stream_bytes_fails_with_protocol_error(hub_factory, serve):
    hub = hub_factory(max_stream_bytes=100_000)
    stream_id, wait_for_outcome = start_hub_stream(hub, serve(Reply(Raw(encode_chunk("x" * 100), times=10**6))))
    events = list(sse.decode(hub.relay(stream_id)))
    result, error = wait_for_outcome()
    assert type(error) is ProtocolError
    assert events[-1].event == "error"
    assert join_content(events) == result.content


def test_hub_start_with_empty_prompt_raises_config_error(hub_factory, serve):
    with pytest.raises(ConfigError, match="empty"):
        hub_factory().start(serve().provider(), "")


def test_memory_store_above_max_bytes_evicts_streams(serve):
    hub = StreamHub(MemoryStore(max_bytes=26_000))
    server = serve("x" * 10_000)
    stream_ids = [start_hub_stream(hub, server)[0] for _ in range(6)]

    def count_available_streams():
        errors = [capture_result(partial(hub.relay, stream_id))[1] for stream_id in stream_ids]
        return errors.count(None)

    wait_until(lambda: count_available_streams() == 2)


def test_hub_with_stream_id_from_other_process_raises_unknown_stream_error_naming_redis_store(serve):
    script = """
        import sys
        from sse_chat import providers, wsgi
        print(wsgi.StreamHub().start(providers.OpenAICompatible("m", base_url=sys.argv[1]), "hi"))
    """
    stream_id = run_python(script, serve().url)
    for hub in (StreamHub(), StreamHub(MemoryStore())):
        with pytest.raises(UnknownStreamError, match=r"another process.*RedisStore"):
            hub.cancel(stream_id)


def test_hub_find_with_key_and_owner_returns_newest_running_stream(hub_factory, serve):
    hub = hub_factory()
    provider = serve(Reply(Stall())).provider()
    with pytest.raises(ConfigError):
        hub.start(provider, "", owner=7, key="chat")
    assert hub.find("chat", owner=7) is None

    start_older_stream = hub.start_on_remote_hub if isinstance(hub, HubPair) else hub.start
    older_id = start_older_stream(provider, "hi", owner=7, key="chat")
    newer_id = hub.start(provider, "hi", owner=7, key="chat")
    assert hub.find("chat", owner=8) is None
    assert hub.find("chat", owner=None) is None
    assert hub.find("other", owner=7) is None

    for stream_id in (newer_id, older_id):
        assert hub.find("chat", owner="7") == stream_id
        assert hub.cancel(stream_id, owner=7)
        wait_until(lambda cancelled_id=stream_id: hub.find("chat", owner=7) != cancelled_id)
    assert hub.find("chat", owner=7) is None
