"""Tests of `sse_chat` during import, exit, fork, signal handling and resource exhaustion, and under gevent."""

import signal
import subprocess
import sys
import textwrap
import threading

import pytest

from sse_chat.testing import Reply, Stall, Wait

from ..support.calls import TEST_TIMEOUT
from ..support.programs import linux_only, posix_only, run_python

SETUP_SOURCE = '''
import gc, os, signal, sys, threading, time
import psutil
import sse_chat
from sse_chat.providers import OpenAICompatible

UNALLOCATABLE_STACK_BYTES = 1 << 46  # with this stack size, every thread fails to start
provider = OpenAICompatible("m", base_url=sys.argv[1], verify=sys.argv[2] if len(sys.argv) > 2 else True)

def run_call(client=provider):
    """Return the content of one streamed call, or the class name of its error."""
    try:
        return client.stream_chat("hi").result(10).content
    except sse_chat.ChatError as error:
        return type(error).__name__
'''
GEVENT_PATCH_SOURCE = """
import warnings
warnings.simplefilter("ignore")
from gevent import monkey
monkey.patch_all()
"""


def run_script(script, server, preamble=""):
    """Run `preamble`, `SETUP_SOURCE` and `script` in a new interpreter that calls `server`, and return its stdout."""
    arguments = [server.url]
    if server.ca_file:
        arguments.append(server.ca_file)
    return run_python(preamble + SETUP_SOURCE + textwrap.dedent(script), *arguments)


def build_reply(request):
    """Return a reply with one delta, which then stalls if `request` contains "stall"."""
    if "stall" in str(request.json):
        return Reply("a", Stall())
    return Reply("a")


def test_package_on_import_does_not_modify_process_state():
    script = """
        import logging, signal, socket, sys, threading, psutil

        def get_process_state():
            return (threading.active_count(), psutil.Process().open_files(), psutil.Process().net_connections(),
                    sys.getswitchinterval(), threading.stack_size(), socket.getdefaulttimeout(),
                    signal.getsignal(signal.SIGINT), logging.root.handlers[:])

        initial_state = get_process_state()
        import sse_chat, sse_chat.wsgi, sse_chat.testing
        provider = sse_chat.providers.OpenAICompatible("m", base_url="https://127.0.0.1:1")
        hub = sse_chat.wsgi.StreamHub()
        print(get_process_state() == initial_state, {"flask", "django", "redis", "opentelemetry"} & set(sys.modules))
    """
    assert run_python(script) == "True set()"


def test_interpreter_on_exit_cancels_streams_and_abandons_blocked_callback(serve):
    script = """
        import logging
        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        callback_started = threading.Event()

        class CancelReportingCallback(sse_chat.StreamCallback):
            def on_cancel(self, partial):
                os.write(1, b"cancelled ")

        def block_worker(delta):
            callback_started.set()
            time.sleep(600)

        provider.stream_chat("hi", block_worker)
        single_worker_provider = OpenAICompatible("m", base_url=sys.argv[1], executor=sse_chat.StreamAsyncExecutor(1))
        single_worker_provider.stream_chat("hi", CancelReportingCallback())
        single_worker_provider.stream_chat("hi", CancelReportingCallback())
        callback_started.wait(10)
    """
    output = run_script(script, serve(Reply("a", Stall())))
    assert output.startswith("cancelled cancelled Exiting: abandoned 1 calls")


@posix_only
@pytest.mark.parametrize("tls", [False, True])
def test_provider_in_forked_child_opens_new_connection_without_affecting_parent_streams(serve, tls):
    resume_event = threading.Event()

    def resume_first_stream(request):
        resume_event.set()
        return Reply("parent")

    server = serve(Reply("a", Wait(resume_event), "b"), "idle", "child", resume_first_stream, tls=tls)
    script = """
        stream = provider.stream("hi")
        first_delta = next(stream)
        provider.chat("hi")
        child_pid = os.fork()
        if child_pid == 0:
            stream.cancel()
            print(run_call(), end=" ", flush=True)
            provider.close()
            sys.exit()
        _, wait_status = os.waitpid(child_pid, 0)
        print(wait_status, run_call(), first_delta + "".join(stream))
    """
    assert run_script(script, server) == "child 0 parent ab"
    assert [request.connection for request in server.requests] == [1, 2, 3, 2]


@posix_only
@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("imports_before_patch", [False, True])
def test_aborted_calls_under_gevent_close_connections(serve, tls, imports_before_patch):
    preamble = GEVENT_PATCH_SOURCE
    if imports_before_patch:
        preamble = "import sse_chat\n" + preamble
    script = """
        import gevent

        def read_until_cancelled():
            with provider.stream("hi") as stream:
                first_delta = next(stream)
                gevent.spawn(stream.cancel)
                return first_delta + "".join(stream)

        greenlets = gevent.joinall([gevent.spawn(read_until_cancelled) for _ in range(20)])
        print({greenlet.value for greenlet in greenlets})
        try:
            provider.chat("hi", timeouts=sse_chat.Timeouts(first_token=0.1))
        except sse_chat.DeadlineError as error:
            print(error.phase)
    """
    server = serve(Reply("a", Stall()), tls=tls)
    assert run_script(script, server, preamble) == "{'a'}\nfirst_token"
    assert all(request.client_left.wait(TEST_TIMEOUT) for request in server.requests)


def test_stream_without_select_poll_delivers_deltas(serve):
    script = """
        import select
        del select.poll  # Windows has no select.poll
        with provider.stream("hi") as stream:
            print(next(stream))
        print(run_call())
    """
    assert run_script(script, serve(Reply("a", Stall()), Reply("b", "c", interval=0.06))) == "a\nbc"


@posix_only
def test_chat_on_sigint_closes_socket_and_releases_permit(serve):
    server = serve(Reply(Stall()), "next")
    script = """
signal.signal(signal.SIGINT, signal.default_int_handler)
provider = OpenAICompatible("m", base_url=sys.argv[1], max_concurrency=1)
try:
    provider.chat("hi")
except KeyboardInterrupt:
    input()
    print(provider.chat("hi").content)
"""
    command = [sys.executable, "-c", SETUP_SOURCE + script, server.url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        request = server.wait_for_request()
        process.send_signal(signal.SIGINT)
        assert request.client_left.wait(TEST_TIMEOUT)
        stdout, _ = process.communicate("\n", TEST_TIMEOUT)
        assert stdout == "next\n"


@linux_only
@pytest.mark.parametrize("running_stream_count", [0, 1])
def test_stream_chat_during_thread_start_failure_raises_transient_busy_error(serve, running_stream_count):
    script = f"""
        import logging
        logging.disable()
        running_streams = [provider.stream("stall") for _ in range({running_stream_count})]
        for stream in running_streams:
            next(stream)
        threading.stack_size(UNALLOCATABLE_STACK_BYTES)
        print(run_call(), provider.executor.stats().running - len(running_streams))
        threading.stack_size(0)
        print(run_call())
    """
    assert run_script(script, serve(build_reply)) == "BusyError 0\na"


@linux_only
def test_calls_after_thread_start_failures_do_not_wait_for_busy_worker(serve):
    script = """
        import logging
        logging.disable()
        first_stream = provider.stream("stall")
        next(first_stream)
        threading.stack_size(UNALLOCATABLE_STACK_BYTES)
        print({run_call() for _ in range(5)})
        threading.stack_size(0)
        first_stream.cancel()
        streams = [provider.stream("stall") for _ in range(8)]
        print("".join(map(next, streams)))
    """
    assert run_script(script, serve(Reply("a", Stall()))) == "{'BusyError'}\naaaaaaaa"


@posix_only
def test_stream_chat_during_descriptor_exhaustion_raises_transient_busy_error(serve):
    script = """
        import logging, resource
        logging.disable()
        provider = OpenAICompatible("m", base_url=sys.argv[1], retry=sse_chat.RetryPolicy(backoff=0))
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, hard_limit))
        print(run_call(provider))
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
        print(run_call(provider))
    """
    assert run_script(script, serve("a")) == "BusyError\na"


@posix_only
def test_providers_after_garbage_collection_leak_no_descriptors_or_threads(serve):
    script = """
        from tests.support.calls import wait_until

        def count_descriptors_after_gc():
            gc.collect()
            return psutil.Process().num_fds()

        run_call()
        initial_descriptor_count = psutil.Process().num_fds()
        initial_thread_count = threading.active_count()
        for index in range(500):
            executor = sse_chat.StreamAsyncExecutor() if index % 2 == 1 else None
            assert run_call(OpenAICompatible("m", base_url=sys.argv[1], executor=executor)) == "a"
        del executor
        wait_until(lambda: count_descriptors_after_gc() <= initial_descriptor_count + 1)
        wait_until(lambda: threading.active_count() <= initial_thread_count + 2)
        print("clean")
    """
    assert run_script(script, serve("a")) == "clean"


@posix_only
@pytest.mark.parametrize("call_source", ["provider.stream_chat('hi').cancel()", "provider.chat('hi')"])
def test_executor_shutdown_from_signal_handler_at_any_line_does_not_deadlock(serve, call_source):
    script = f"""
        import itertools, logging
        logging.disable()

        def handle_signal(signal_number, frame):
            executor.stats()
            router.health()
            executor.shutdown(cancel=True)

        def trace_library_frame(frame, event, argument):
            if "sse_chat" in frame.f_code.co_filename:
                if next(trace_event_counter) == signal_event_index:
                    signal.raise_signal(signal.SIGUSR1)
                return trace_library_frame

        signal.signal(signal.SIGUSR1, handle_signal)
        for signal_event_index in itertools.count(0, 2):
            executor = sse_chat.StreamAsyncExecutor()
            trace_event_counter = itertools.count()
            limited_provider = OpenAICompatible("m", base_url=sys.argv[1], max_concurrency=9)
            router = sse_chat.Router([limited_provider], executor=executor)
            provider = router
            stalled_handle = router.stream_chat("stall")
            sys.settrace(trace_library_frame)
            try:
                {call_source}
            except sse_chat.ClosedError:
                pass
            sys.settrace(None)
            if next(trace_event_counter) <= signal_event_index:
                break  # the call returned before the signal was raised
            assert stalled_handle.wait(10)
        print(signal_event_index > 200)
    """
    assert run_script(script, serve(build_reply)) == "True"
