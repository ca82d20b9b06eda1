"""Tests of the history that a run sends: rejected content and the context window."""

import json

import pytest

from sse_chat import Router
from sse_chat._types.output import DENIED_RESULT_TEXT
from sse_chat.testing import Reply

from ...support.calls import NO_RETRY, build_raw_reply
from ...support.conversations import REFUND_REPLY, ChatApp, Shop, list_sent_texts


def build_error_reply(code, message):
    return build_raw_reply(json.dumps({"error": {"code": code, "message": message}}), status=400)


def reject_text(rejected_text, build_reply, code="invalid"):
    """Return a FakeServer handler that rejects a request with `rejected_text`, and otherwise calls `build_reply`."""
    error_reply = build_error_reply(code, "private vendor text")
    return lambda request: error_reply if rejected_text.encode() in request.body else build_reply(request)


@pytest.mark.parametrize(("code", "is_cause_known"), [("invalid", False), ("context_length_exceeded", True)])
def test_rejected_question_is_stored_for_browser_and_omitted_from_later_requests(serve, code, is_cause_known):
    server = serve(reject_text("unacceptable", lambda request: Reply("Fine."), code))
    app = ChatApp(server.provider(retry=NO_RETRY), system="Be brief.")
    app.ask_question("unacceptable")
    assert app.get_status() == "failed"
    assert app.get_messages()[-1]["metadata"]["lastRun"]["isQuestionOmitted"] == is_cause_known
    assert "private" not in json.dumps(app.get_messages())
    app.ask_question("second")
    assert list_sent_texts(server) == ["Be brief.", "second"]
    app.ask_question("third")
    assert list_sent_texts(server) == ["Be brief.", "second", "Fine.", "third"]
    assert app.list_texts() == ["unacceptable", "", "second", "Fine.", "third", "Fine."]
    assert len(server.requests) == (3 if is_cause_known else 4)


@pytest.mark.parametrize("status", [400, 404])
def test_questions_rejected_because_of_configuration_are_sent_after_its_repair(serve, status):
    is_misconfigured = True
    server = serve(
        reject_text("unacceptable", lambda request: Reply.error(status) if is_misconfigured else Reply("ok"))
    )
    app = ChatApp(server.provider(retry=NO_RETRY))
    app.ask_question("first")
    app.ask_question("second")
    is_misconfigured = False
    for text in ("third", "unacceptable", "fifth"):
        app.ask_question(text)
    assert list_sent_texts(server) == ["first\n\nsecond\n\nthird", "ok", "fifth"]


def test_rejected_question_is_omitted_after_intervening_server_error(serve):
    server = serve(Reply.error(400), Reply.error(500), Reply.error(400), "ok")
    app = ChatApp(server.provider(retry=NO_RETRY))
    for text in ("unacceptable", "second", "third"):
        app.ask_question(text)
    assert (app.get_status(), list_sent_texts(server)) == ("complete", ["second\n\nthird"])


@pytest.mark.parametrize("code", ["invalid", "content_filter"])
def test_rejected_question_that_denied_pending_call_is_omitted_but_denial_is_sent(serve, code):
    replies = [REFUND_REPLY, Reply("ok")]
    server = serve(reject_text("unacceptable", lambda request: replies.pop(0), code))
    shop = Shop(server.provider(), requires_approval=True)
    for text in ("first", "unacceptable", "third"):
        shop.app.ask_question(text)
    assert (shop.app.get_status(), shop.refunded_ids) == ("complete", [])
    assert list_sent_texts(server) == ["first", "Checking.", DENIED_RESULT_TEXT, "(No reply.)", "third"]


def test_rejected_tool_result_is_replaced_in_later_requests(serve):
    replies = [REFUND_REPLY, Reply("ok"), Reply("ok")]
    server = serve(reject_text("Refunded.", lambda request: replies.pop(0)))
    shop = Shop(server.provider())
    for text in ("first", "second", "third"):
        shop.app.ask_question(text)
    assert (shop.app.get_status(), shop.refunded_ids, len(server.requests)) == ("complete", [7], 5)
    assert "vendor rejected it" in list_sent_texts(server)[2]


def limit_context(build_reply):
    """Return a FakeServer handler that rejects a request of over 3,000 bytes, and otherwise calls `build_reply`."""
    overflow_reply = build_error_reply("context_length_exceeded", "maximum context length exceeded")
    return lambda request: overflow_reply if len(request.body) > 3000 else build_reply(request)


@pytest.mark.parametrize("is_routed", [False, True])
def test_long_conversation_drops_old_turns_and_remembers_size(serve, is_routed):
    server = serve(limit_context(lambda request: Reply("ok")))
    app = ChatApp(Router([server.provider(name="a"), server.provider(name="b")]) if is_routed else server.provider())
    for number in range(30):
        metadata = app.ask_question(f"q{number} {'x' * 400}")[-1]["messageMetadata"]
        assert metadata["status"] == "complete"
    assert metadata == app.get_messages()[-1]["metadata"]
    assert metadata["droppedMessageCount"] == 59 - len(list_sent_texts(server))
    assert len(app.get_messages()) == 60
    assert len(server.requests) <= 34

    app.ask_question(f"huge {'x' * 4000}")
    assert app.get_status() == "failed"
    app.ask_question(f"large {'x' * 2700}")
    assert app.get_status() == "complete"


def test_context_overflow_after_tool_does_not_run_tool_again(serve):
    def build_reply(request):
        last_message = request.json["messages"][-1]
        return Reply("y" * 900, *REFUND_REPLY.steps) if last_message["content"] == "refund" else Reply("ok")

    shop = Shop(serve(limit_context(build_reply)).provider())
    shop.app.ask_question(f"first {'x' * 2000}")
    shop.app.ask_question("refund")
    assert (shop.app.get_status(), shop.refunded_ids) == ("complete", [7])
    assert shop.app.get_messages()[-1]["metadata"]["droppedMessageCount"] == 2


def test_history_limit_of_fallback_model_is_cleared_when_primary_model_responds(serve):
    is_primary_down = False
    primary_server = serve(lambda request: Reply.error(503) if is_primary_down else Reply("ok"))
    fallback_server = serve(limit_context(lambda request: Reply("ok")))
    app = ChatApp(Router([primary_server.provider(name="a", retry=NO_RETRY), fallback_server.provider(name="b")]))
    dropped_counts = []
    for number in range(8):
        is_primary_down = number == 4
        app.ask_question(f"q{number} {'x' * 700}")
        dropped_counts.append(app.get_messages()[-1]["metadata"]["droppedMessageCount"])
    assert [count > 0 for count in dropped_counts] == [False] * 4 + [True] * 2 + [False] * 2
