"""Tests of the deallocation of a finished call's request by reference counting, without garbage collection."""

import gc
import threading
import tracemalloc
from contextlib import suppress

import pytest

from sse_chat import ChatError, Router, Timeouts, ToolLoop, Workflow
from sse_chat.testing import Cut, FakeServer, Reply, Stall, Tool

from ...support.calls import FAST_RETRY, TEST_TIMEOUT, wait_until

ATTACHMENT_SIZE = 1 << 20


def get_order_status() -> str:
    """Get the status of the order."""
    return "delivered"


def fail_key_lookup():
    raise LookupError("no key")


def create_workflow(server):
    provider = server.provider(retry=FAST_RETRY)
    return Workflow(lambda run, request: run.answer(provider, request))


def create_failing_workflow(server):
    provider = server.provider(retry=FAST_RETRY)

    def fail_after_answer(run, request):
        run.answer(provider, request)
        raise ValueError("simulated workflow error")

    return Workflow(fail_after_answer)


def create_recovering_workflow(server):
    provider = server.provider(retry=FAST_RETRY)

    def recover_from_error(run, request):
        try:
            run.answer(provider, request)
        except ChatError:
            run.write("Sorry.")

    return Workflow(recover_from_error)


def call_stream_chat(client, prompt, **options):
    client.stream_chat(prompt, **options).result(TEST_TIMEOUT)


CLIENT_FACTORIES = {
    "provider": lambda server: server.provider(retry=FAST_RETRY),
    "key function": lambda server: server.provider(retry=FAST_RETRY, api_key=lambda: "sk-tenant"),
    "router": lambda server: Router([server.provider(api_key=fail_key_lookup), server.provider(retry=FAST_RETRY)]),
    "hedge": lambda server: Router([server.provider(retry=FAST_RETRY), server.provider(retry=FAST_RETRY)], hedge=0.001),
    "workflow": create_workflow,
    "failing workflow": create_failing_workflow,
    "recovering workflow": create_recovering_workflow,
    "tool loop": lambda server: ToolLoop(server.provider(retry=FAST_RETRY), [get_order_status]),
}
INTERFACES = {
    "chat": lambda client, prompt, **options: client.chat(prompt, **options),
    "stream": lambda client, prompt, **options: list(client.stream(prompt, **options)),
    "stream_chat": call_stream_chat,
    "map": lambda client, prompt, **options: list(client.map([prompt], **options)),
}
REPLY_SCRIPTS = {
    "completed": [Reply("Hello")],
    "retried": [Reply.error(503), Reply("Hello")],
    "reconnected": [Reply(Cut(reset=True)), Reply("Hello")],
    "rejected": [Reply.error(400)],
    "disconnected": [Reply("Hel", Cut(reset=True))],
    "timed out": [Reply(Stall())],
}


@pytest.fixture
def prompt(tmp_path):
    """Write a PDF with `ATTACHMENT_SIZE` bytes of padding to `tmp_path`, and return messages that contain its path.

    Passing a path ensures that only the library holds the attachment in memory.
    """
    attachment_path = tmp_path / "report.pdf"
    attachment_path.write_bytes(b"%PDF-" + b"x" * ATTACHMENT_SIZE)
    return [{"role": "user", "content": [attachment_path]}]


@pytest.fixture
def memory_tracing_without_gc():
    gc.disable()
    tracemalloc.start()
    yield
    tracemalloc.stop()
    gc.enable()


def wait_until_request_is_freed():
    def is_request_freed():
        return all(trace.size < ATTACHMENT_SIZE for trace in tracemalloc.take_snapshot().traces)

    wait_until(is_request_freed, timeout=2)


@pytest.mark.parametrize("script_name", REPLY_SCRIPTS)
@pytest.mark.parametrize("interface_name", INTERFACES)
@pytest.mark.parametrize("client_name", CLIENT_FACTORIES)
def test_finished_call_without_gc_frees_request(
    memory_tracing_without_gc, prompt, client_name, interface_name, script_name
):
    timeouts = Timeouts(first_token=0.05) if script_name == "timed out" else None
    with FakeServer(*REPLY_SCRIPTS[script_name], record=False) as server:
        client = CLIENT_FACTORIES[client_name](server)
        with suppress(ChatError):
            INTERFACES[interface_name](client, prompt, timeouts=timeouts)
    wait_until_request_is_freed()


@pytest.mark.parametrize("client_name", CLIENT_FACTORIES)
def test_cancelled_call_with_live_handle_frees_request(memory_tracing_without_gc, prompt, client_name):
    text_received = threading.Event()
    with FakeServer(Reply("Hel", Stall()), record=False) as server:
        client = CLIENT_FACTORIES[client_name](server)
        handle = client.stream_chat(prompt, lambda text: text_received.set())
        assert text_received.wait(TEST_TIMEOUT)
        assert handle.cancel()
        assert handle.wait(TEST_TIMEOUT)
    wait_until_request_is_freed()


@pytest.mark.parametrize("interface_name", INTERFACES)
@pytest.mark.parametrize("max_concurrent_tools", [1, 2])
def test_loop_with_failing_tool_without_gc_frees_request(
    memory_tracing_without_gc, prompt, interface_name, max_concurrent_tools
):
    with FakeServer(Reply(Tool("fail_key_lookup"), Tool("fail_key_lookup")), record=False) as server:
        loop = ToolLoop(server.provider(), [fail_key_lookup], max_concurrent_tools=max_concurrent_tools)
        with suppress(ChatError):
            INTERFACES[interface_name](loop, prompt)
    wait_until_request_is_freed()
