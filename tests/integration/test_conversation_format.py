"""Tests that the service reads and continues version 1 of the stored format, which conversation_tables_v1.sql holds."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from sse_chat import FunctionTool, ToolLoop, Usage, providers
from sse_chat._protocols.message_helpers import hash_state_scope
from sse_chat._types.output import DENIED_RESULT_TEXT, NOT_RUN_RESULT_TEXT
from sse_chat.conversations import ConversationService, RequestRejected
from sse_chat.conversations._responses import UNKNOWN_OUTCOME_TEXT
from sse_chat.testing import Reply
from sse_chat.wsgi import MemoryStore, StreamHub

from ..support.conversation_stores import create_database, open_sql_store
from ..support.conversations import build_question

DUMP_PATH = Path(__file__).with_name("conversation_tables_v1.sql")
STEP_START = {"type": "step-start"}
IMAGE_DATA = "iVBORw0KGgo="


class AnthropicWithDefaultScope(providers.Anthropic):
    """A provider that accepts the signatures of Anthropic's public endpoint, although its `base_url` is local."""

    state_scope = hash_state_scope("api.anthropic.com", 443)


def build_text_part(text):
    return {"type": "text", "text": text, "state": "done"}


def build_reasoning_part(text):
    return {"type": "reasoning", "id": "1", "text": text, "state": "done"}


def build_tool_part(name, call_id, state, **fields):
    part = {"type": f"tool-{name}", "toolCallId": call_id, "state": state}
    return {**part, "input": {"order_id": 7}, "providerExecuted": True, **fields}


def build_response(message_id, status, token_counts, *parts):
    usage = dict(zip(("prompt_tokens", "completion_tokens", "total_tokens"), token_counts, strict=True))
    has_tool_results = any("output" in part for part in parts)
    metadata = {"status": status, "usage": usage, "droppedMessageCount": 0, "hasToolResults": has_tool_results}
    return {"id": message_id, "role": "assistant", "parts": [STEP_START, *parts], "metadata": metadata}


ORDER_MESSAGES = [
    build_question("Where is order 7?", "question-1"),
    build_response(
        "0198df1bb2aa73c89e5ee86c1871b4e3",
        "complete",
        (50, 13, 63),
        build_reasoning_part("Look it up."),
        build_tool_part("get_order", "call_1", "output-available", output={"status": "shipped"}),
        STEP_START,
        build_text_part("It has shipped 🙂"),
    ),
    {
        "id": "question-2",
        "role": "user",
        "parts": [
            {
                "type": "file",
                "mediaType": "image/png",
                "filename": "box.png",
                "url": f"data:image/png;base64,{IMAGE_DATA}",
            },
            {"type": "text", "text": "It's damaged."},
        ],
    },
    build_response(
        "0198df1bb2cb77c7a92430d3f86f6340",
        "awaiting_approval",
        (40, 8, 48),
        build_reasoning_part("The box is damaged."),
        build_text_part("I can refund it."),
        build_tool_part("refund", "call_2", "approval-requested", approval={"id": "call_2"}),
    ),
]
RETURNS_MESSAGES = [
    build_question("What is the return policy?", "question-1"),
    build_response("0198df1bb71c72ba9a667bbee542ed3a", "interrupted", (0, 0, 0), build_text_part("Returns are")),
]


def refund_order(order_id: int):
    return f"Refunded order {order_id}."


@pytest.fixture
def database(request):
    with create_database(request, "sqlite") as database:
        with closing(sqlite3.connect(database.engine.url.database)) as connection:
            connection.executescript(DUMP_PATH.read_text("utf-8"))
        yield database


@pytest.fixture
def server(serve):
    return serve(Reply(" free.", usage=Usage(1, 2, 3)))


@pytest.fixture(params=["sqlalchemy", "django"])
def service(request, database, server):
    refund_tool = FunctionTool(refund_order, name="refund", requires_approval=True)
    loop = ToolLoop(server.provider(AnthropicWithDefaultScope), [refund_tool])
    with open_sql_store(request.param, database) as store:
        yield ConversationService(loop, store, StreamHub(MemoryStore()), ["thinking", "tool_call", "tool_result"])


def post_message(service, message):
    """Post `message` to the conversation "order", and wait for the end of the response."""
    b"".join(service.post_message("alice", json.dumps({"id": "order", "message": message}).encode()))


def test_version_1_tables_have_current_schema(request, database):
    with create_database(request, "sqlite") as new_database, open_sql_store("sqlalchemy", new_database) as store:
        store.sum_usage("alice", 0)  # creates the tables
        assert database.describe_schema() == new_database.describe_schema()


def test_version_1_tables_yield_expected_messages_list_and_usage(service):
    assert service.list_messages("alice", "order") == ORDER_MESSAGES
    assert service.list_messages("alice", "returns") == RETURNS_MESSAGES
    assert [tuple(entry.values()) for entry in service.list_conversations("alice")["conversations"]] == [
        ("returns", "What is the return policy?", "2025-08-25T02:43:12.284+00:00", "2025-08-25T02:43:12.284+00:00"),
        ("order", "Where is order 6?", "2025-08-25T02:43:11.063+00:00", "2025-08-25T02:43:11.179+00:00"),
    ]
    assert service.get_usage("alice") == Usage(100, 26, 126)


def test_version_1_approval_runs_tool_and_sends_signed_thinking(service, server):
    decision = {"state": "approval-responded", "approval": {"id": "call_2", "approved": True}}
    post_message(service, {**ORDER_MESSAGES[-1], "parts": [decision]})
    sent_messages = server.requests[-1].json["messages"]
    assert "order 6" not in str(sent_messages).lower()
    assert sent_messages[4]["content"][0]["source"]["data"] == IMAGE_DATA
    assert [sent_messages[index]["content"][0] for index in (1, 5)] == [
        {"type": "thinking", "thinking": text, "signature": "fake-signature"}
        for text in ("Look it up.", "The box is damaged.")
    ]
    response = service.list_messages("alice", "order")[-1]
    assert response["metadata"].pop("models") == [{"provider": "anthropic", "model": "fake"}]
    assert response["metadata"].pop("lastRun")["finishReason"] == "stop"
    assert response == build_response(
        ORDER_MESSAGES[-1]["id"],
        "complete",
        (41, 10, 51),
        *ORDER_MESSAGES[-1]["parts"][1:3],
        build_tool_part("refund", "call_2", "output-available", output=refund_order(7), approval=decision["approval"]),
        STEP_START,
        build_text_part(" free."),
    )
    assert service.get_usage("alice") == Usage(101, 28, 129)
    with pytest.raises(RequestRejected):
        post_message(service, {**ORDER_MESSAGES[-1], "parts": [decision]})


def test_version_1_interrupted_response_continues_as_same_message(service, server):
    b"".join(service.continue_response("alice", "returns"))
    assert "Returns are" in str(server.requests[-1].json["messages"])
    _, response = service.list_messages("alice", "returns")
    assert (response["id"], response["metadata"]["status"]) == (RETURNS_MESSAGES[1]["id"], "complete")
    assert "".join(part.get("text", "") for part in response["parts"]) == "Returns are free."


def test_version_1_tables_tolerate_usage_field_of_later_release(service, database):
    with closing(sqlite3.connect(database.engine.url.database)) as connection, connection:
        connection.execute("""UPDATE sse_chat_message SET data = replace(data, '"usage":{', '"usage":{"later":1,')""")
    assert service.list_messages("alice", "order") == ORDER_MESSAGES


def test_stored_result_texts_are_unchanged():
    """Readers of stored histories compare tool results with these texts."""
    assert DENIED_RESULT_TEXT == "The user did not allow this, so the tool was not run."
    assert NOT_RUN_RESULT_TEXT == "The response ended before this call, so the tool was not run."
    assert UNKNOWN_OUTCOME_TEXT == (
        "The outcome of this call is unknown: the server was interrupted, and the tool may or may not have run. "
        "Do not call it again before you have checked, or have asked the user."
    )


def test_version_1_failed_regeneration_yields_previous_response_with_its_report(service):
    _, response = service.list_messages("bob", "retry")
    assert response["parts"] == [STEP_START, build_text_part("Hello")]
    assert response["metadata"]["models"] == [{"provider": "openai-compatible", "model": "fake"}]
    assert response["metadata"]["lastRun"]["finishReason"] == "stop"
