"""Tests of calls and relays in a process that is at or near its file descriptor limit."""

import textwrap

import pytest

from sse_chat.testing import Reply, Stall

from ...support.programs import linux_only, run_python

pytestmark = linux_only
SCRIPT_PREFIX = """
import contextlib, logging, os, resource, sys
import sse_chat
from sse_chat import BusyError, providers, wsgi
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
log_messages = []
logging.getLogger("sse_chat").addFilter(lambda record: log_messages.append(record.getMessage()))
executor = sse_chat.StreamAsyncExecutor(1000)
verify = sys.argv[2] if sys.argv[2:] else True
client = providers.OpenAICompatible("m", base_url=sys.argv[1], verify=verify, executor=executor)

@contextlib.contextmanager
def exhaust_descriptors(free_count=0):
    descriptors = []
    with contextlib.suppress(OSError):
        while True:
            descriptors.append(os.dup(0))
    for _ in range(free_count):
        os.close(descriptors.pop())
    yield
    for descriptor in descriptors:
        os.close(descriptor)

def get_error_name(function, *arguments):
    try:
        function(*arguments)
    except sse_chat.ChatError as error:
        return type(error).__name__
"""


def run_script(code, server):
    return run_python(SCRIPT_PREFIX + textwrap.dedent(code), server.url, *filter(None, [server.ca_file]))


@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("has_proc_count", [True, False])
def test_executor_with_burst_above_descriptor_limit_rejects_excess_streams(serve, tls, has_proc_count):
    code = f"""
        if not {has_proc_count}:  # before Linux 6.2, stat on /proc/self/fd reports no descriptor count
            original_stat = os.stat
            os.stat = lambda path, **options: original_stat(os.devnull if path == "/proc/self/fd" else path, **options)
        streams = []
        for _ in range(200):
            with contextlib.suppress(BusyError):
                streams.append(client.stream("hi"))
        assert 80 <= len(streams) <= 112, len(streams)
        assert executor.stats().rejected == 200 - len(streams)
        assert set(map(next, streams)) == {{"a"}}
        for stream in streams:
            stream.cancel()
            stream.handle.wait()
        print(next(client.stream("hi")))
    """
    assert run_script(code, serve(Reply("a", Stall()), tls=tls)) == "a"


def test_stream_start_with_descriptors_held_by_application_raises_busy_error(serve):
    code = """
        hub = wsgi.StreamHub()
        stream_id = hub.start(client, "hi")
        list(hub.relay(stream_id))
        with exhaust_descriptors(free_count=2):
            print(get_error_name(client.stream, "hi"), get_error_name(hub.start, client, "hi"))
            print(get_error_name(hub.relay, stream_id))
        print("".join(client.stream("hi")), len(log_messages))
    """
    assert run_script(code, serve("a")) == "BusyError BusyError\nBusyError\na 1"


@pytest.mark.parametrize(
    ("tls", "host", "free_count"),
    [(False, "127.0.0.1", 0), (False, "localhost", 0), (True, "127.0.0.1", 0), (True, "127.0.0.1", 1)],
)
def test_connect_without_descriptors_raises_busy_error_and_does_not_open_breaker(serve, tls, host, free_count):
    code = f"""
        base_url = sys.argv[1].replace("127.0.0.1", "{host}")
        timeouts = sse_chat.Timeouts(connect=0.4)
        client = providers.OpenAICompatible("m", base_url=base_url, verify=verify, timeouts=timeouts)
        router = sse_chat.Router([client], breaker=sse_chat.BreakerPolicy(failures=1))
        with exhaust_descriptors({free_count}):
            print(get_error_name(client.chat, "hi"))
            assert get_error_name(router.chat, "hi")
        assert not any("circuit breaker" in message for message in log_messages)
        print(router.chat("hi").content)
    """
    assert run_script(code, serve("a", tls=tls)) == "BusyError\na"


def test_executor_with_inactive_streams_reserves_no_descriptors(serve):
    code = """
        single_worker_executor = sse_chat.StreamAsyncExecutor(1, max_queue=300)
        client = providers.OpenAICompatible("m", base_url=sys.argv[1], executor=single_worker_executor)
        handles = [client.stream_chat("hi") for _ in range(300)]
        for handle in handles[::2]:
            handle.cancel()
        print({handle.result().content for handle in handles[1::2]}, client.stream_chat("hi").result().content)
    """
    assert run_script(code, serve("a")) == "{'a'} a"
