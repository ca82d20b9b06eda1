"""Tests of `RedisStore` and `RedisLimit` across processes, and during worker and Redis failures."""

import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import pytest
import redis

from sse_chat import NetworkError, Timeouts, UnknownStreamError, sse
from sse_chat.redis import RedisLimit, RedisStore
from sse_chat.testing import Reply, Stall, Wait
from sse_chat.wsgi import StreamHub

from ..support.browser import join_content, parse_events
from ..support.calls import TEST_TIMEOUT, capture_result, run_stream, wait_until
from ..support.hubs import HubPair, start_hub_stream
from ..support.network import Proxy, find_free_port
from ..support.programs import RedisServer, find_program, posix_only, run_server_process

PTTL_WITHOUT_EXPIRY = -1
WORKER_SCRIPT = """
import sys
from sse_chat import providers, redis, wsgi
redis_url, base_url = sys.argv[1:]
limit = redis.RedisLimit(redis_url, "m", 1, lease=1)
provider = providers.OpenAICompatible("m", base_url=base_url, max_concurrency=limit)
print(wsgi.StreamHub(redis.RedisStore(redis_url, lease=1), drain=0).start(provider, "hi"), flush=True)
sys.stdin.read()
"""


@dataclass
class PausedStream:
    """A stream for which `events` has yielded "abc". The upstream sends "def" after `resume_event` is set."""

    hub: HubPair
    stream_id: str
    events: Iterator
    resume_event: threading.Event


def start_paused_stream(create_store, serve):
    """Start a stream on a HubPair built with `create_store`, read "abc" from a relay, and return a PausedStream.

    `serve` starts the upstream FakeServer.
    """
    hub = HubPair(create_store)
    resume_event = threading.Event()
    stream_id, _ = start_hub_stream(hub, serve(Reply(*"abc", Wait(resume_event), *"def", interval=0.01)))
    events = sse.decode(hub.relay(stream_id))
    assert join_content(next(events) for _ in range(3)) == "abc"
    return PausedStream(hub, stream_id, events, resume_event)


def assert_stream_completes(stream):
    """Resume `stream`, and assert that its open relay receives "def" and that a new relay receives "abcdef"."""
    stream.resume_event.set()
    remaining_events = list(stream.events)
    assert join_content(remaining_events) == "def"
    assert remaining_events[-1].event == "done"
    assert join_content(sse.decode(stream.hub.relay(stream.stream_id))) == "abcdef"


@contextmanager
def run_worker_process(redis_server, server):
    """Run `WORKER_SCRIPT` against `redis_server` and `server`, and yield the process and the id of its stream.

    The process exits when stdin is closed.
    """
    command = [sys.executable, "-c", WORKER_SCRIPT, redis_server.url, server.url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process, process.stdout.readline().strip()


def assert_all_keys_have_ttl(redis_server):
    ttls = [redis_server.client.pttl(key) for key in redis_server.client.scan_iter()]
    assert ttls
    assert PTTL_WITHOUT_EXPIRY not in ttls


def test_cancel_from_other_process_stops_idle_stream(redis_server, serve):
    server = serve(Reply(Stall()))
    hub = StreamHub(RedisStore(redis_server.url))
    with run_worker_process(redis_server, server) as (_, stream_id):
        request = server.wait_for_request()
        assert_all_keys_have_ttl(redis_server)
        assert hub.cancel(stream_id)
        assert request.client_left.wait(TEST_TIMEOUT)
        assert [name for name, _ in parse_events(hub.relay(stream_id))] == ["cancelled"]


@pytest.mark.parametrize(
    ("stop_process", "expected_event"),
    [(subprocess.Popen.kill, "error"), (subprocess.Popen.communicate, "cancelled")],
    ids=["sigkill", "normal_exit"],
)
def test_worker_on_exit_terminates_relay_and_releases_permit(redis_server, serve, stop_process, expected_event):
    server = serve(Reply("a", Stall()), "next")
    hub = StreamHub(RedisStore(redis_server.url))
    provider = server.provider(max_concurrency=RedisLimit(redis_server.url, "m", 1))
    with run_worker_process(redis_server, server) as (process, stream_id):
        events = sse.decode(hub.relay(stream_id))
        assert join_content([next(events)]) == "a"
        _, error = run_stream(provider, timeouts=Timeouts(queue=1.5))  # longer than the worker's lease of 1 s
        assert error.phase == "queue"
        stop_process(process)
        (terminal_event,) = events
    assert terminal_event.event == expected_event
    assert hub.relay(stream_id, last_event_id=terminal_event.id).status_code == 204
    assert provider.chat("hi").content == "next"
    hub.cancel(stream_id)
    assert_all_keys_have_ttl(redis_server)


def test_limits_with_same_name_share_permits(redis_server, serve):
    resume_event = threading.Event()
    server = serve(Reply(Wait(resume_event), "a"))
    providers = [server.provider(max_concurrency=RedisLimit(redis_server.url, "m", 3)) for _ in range(2)]
    handles = [provider.stream_chat("hi") for provider in providers for _ in range(8)]
    server.wait_for_request(3)
    wait_until(lambda: providers[0].executor.stats().queued == 13)
    assert len(server.requests) == 3
    resume_event.set()
    assert {handle.result(TEST_TIMEOUT).content for handle in handles} == {"a"}
    assert redis_server.client.keys() == []


def test_limit_after_flushall_restores_acquired_permit(redis_server):
    limit = RedisLimit(redis_server.url, "m", 1, lease=1)
    permit = limit.try_acquire()
    redis_server.client.flushall()
    wait_until(redis_server.client.keys)
    assert limit.try_acquire() is None
    limit.release(permit)


@posix_only
@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGSTOP"])
def test_store_and_limit_during_redis_outage_raise_network_error(redis_server, serve, signal_name):
    server = serve(Reply("a", Stall()))
    hub = StreamHub(RedisStore(redis_server.url, lease=0.5, timeout=0.2))
    stream_id, wait_for_outcome = start_hub_stream(hub, server)
    events = sse.decode(StreamHub(RedisStore(redis_server.url, lease=0.5, timeout=0.2)).relay(stream_id))
    next(events)
    redis_server.process.send_signal(getattr(signal, signal_name))
    assert [event.event for event in events] == ["error"]
    result, error = wait_for_outcome()
    assert result.content == "a"
    assert type(error) is NetworkError
    assert server.requests[0].client_left.wait(TEST_TIMEOUT)

    limited_provider = server.provider(max_concurrency=RedisLimit(redis_server.url, "m", 1, timeout=0.2))
    operations = [
        lambda: start_hub_stream(hub, server),
        lambda: hub.relay(stream_id),
        lambda: limited_provider.chat("hi"),
    ]
    for operation in operations:
        _, error = capture_result(operation)
        assert type(error) is NetworkError
        assert "Redis at 127.0.0.1" in str(error)


def test_relay_after_dropped_connections_completes_without_duplicates(redis_server, serve):
    stream = start_paused_stream(partial(RedisStore, redis_server.url), serve)
    stream.resume_event.set()
    for client_type in ("normal", "pubsub") * 10:
        redis_server.client.client_kill_filter(_type=client_type, skipme=True)
    assert_stream_completes(stream)


@pytest.mark.parametrize("key_pattern", ["*:events", "*:info", "*"])
def test_store_after_key_eviction_rewrites_running_stream(redis_server, serve, key_pattern):
    stream = start_paused_stream(partial(RedisStore, redis_server.url), serve)
    redis_server.client.delete(*redis_server.client.keys(key_pattern))
    assert_stream_completes(stream)


def test_relay_with_temporarily_expired_lease_completes(redis_server, serve):
    stream = start_paused_stream(partial(RedisStore, redis_server.url), serve)
    (info_key,) = redis_server.client.keys("*:info")
    redis_server.client.hset(info_key, "lease", 0)
    assert RedisStore(redis_server.url).watch(stream.stream_id, "").log.failure is None
    assert_stream_completes(stream)


def test_store_after_switchover_reconnects_to_new_primary(serve):
    with RedisServer() as old_primary, RedisServer() as new_primary, Proxy(old_primary.port) as proxy:
        stream = start_paused_stream(partial(RedisStore, f"redis://127.0.0.1:{proxy.port}"), serve)
        proxy.target_port = new_primary.port
        old_primary.client.replicaof("127.0.0.1", new_primary.port)
        assert_stream_completes(stream)


def test_relay_of_finished_stream_with_evicted_events_sends_error(redis_server, serve):
    hub = HubPair(partial(RedisStore, redis_server.url))
    stream_id, _ = start_hub_stream(hub, serve("a"))
    assert parse_events(hub.relay(stream_id))[-1][0] == "done"
    redis_server.client.delete(*redis_server.client.keys("*:events"))
    assert parse_events(hub.relay(stream_id)) == [("error", {"kind": "NetworkError"})]


def test_store_after_failover_to_lagging_replica_preserves_content(serve):
    replication_stopped = threading.Event()
    resume_event = threading.Event()
    with (
        RedisServer("--repl-diskless-sync-delay", "0") as primary,
        RedisServer("--replicaof", "127.0.0.1", str(primary.port)) as replica,
        Proxy(primary.port) as proxy,
    ):
        hub = HubPair(partial(RedisStore, f"redis://127.0.0.1:{proxy.port}"))
        wait_until(lambda: replica.client.info("replication")["master_link_status"] == "up")
        server = serve(Reply("a", Wait(replication_stopped), "b", "c", Wait(resume_event), *"def"))
        stream_id, _ = start_hub_stream(hub, server)
        wait_until(lambda: replica.client.keys("*:events"))
        replica.client.replicaof("NO", "ONE")
        replication_stopped.set()
        events = sse.decode(hub.relay(stream_id))
        assert join_content(next(events) for _ in range(3)) == "abc"

        proxy.target_port = replica.port
        primary.process.kill()
        primary.process.wait()
        resumed_events = sse.decode(hub.relay(stream_id, last_event_id=3))
        assert_stream_completes(PausedStream(hub, stream_id, events, resume_event))
        assert join_content(resumed_events) == "def"


@pytest.mark.parametrize(
    "query", ["protocol=3", "socket_timeout=0.1", "decode_responses=True", "health_check_interval=1"]
)
@pytest.mark.parametrize("uses_client", [False, True], ids=["url", "client"])
def test_store_and_limit_with_custom_connection_options_complete_calls(redis_server, serve, query, uses_client):
    url = f"{redis_server.url}?{query}"
    url_or_client = redis.Redis.from_url(url) if uses_client else url
    assert_stream_completes(start_paused_stream(partial(RedisStore, url_or_client), serve))
    provider = serve("a").provider(max_concurrency=RedisLimit(url_or_client, "m", 1))
    assert provider.chat("hi").content == "a"


def test_store_with_sentinel_client_relays_stream(redis_server, serve, tmp_path):
    port = find_free_port()
    config_path = tmp_path / "sentinel.conf"
    config_path.write_text(f"bind 127.0.0.1\nport {port}\nsentinel monitor main 127.0.0.1 {redis_server.port} 1\n")
    with run_server_process([find_program("redis-server"), config_path, "--sentinel"], port, cwd=tmp_path):
        client = redis.Sentinel([("127.0.0.1", port)]).master_for("main", socket_timeout=0.1)
        assert_stream_completes(start_paused_stream(partial(RedisStore, client), serve))


def test_store_without_channel_permissions_relays_and_cancels_streams(redis_server, serve):
    redis_server.client.execute_command("ACL", "SETUSER", "app", "on", ">pw", "~*", "+@all", "resetchannels")
    create_store = partial(RedisStore, redis_server.url.replace("//", "//app:pw@"))
    assert_stream_completes(start_paused_stream(create_store, serve))

    hub = HubPair(create_store)
    stream_id, wait_for_outcome = start_hub_stream(hub, serve(Reply(Stall())))
    assert hub.cancel(stream_id)
    _, error = wait_for_outcome()
    assert error.reason == "stop"


def test_store_with_concurrent_relays_shares_redis_connections(redis_server, serve):
    hub = HubPair(partial(RedisStore, redis_server.url))
    server = serve(Reply("a", Stall()))
    stream_ids = [start_hub_stream(hub, server)[0] for _ in range(30)]
    event_iterators = [sse.decode(hub.relay(stream_id)) for stream_id in stream_ids]
    assert join_content(map(next, event_iterators)) == "a" * 30
    assert len(redis_server.client.client_list()) < 10
    assert all(map(hub.cancel, stream_ids))
    assert {next(events).event for events in event_iterators} == {"cancelled"}


def test_store_with_legacy_key_format_raises_unknown_stream_error(redis_server):
    stream_id = "a" * 32
    redis_server.client.hset(f"sse-chat:{stream_id}:info", mapping={"owner": "", "length": 1, "ended": 1, "lease": 0})
    with pytest.raises(UnknownStreamError):
        StreamHub(RedisStore(redis_server.url)).relay(stream_id)


def test_limit_with_waiting_processes_grants_permits_in_round_robin_order(redis_server):
    first_limit = RedisLimit(redis_server.url, "m", 1)
    second_limit = RedisLimit(redis_server.url, "m", 1)
    first_permit = first_limit.try_acquire()
    assert second_limit.try_acquire() is None
    first_limit.release(first_permit)
    assert first_limit.try_acquire() is None

    second_permit = second_limit.try_acquire()
    second_limit.release(second_permit)
    assert second_permit
    # `first_limit` is at the head of the queue until its entry expires, because it has stopped polling.
    assert second_limit.try_acquire() is None
    second_limit.release(wait_until(second_limit.try_acquire))


def test_store_on_authentication_failure_omits_password_from_error(redis_server, serve):
    hub = StreamHub(RedisStore(redis_server.url.replace("//", "//me:sk-planted@")))
    _, error = capture_result(lambda: start_hub_stream(hub, serve()))
    assert type(error) is NetworkError
    assert "sk-planted" not in repr(error)
