"""Tests that a stored message equals the message that the real `ai` package builds from the live stream."""

import json
import threading

import pytest

from sse_chat import FunctionTool, ToolError, ToolLoop, Workflow
from sse_chat.testing import Cut, Raw, Reply, Stall, Thinking, Tool, Wait

from ..support.calls import NO_RETRY, encode_chunk
from ..support.conversations import CHAT_ID, ChatApp, list_sent_texts, parse_chunks
from ..support.use_chat import open_use_chat

CITATION_CHUNK = Raw(encode_chunk(annotations=[{"url_citation": {"url": "https://example.com/", "title": "A"}}]))
IMAGE_CHUNK = Raw(encode_chunk(images=[{"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}]))
parametrize_show = pytest.mark.parametrize(
    "show", [["thinking", "tool_call", "tool_result"], ["thinking", "tool_call"], ["tool_result"], []]
)


def get_order(order_id: int):
    if order_id == 0:
        raise ToolError("private error")
    return {"private": order_id}


def refund_order(order_id: int):
    return "private refund"


def build_app(server, show):
    loop = ToolLoop(server.provider(retry=NO_RETRY), [get_order, FunctionTool(refund_order, requires_approval=True)])
    return ChatApp(Workflow(lambda run, request: (run.send("status", [1]), run.answer(loop, request))), show=show)


@parametrize_show
@pytest.mark.parametrize("is_approved", [True, False])
def test_stored_and_resumed_messages_equal_live_message_across_approval(serve, show, is_approved):
    resume_event = threading.Event()
    server = serve(
        Reply(Thinking("Hm."), "Wait", ".", CITATION_CHUNK, *(Tool("get_order", {"order_id": n}) for n in (0, 1))),
        Reply(Tool("refund_order", {"order_id": 1}, id="refund_1"), Tool("get_order", {"order_id": 2})),
        Reply("Almost", Wait(resume_event), " done.", IMAGE_CHUNK, CITATION_CHUNK),
    )
    app = build_app(server, show)
    with app.run_server() as api_url, open_use_chat(7, api_url) as chat:
        assert chat.send_message("Hi").wait_until_finished()["messages"] == app.get_messages()
        chat.respond_to_approval("refund_1", is_approved).wait_for_text("Almost")
        with open_use_chat(7, api_url, messages=app.get_messages()) as reloaded_chat:
            reloaded_chat.resume_stream().wait_for_text("Almost")
            resume_event.set()
            resumed_messages = reloaded_chat.wait_until_finished()["messages"]
        live_messages = chat.wait_until_finished()["messages"]
    assert app.get_status() == "complete"
    assert live_messages == app.get_messages()
    assert resumed_messages == app.get_messages()
    assert ("private" in json.dumps(live_messages)) is ("tool_result" in show)
    assert ("Hm." in json.dumps(live_messages)) is ("thinking" in show)


@pytest.mark.parametrize(
    ("reply", "expected_status"),
    [
        (Reply("a", Stall()), "stopped"),
        (Reply("a", Cut()), "failed"),
        (Reply(status=500), "failed"),
        (Reply("a", finish_reason="length"), "truncated"),
    ],
)
def test_stored_incomplete_message_equals_live_message(serve, reply, expected_status):
    app = ChatApp(serve(reply).provider(retry=NO_RETRY))
    with app.run_server() as api_url, open_use_chat(7, api_url) as chat:
        chat.send_message("Hi")
        if expected_status == "stopped":
            chat.wait_for_text('"text": "a"')
            app.send_request("POST", f"/{CHAT_ID}/stop")
        state = chat.wait_until_finished()
    assert state["messages"] == app.get_messages()
    assert (app.get_status(), state["status"] == "error") == (expected_status, expected_status == "failed")


def test_browser_tool_output_extends_message_once(serve):
    server = serve(Reply(Tool("get_location", id="call_1")), "You are in Oslo.")
    app = ChatApp(server.provider(), tools=[{"type": "function", "function": {"name": "get_location"}}])
    with app.run_server() as api_url, open_use_chat(7, api_url) as chat:
        state = chat.send_message("Where am I?").wait_until_finished()
    assert (state["messages"], state["clientToolNames"]) == (app.get_messages(), ["get_location"])
    message = state["messages"][-1]
    message["parts"][-1] |= {"state": "output-available", "output": {"city": "Oslo"}}
    assert parse_chunks(app.post_message(message))[0]["messageId"] == message["id"]
    assert list_sent_texts(server)[-1] == '{"city":"Oslo"}'
    assert app.get_messages()[-1]["parts"][:2] == message["parts"]
    assert app.post_message(message).status_code == 409
