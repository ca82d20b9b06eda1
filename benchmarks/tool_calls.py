"""The measurements of approvals, tool results, generated files and MCP calls. `origin` is unused in each."""

import asyncio
import gc
import multiprocessing
import socket
import statistics
import time
import timeit
from concurrent.futures import Future
from contextlib import AsyncExitStack

from sse_chat import FunctionTool, StreamCallback, ToolLoop
from sse_chat.wsgi import StreamHub

from .clients import ClientConfig
from .scripted_model import RESPONSE_TEXT, start_scripted_model

_CALL_COUNT = 9


def read_report(byte_count: int) -> str:
    """Read a report."""
    return "Sales rose 5% in March.\n" * (byte_count // 24)


class _ResultCallback(StreamCallback):
    """A callback that passes the outcome of a call to `future`."""

    def __init__(self, future):
        self._future = future

    def on_complete(self, result):
        self._future.set_result(result)

    def on_error(self, error):
        self._future.set_exception(error)


def _call_client(interface, hub, client, messages, **options):
    """Send `messages` with `options` to `client` through `interface`, and return the result. `hub` serves "hub"."""
    if interface == "chat":
        return client.chat(messages, **options)
    if interface == "stream":
        return client.stream(messages, **options).result()
    future = Future()
    if interface == "stream_chat":
        client.stream_chat(messages, _ResultCallback(future), **options)
    else:
        stream_id = hub.start(client, messages, on_end=lambda result, _error: future.set_result(result), **options)
        body = b"".join(hub.relay(stream_id, format="ai-sdk", show=["tool_call", "tool_result"]))
        assert b'"type":"finish"' in body
    return future.result()


def _measure_median(function, timer):
    """Call `function` to warm it up, and then return its median duration according to `timer`."""
    function()
    return statistics.median(timeit.repeat(function, gc.enable, timer, repeat=_CALL_COUNT, number=1))


def measure_tool_features(origin, client, byte_count):
    """Return the CPU time of each feature through the interface `client`, with a payload of `byte_count` bytes."""
    provider = ClientConfig(start_scripted_model()).create_provider()
    hub = StreamHub(retention=1)
    prompt = [{"role": "user", "content": f"call read_report {byte_count}"}]

    def run_tool_loop(requires_approval):
        tool = FunctionTool(read_report, requires_approval=requires_approval)
        tool_loop = ToolLoop(provider, [tool])
        result = _call_client(client, hub, tool_loop, prompt)
        if requires_approval:
            approvals = {result.pending_approvals[0].id: True}
            result = _call_client(client, hub, tool_loop, prompt + result.messages, approvals=approvals)
        assert result.content == RESPONSE_TEXT and len(result.messages[-2]["content"]) > 0.9 * byte_count

    def generate_file():
        assert len(_call_client(client, hub, provider, f"draw {byte_count}").files[0].url) > byte_count

    return {
        "tool result": _measure_median(lambda: run_tool_loop(False), time.process_time),
        "approval": _measure_median(lambda: run_tool_loop(True), time.process_time),
        "generated file": _measure_median(generate_file, time.process_time),
    }


def _run_mcp_server(listener):
    import uvicorn
    from mcp.server import MCPServer

    server = MCPServer("reports", log_level="WARNING")
    server.tool(structured_output=False)(read_report)
    uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="warning")).run([listener])


def measure_mcp_call(origin, byte_count):
    """Return the duration of an MCP call that returns `byte_count` bytes, through `McpToolset` and through the SDK.

    The toolset's duration is that of a tool loop, minus that of the same loop with a local function.
    """
    import httpx2
    from mcp import Client
    from mcp.client.streamable_http import streamable_http_client

    from sse_chat.mcp import McpToolset

    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    provider = ClientConfig(start_scripted_model()).create_provider()
    server_process = multiprocessing.get_context("spawn").Process(target=_run_mcp_server, args=[listener])
    server_process.start()

    def measure_tool_loop(tool):
        tool_loop = ToolLoop(provider, [tool])
        assert tool_loop.chat(f"call read_report {byte_count}").messages[1]["content"].startswith("Sales")
        return _measure_median(lambda: tool_loop.chat(f"call read_report {byte_count}"), time.perf_counter)

    async def measure_sdk(reuses_session):
        durations = []
        async with httpx2.AsyncClient(trust_env=False) as http_client, AsyncExitStack() as stack:
            for index in range(_CALL_COUNT):
                start_time = time.perf_counter()
                if index == 0 or not reuses_session:
                    await stack.aclose()
                    streams = streamable_http_client(url, http_client=http_client, max_sse_event_size=None)
                    client = await stack.enter_async_context(Client(streams, validate_tool_results=False))
                result = await client.call_tool("read_report", {"byte_count": byte_count})
                durations.append(time.perf_counter() - start_time)
                assert len(result.content[0].text) > 0.9 * byte_count
        return statistics.median(durations)

    try:
        return {
            "McpToolset": measure_tool_loop(McpToolset(url, requires_approval=False)) - measure_tool_loop(read_report),
            "SDK, new session": asyncio.run(measure_sdk(reuses_session=False)),
            "SDK, open session": asyncio.run(measure_sdk(reuses_session=True)),
        }
    finally:
        server_process.kill()
