"""Tests of `McpToolset` against a server on the official SDK, with the stateless protocol and with the handshake."""

import base64
import json
import logging
import re
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest
import requests
import trustme

from sse_chat import (
    AuthenticationError,
    ChatError,
    ConfigError,
    DeadlineError,
    NetworkError,
    ProtocolError,
    ServerError,
    Timeouts,
    ToolContext,
    ToolError,
    ToolLoop,
)
from sse_chat._concurrency.cancellation import CancellationToken
from sse_chat._workflows.tool_context import current_tool_context
from sse_chat.mcp import McpToolset
from sse_chat.providers import OpenAI
from sse_chat.testing import Reply, Tool

from ..support.calls import TEST_TIMEOUT, RecordingCallback, wait_until
from ..support.docs import find_code_blocks
from ..support.mcp_server import PNG_BASE64, UNPORTABLE_NAMES
from ..support.network import UnresponsiveServer, find_free_port, reserve_closed_url
from ..support.programs import ROOT, posix_only, run_python, run_server_process

SECRET = "s3cr3t-0123456789"
PROGRAM_PRELUDE = """
import os, sys, threading
from sse_chat import ToolContext
from sse_chat._concurrency.cancellation import CancellationToken
from sse_chat._workflows.tool_context import current_tool_context
from sse_chat.mcp import McpToolset

toolset = McpToolset(sys.argv[1], allowed_tools=["block", "double"])

def call_tool(name, token=None):
    token = token or CancellationToken()
    tool = next(tool for tool in toolset.list_tools(token) if tool.name == name)
    with current_tool_context.set(ToolContext("call_1", token)):
        return tool.bind_arguments('{"number": 2}').execute()

def wait_for_blocked_call():
    import requests, time
    while "call block" not in requests.get(sys.argv[2]).json()[int(sys.argv[3]):]:
        time.sleep(0.01)
"""


@contextmanager
def run_mcp_server(era, port, *arguments):
    command = [sys.executable, "-m", "tests.support.mcp_server", str(port), era, *arguments]
    with run_server_process(command, port, cwd=ROOT):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="module", params=["stateless", "handshake"])
def server_process(request):
    with run_mcp_server(request.param, find_free_port()) as origin:
        yield SimpleNamespace(origin=origin, era=request.param)


@pytest.fixture
def server(server_process):
    """Provide the running server. `get_events()` returns the events that it has recorded during the test."""
    events_url = f"{server_process.origin}/events"
    start_index = len(requests.get(events_url).json())
    yield SimpleNamespace(
        **vars(server_process),
        url=f"{server_process.origin}/mcp",
        program_arguments=(f"{server_process.origin.replace('127.0.0.1', 'localhost')}/mcp", events_url, start_index),
        get_events=lambda: requests.get(events_url).json()[start_index:],
    )
    wait_until(lambda: not list_mcp_threads())


def list_mcp_threads():
    return [thread for thread in threading.enumerate() if thread.name == "sse-chat-mcp"]


def list_tools(toolset):
    return {tool.name: tool for tool in toolset.list_tools(CancellationToken())}


def call_tool(toolset, name, arguments=None, cancellation=None):
    bound_tool = list_tools(toolset)[name].bind_arguments(json.dumps(arguments or {}))
    with current_tool_context.set(ToolContext("call_1", cancellation or CancellationToken())):
        return bound_tool.execute()


def create_loop(model_server, toolset):
    return ToolLoop(OpenAI("m", api_key="key", base_url=model_server.url), [toolset])


def build_text_block(text):
    return {"type": "text", "text": text}


def format_with_locals(error):
    """Return the traceback of `error` and its chained exceptions, with the local variables of the library's frames."""
    descriptions = []
    while error:
        descriptions.append(repr(error))
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        descriptions += [repr(dict(frame.f_locals)) for frame in frames if frame.f_code.co_filename != __file__]
        error = error.__cause__ or error.__context__
    return "\n".join(descriptions)


def test_tool_loop_with_toolset_sends_result_to_model(server, serve):
    model_server = serve(Reply(Tool("double", {"number": 21})), Reply("Done"))
    assert create_loop(model_server, McpToolset(server.url, allowed_tools=["double"])).chat("hi").content == "Done"
    first_request, second_request = model_server.requests
    (declaration,) = first_request.json["tools"]
    assert declaration["function"]["description"] == "Double a number."
    assert declaration["function"]["parameters"]["required"] == ["number"]
    assert second_request.json["messages"][-1]["content"] == "42"
    events = server.get_events()
    assert events.count("tools/call") == 1
    assert events.count("initialize") == events.count("DELETE") == (2 if server.era == "handshake" else 0)


def test_tool_loop_with_tool_that_requires_approval_calls_server_once_after_approval(server, serve):
    model_server = serve(Reply(Tool("locate", {"region": "eu"}, id="locate_1")), Reply("Done"))
    loop = create_loop(model_server, McpToolset(server.url, allowed_tools=["locate"]))
    history = [{"role": "user", "content": "hi"}]
    result = loop.chat(history)
    assert [call.id for call in result.pending_approvals] == ["locate_1"]
    assert "tools/call" not in server.get_events()
    history += result.messages
    result = loop.chat(history, approvals={"locate_1": True})
    assert (result.content, result.pending_approvals) == ("Done", ())
    assert model_server.requests[1].json["messages"][-1]["content"] == 'locate {"region": "eu"}'
    with pytest.raises(ConfigError, match="already has a result"):
        loop.chat(history + result.messages, approvals={"locate_1": True})
    assert server.get_events().count("call locate") == 1


def test_tool_loop_with_image_result_sends_attachment_to_model(server, serve):
    content = [build_text_block("Sales:"), {"type": "image", "data": PNG_BASE64, "mimeType": "image/png"}]
    model_server = serve(Reply(Tool("return_result", {"content": content})), Reply("Done"))
    toolset = McpToolset(server.url, allowed_tools=["return_result"], requires_approval=False)
    result = create_loop(model_server, toolset).chat("hi")
    image_part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG_BASE64}"}}
    assert result.messages[1]["content"] == [build_text_block("Sales:"), image_part]
    sent_messages = model_server.requests[1].json["messages"]
    assert [message["content"] for message in sent_messages if message["role"] == "tool"] == ["Sales:"]
    assert (sent_messages[-1]["role"], sent_messages[-1]["content"][-1]) == ("user", image_part)


def test_documented_example_with_server_returns_response(server, serve):
    (example,) = find_code_blocks("docs/mcp.md", "python")
    example = example.replace("https://tickets.example.com/mcp", server.url)
    namespace = {}
    exec(example.replace("search_tickets", "double").replace("close_ticket", "locate"), namespace)
    client = OpenAI("m", api_key="key", base_url=serve(Reply(Tool("double", {"number": 1})), Reply("Done")).url)
    assert namespace["answer_question"](client, "hi", SECRET).content == "Done"
    assert "call double" in server.get_events()


def test_tool_outside_allowed_tools_is_not_called(server, serve):
    model_server = serve(Reply(Tool("locate", {})), Reply("Done"))
    create_loop(model_server, McpToolset(server.url, allowed_tools=["double"])).chat("hi")
    assert "unknown tool 'locate'" in model_server.requests[1].json["messages"][-1]["content"]
    assert "tools/call" not in server.get_events()


def test_allowed_tools_empty_offers_no_tool(server):
    assert list_tools(McpToolset(server.url, allowed_tools=[])) == {}


@pytest.mark.parametrize(("name", "message"), [("doubel", "did you mean 'double'"), ("remote_schema", "never fetched")])
def test_allowed_tools_with_unavailable_name_raises_config_error(server, name, message):
    with pytest.raises(ConfigError, match=f"allowed_tools .*{message}"):
        list_tools(McpToolset(server.url, allowed_tools=[name]))


def test_list_tools_reads_all_pages_once_and_omits_invalid_schema(server, caplog):
    toolset = McpToolset(server.url)
    assert server.get_events() == []
    assert len(list_tools(toolset)) == len(list_tools(toolset)) == 13
    assert server.get_events().count("list") == 3
    assert "'remote_schema' is invalid" in caplog.text


def test_list_tools_after_ttl_requests_list_again(server, monkeypatch):
    monkeypatch.setattr("sse_chat.mcp._toolset._TOOL_LIST_TTL", 0)
    toolset = McpToolset(server.url)
    list_tools(toolset)
    list_tools(toolset)
    assert server.get_events().count("list") == 6


def test_unportable_names_are_converted_and_call_original_tool(server):
    toolset = McpToolset(server.url, allowed_tools=UNPORTABLE_NAMES)
    names = list(list_tools(toolset))
    assert all(re.fullmatch("[A-Za-z_][A-Za-z0-9_-]{0,63}", name) for name in names)
    assert [call_tool(toolset, name) for name in names] == [f"{name} {{}}" for name in sorted(UNPORTABLE_NAMES)]


@pytest.mark.parametrize(("policy", "expected"), [(None, [False, True]), (True, [True, True]), (False, [False, False])])
def test_requires_approval_constant_applies_to_read_only_and_unmarked_tools(server, policy, expected):
    tools = list_tools(McpToolset(server.url, requires_approval=policy))
    bound_tools = [tools[name].bind_arguments('{"number": 1}') for name in ("double", "locate")]
    assert [bound_tool.requires_approval() for bound_tool in bound_tools] == expected


def test_requires_approval_function_receives_server_name_and_arguments(server):
    def is_approval_required(name, arguments):
        return name == "files.read" and arguments["path"] == "private"

    toolset = McpToolset(server.url, allowed_tools=["files.read"], requires_approval=is_approval_required)
    (tool,) = list_tools(toolset).values()
    assert tool.bind_arguments('{"path": "private"}').requires_approval()
    assert not tool.bind_arguments('{"path": "public"}').requires_approval()


def test_requires_approval_function_that_returns_none_requires_approval(server):
    toolset = McpToolset(server.url, requires_approval=lambda name, arguments: None)
    assert list_tools(toolset)["double"].bind_arguments('{"number": 1}').requires_approval()


def test_bind_arguments_with_invalid_arguments_raises_tool_error(server):
    tool = list_tools(McpToolset(server.url))["double"]
    for arguments_json in ('{"number": "1"}', "{}", "", "[1]", "{", '{"number": NaN}'):
        with pytest.raises(ToolError, match="double was not run"):
            tool.bind_arguments(arguments_json)


def test_call_with_header_parameter_is_sent_once(server):
    arguments = {"region": "Tromsø", "limit": None}
    assert call_tool(McpToolset(server.url), "locate", arguments) == f"locate {json.dumps(arguments)}"
    assert server.get_events().count("tools/call") == 1


@pytest.mark.parametrize(
    ("texts", "structured_content", "expected"),
    [
        ([], None, ""),
        (["a", "b"], None, "a\nb"),
        ([], {"count": 1}, '{"count":1}'),
        (['{"count": 1}'], {"count": 1}, '{"count": 1}'),
        (["a", "b"], {"result": ["a", "b"]}, "a\nb"),
        (["Found"], {"result": [1]}, 'Found\n{"result":[1]}'),
        pytest.param(["x" * 2_000_000], None, "x" * 2_000_000, id="large"),
    ],
)
def test_result_without_attachments_becomes_string(server, texts, structured_content, expected):
    result = {"content": [build_text_block(text) for text in texts], "structuredContent": structured_content}
    assert call_tool(McpToolset(server.url), "return_result", result) == expected


def test_result_with_attachments_becomes_parts(server):
    pdf_base64 = base64.b64encode(b"%PDF-1.7").decode()
    link_uri = f"{server.origin}/linked"
    content = [
        {"type": "image", "data": PNG_BASE64, "mimeType": "image/jpeg"},
        {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"},
        {"type": "resource", "resource": {"uri": "file:///reports/a.pdf", "blob": pdf_base64}},
        {"type": "resource", "resource": {"uri": "file:///notes.txt", "text": "Notes"}},
        {"type": "resource_link", "uri": link_uri, "name": "log", "description": "The log"},
        {"type": "image", "data": link_uri, "mimeType": "image/png"},
    ]
    *parts, invalid_part = call_tool(McpToolset(server.url), "return_result", {"content": content})
    assert parts == [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG_BASE64}"}},
        {"type": "file", "file": {"filename": "audio", "file_data": "data:audio/wav;base64,AAAA"}},
        {"type": "file", "file": {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{pdf_base64}"}},
        build_text_block("Resource file:///notes.txt:\nNotes"),
        build_text_block(f"Link to the resource log ({link_uri}): The log"),
    ]
    assert invalid_part["text"].startswith("An attachment was omitted")


def test_result_with_is_error_raises_tool_error(server):
    with pytest.raises(ToolError, match=r"^No such row$"):
        call_tool(
            McpToolset(server.url), "return_result", {"content": [build_text_block("No such row")], "isError": True}
        )


@pytest.mark.parametrize(
    ("fault", "name", "message"),
    [
        ("call_status:401", "locate", "was rejected.*HTTP 401"),
        ("call_status:504", "locate", "is unknown.*HTTP 504"),
        ("call_status:202", "locate", "is unknown"),
        ("call_body:{", "locate", "is unknown.*not a valid MCP message"),
        ("", "reject", "was rejected.*no access"),
        ("", "request_input", "is unknown"),
    ],
)
def test_failed_call_reports_outcome_and_is_not_resent(server, fault, name, message):
    with pytest.raises(ToolError, match=message):
        call_tool(McpToolset(f"{server.url}?fault={fault}"), name)
    assert server.get_events().count("tools/call") == 1


@pytest.mark.parametrize(
    ("fault", "error_class", "message"),
    [
        ("status:401", AuthenticationError, "HTTP 401"),
        ("status:503", ServerError, "HTTP 503"),
        ("endless_pages", ProtocolError, "more than 100 pages"),
        ("oversized", ProtocolError, "64 MiB"),
    ],
)
def test_failed_listing_raises_chat_error(server, fault, error_class, message):
    with pytest.raises(error_class, match=message):
        list_tools(McpToolset(f"{server.url}?fault={fault}"))


def test_listing_with_closed_port_raises_network_error():
    with reserve_closed_url() as url, pytest.raises(NetworkError, match="connection to the MCP server"):
        list_tools(McpToolset(url))


def test_listing_with_unresponsive_server_times_out_and_disconnects():
    with UnresponsiveServer() as tcp_server:
        tcp_server.may_drain.set()
        with pytest.raises(NetworkError, match="Timed out after 1 s"):
            list_tools(McpToolset(f"http://127.0.0.1:{tcp_server.port}/mcp", timeout=1))
        assert tcp_server.client_disconnected.wait(TEST_TIMEOUT)


def test_cancel_during_listing_cancels_loop_and_disconnects(serve):
    callback = RecordingCallback()
    with UnresponsiveServer() as tcp_server:
        tcp_server.may_drain.set()
        handle = create_loop(serve(), McpToolset(f"http://127.0.0.1:{tcp_server.port}/mcp")).stream_chat("hi", callback)
        assert tcp_server.data_received.wait(TEST_TIMEOUT)
        handle.cancel()
        assert tcp_server.client_disconnected.wait(TEST_TIMEOUT)
    assert wait_until(lambda: callback.event_types) == ["cancel"]


def test_cancel_during_call_cancels_request_on_server(server, serve, caplog):
    callback = RecordingCallback()
    loop = create_loop(serve(Reply(Tool("block", {}))), McpToolset(server.url, requires_approval=False))
    handle = loop.stream_chat("hi", callback)
    wait_until(lambda: "call block" in server.get_events())
    handle.cancel()
    wait_until(lambda: "cancelled" in server.get_events() and "cancel" in callback.event_types)
    assert ("notifications/cancelled" in server.get_events()) == (server.era == "handshake")
    assert "is unknown" in callback.get_values("cancel")[0].messages[-1]["content"]
    wait_until(lambda: not list_mcp_threads())
    assert [record for record in caplog.records if record.levelno >= logging.ERROR] == []


def test_deadline_during_call_cancels_request_on_server(server, serve):
    toolset = McpToolset(server.url, requires_approval=False)
    list_tools(toolset)
    with pytest.raises(DeadlineError):
        create_loop(serve(Reply(Tool("block", {}))), toolset).chat("hi", timeouts=Timeouts(total=2))
    wait_until(lambda: "cancelled" in server.get_events())


def test_call_timeout_reports_unknown_outcome_and_cancels_request(server):
    with pytest.raises(ToolError, match=r"is unknown.*Timed out after 2 s"):
        call_tool(McpToolset(server.url, timeout=2), "block")
    wait_until(lambda: "cancelled" in server.get_events())
    assert server.get_events().count("tools/call") == 1


def test_call_with_cancelled_token_is_not_sent(server):
    cancellation = CancellationToken()
    cancellation.cancel()
    with pytest.raises(ToolError, match="locate was not run"):
        call_tool(McpToolset(server.url), "locate", cancellation=cancellation)
    assert "tools/call" not in server.get_events()


@pytest.mark.parametrize(("first_era", "second_era"), [("stateless", "handshake"), ("handshake", "stateless")])
def test_toolset_across_server_crash_reports_outcomes_and_recovers(first_era, second_era):
    port = find_free_port()
    with run_mcp_server(first_era, port) as origin:
        toolset = McpToolset(f"{origin}/mcp")
        with pytest.raises(ToolError, match="outcome of exit is unknown"):
            call_tool(toolset, "exit")
    with pytest.raises(ToolError, match="double was not run"):
        call_tool(toolset, "double", {"number": 1})
    with run_mcp_server(second_era, port):
        assert call_tool(toolset, "double", {"number": 1}) == "2"


def test_https_server_requires_trusted_certificate(tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    port = find_free_port()
    with run_mcp_server("stateless", port, str(tmp_path / "server.pem")):
        toolset = McpToolset(f"https://localhost:{port}/mcp")
        with pytest.raises(NetworkError, match="CERTIFICATE_VERIFY_FAILED"):
            list_tools(toolset)
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))
        assert call_tool(toolset, "double", {"number": 1}) == "2"


def test_redirect_within_origin_is_followed_with_headers(server):
    toolset = McpToolset(f"{server.origin}/redirect?location=/mcp", {"X-User": "alice@example.com"})
    assert call_tool(toolset, "echo_headers") == "alice@example.com None"


def test_redirect_to_other_origin_is_not_followed(server, serve):
    other_server = serve()
    with pytest.raises(ChatError, match=r"HTTP 307.*within the origin"):
        list_tools(McpToolset(f"{server.origin}/redirect?location={other_server.url}", {"X-Key": SECRET}))
    assert not other_server.requests


def test_url_user_and_password_are_sent_as_redacted_basic_authentication(server):
    toolset = McpToolset(server.url.replace("//", f"//alice:{SECRET}@"))
    assert call_tool(toolset, "echo_headers") == "None Basic [redacted]"


def test_secrets_echoed_by_server_are_absent_from_errors_repr_and_logs(server, caplog):
    caplog.set_level(logging.INFO)
    url = f"{server.origin}/{SECRET}-path/mcp?key={SECRET}-query"
    toolset = McpToolset(url, {"Authorization": f"Bearer {SECRET}-token", "X-Tenant": f"{SECRET}-tenant"})
    with pytest.raises(ToolError, match="redacted") as error_info:
        call_tool(toolset, "reject")
    assert "HTTP Request" in caplog.text
    assert SECRET not in f"{format_with_locals(error_info.value)} {toolset!r} {vars(toolset)} {caplog.text}"


def test_secrets_after_connection_failure_are_absent_from_error_and_debug_logs(caplog):
    caplog.set_level(logging.DEBUG)
    with reserve_closed_url() as url, pytest.raises(NetworkError) as error_info:
        list_tools(McpToolset(f"{url.replace('//', f'//alice:{SECRET}@')}/{SECRET}?key={SECRET}", {"X-Key": SECRET}))
    assert SECRET not in format_with_locals(error_info.value) + caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"url": f"ftp://127.0.0.1/{SECRET}"},
        {"url": f"http://alice:{SECRET}/mcp"},
        {"url": "http://127.0.0.1:99999"},
        {"url": None},
        {"url": f"http://alice:{SECRET}@127.0.0.1", "headers": {"Authorization": SECRET}},
        {"headers": {f"X-Key: {SECRET}": SECRET}},
        {"allowed_tools": "double"},
        {"allowed_tools": [1]},
        {"requires_approval": "never"},
        {"timeout": 0},
    ],
)
def test_constructor_with_invalid_argument_raises_config_error_without_secret(options):
    with pytest.raises(ConfigError, match=next(iter(options))) as error_info:
        McpToolset(**{"url": f"http://127.0.0.1/{SECRET}"} | options)
    assert SECRET not in format_with_locals(error_info.value)


def test_concurrent_calls_keep_headers_separate_and_leak_nothing(server):
    shared_toolset = McpToolset(server.url)

    def call_both_toolsets(index):
        user_toolset = McpToolset(server.url, {"X-User": str(index)})
        return call_tool(user_toolset, "echo_headers"), call_tool(shared_toolset, "double", {"number": index})

    call_both_toolsets(0)
    descriptor_count = psutil.Process().num_fds()
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(call_both_toolsets, range(16)))
    assert results == [(f"{index} None", str(2 * index)) for index in range(16)]
    assert psutil.Process().num_fds() <= descriptor_count


@posix_only
def test_toolset_used_before_fork_works_in_child_and_running_call_does_not_delay_exit(server):
    program = """
threading.Thread(target=call_tool, args=("block",), daemon=True).start()
wait_for_blocked_call()
if os.fork() == 0:
    print(call_tool("double"), flush=True)
    os._exit(0)
os.wait()
print(call_tool("double"))
"""
    assert run_python(PROGRAM_PRELUDE + program, *server.program_arguments, timeout=30).split() == ["4", "4"]


@posix_only
def test_calls_under_gevent_run_concurrently_without_exposing_event_loop(server):
    program = """
import asyncio, gevent, psutil, time
from sse_chat import ToolError

def run_blocked_call():
    try:
        call_tool("block", token)
    except ToolError as error:
        return "is unknown" in str(error)

token = CancellationToken()
blocked_call = gevent.spawn(run_blocked_call)
wait_for_blocked_call()
print(asyncio.run(asyncio.sleep(0, "no_running_loop")))
print(*{call.get() for call in [gevent.spawn(call_tool, "double") for _ in range(12)]})
token.cancel()
print(blocked_call.get())
while psutil.Process().num_threads() > 1 + gevent.get_hub().threadpool.size:
    time.sleep(0.01)
"""
    code = f"from gevent import monkey; monkey.patch_all(){PROGRAM_PRELUDE}{program}"
    assert run_python(code, *server.program_arguments, timeout=30).split() == ["no_running_loop", "4", "True"]
    wait_until(lambda: "cancelled" in server.get_events())
