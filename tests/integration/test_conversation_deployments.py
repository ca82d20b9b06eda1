"""Tests of the applications in docs/support-chat.md with killed and paused workers, no database, and Redis."""

import json
import threading
import time
from contextlib import ExitStack

import pytest

from sse_chat import providers
from sse_chat.conversations._responses import UNKNOWN_OUTCOME_TEXT
from sse_chat.testing import Reply, Stall, Wait

from ..support import vendor_rules
from ..support.calls import wait_until
from ..support.postgres import postgres_server, run_postgres  # noqa: F401
from ..support.programs import posix_only
from ..support.support_app import FRAMEWORKS, Customer, ScriptedModel, SupportProject
from ..support.use_chat import summarize_parts

pytestmark = posix_only
MAX_INTERRUPTION_DELAY = 15
"""The documented number of seconds after a SIGKILL within which a message is "interrupted"."""
STATUS_POLL_INTERVAL = 0.1
GUNICORN_OPTIONS = "--preload --timeout 0"
"""Without a timeout, the master process does not kill a paused worker."""
LOOKUP_PARTS = [("text", "Checking."), ("tool-get_order_status", "(Not shown.)")]


class WorkerFailures:
    """Three runs on `server`: two in a worker that is killed, and one in a worker that is paused.

    The constructor starts the runs, and adds their clients to `exit_stack`.
    """

    def __init__(self, server, exit_stack):
        self.tool_customer = Customer(server)
        self.text_customer = Customer(server)
        self.paused_customer = Customer(server)
        self.resume_event = threading.Event()
        tool_chat = exit_stack.enter_context(self.tool_customer.open_chat())
        text_chat = exit_stack.enter_context(self.text_customer.open_chat())
        self.paused_chat = exit_stack.enter_context(self.paused_customer.open_chat())
        with server.route_to_worker(0) as self._killed_worker:
            self._start_blocked_refund(self.tool_customer, tool_chat)
            self._start_stalled_text(self.text_customer, text_chat)
        with server.route_to_worker(1) as self.paused_worker:
            customer = self.paused_customer
            customer.set_model_replies(Reply("Old", Wait(self.resume_event), " text", customer.lookup_call), "New text")
            self.paused_chat.send_message(customer.question).wait_for_text("Old")
            self.paused_worker.suspend()

    def _start_blocked_refund(self, customer, chat):
        customer.set_model_replies(Reply("Checking.", customer.lookup_call), Reply(customer.refund_call), "Unknown.")
        customer.refund_block_file.touch()
        chat.send_message(customer.question).wait_until_finished()
        chat.respond_to_approval("refund_1", True)
        wait_until(lambda: "refund_order" in customer.list_started_tools())

    def _start_stalled_text(self, customer, chat):
        customer.set_model_replies(Reply("Checking.", customer.lookup_call), Reply("It is", Stall()), "Yes.")
        chat.send_message(customer.question).wait_for_text("It is")

    def kill_worker_after_checkpoint(self):
        wait_until(lambda: "It is" in json.dumps(self.text_customer.fetch_messages()))
        self._killed_worker.kill()
        self._deadline = time.monotonic() + MAX_INTERRUPTION_DELAY
        self.tool_customer.refund_block_file.unlink()

    def wait_until_interrupted(self):
        for customer in (self.tool_customer, self.text_customer, self.paused_customer):
            while customer.fetch_status() != "interrupted":
                assert time.monotonic() < self._deadline, f"not interrupted after {MAX_INTERRUPTION_DELAY} s"
                time.sleep(STATUS_POLL_INTERVAL)


@pytest.fixture(scope="module")
def failures_by_framework(tmp_path_factory, postgres_server):  # noqa: F811
    """Yield a WorkerFailures for each framework, after one shared wait for all leases to expire."""
    with ExitStack() as exit_stack:
        servers = [start_server(name, tmp_path_factory, postgres_server, exit_stack, 3) for name in FRAMEWORKS]
        all_failures = [WorkerFailures(server, exit_stack) for server in servers]
        for failures in all_failures:
            failures.kill_worker_after_checkpoint()
        for failures in all_failures:
            failures.wait_until_interrupted()
        yield dict(zip(FRAMEWORKS, all_failures, strict=True))


@pytest.fixture(params=FRAMEWORKS)
def failures(request, failures_by_framework):
    return failures_by_framework[request.param]


def start_server(framework, tmp_path_factory, database_server, exit_stack, worker_count):
    """Deploy the application for `framework` on `database_server` until `exit_stack` closes, and return its server."""
    upstream = exit_stack.enter_context(ScriptedModel())
    project = SupportProject(framework, tmp_path_factory.mktemp("shop"), database_server, upstream)
    return exit_stack.enter_context(project.run_server(worker_count, GUNICORN_OPTIONS))


def send_follow_up(customer):
    """Reload the conversation of `customer`, and assert that a new question gets a response from a valid request."""
    with customer.open_chat() as chat:
        state = chat.send_message("And now?").wait_until_finished()
    assert state["messages"] == customer.fetch_messages()
    assert [message["metadata"]["status"] for message in state["messages"][1::2]] == ["interrupted", "complete"]
    vendor_rules.validate_request_body(providers.OpenAICompatible, customer.list_model_requests()[-1].json)


def test_paused_worker_with_expired_lease_cannot_overwrite_successor(failures):
    customer = failures.paused_customer
    assert customer.send_request("POST", "/chat-1/continue")[0] == 200
    successor_messages = customer.fetch_messages()
    assert customer.fetch_status() == "complete"
    assert "New text" in json.dumps(successor_messages)
    failures.resume_event.set()
    failures.paused_worker.resume()
    assert failures.paused_chat.wait_until_finished()["status"] == "error"
    assert customer.fetch_messages() == successor_messages
    assert customer.list_started_tools() == []


def test_sigkill_inside_tool_keeps_call_and_reports_unknown_outcome_without_rerun(failures):
    customer = failures.tool_customer
    question, response = customer.fetch_messages()
    assert question["parts"] == [{"type": "text", "text": customer.question}]
    assert summarize_parts({"messages": [response]})[:-1] == LOOKUP_PARTS
    refund_part = response["parts"][-1]
    assert (refund_part["state"], refund_part["input"]) == ("output-error", {"order_id": customer.order_id})

    refund_part |= {"state": "approval-responded", "approval": {"id": "refund_1", "approved": True}}
    assert customer.send_request("POST", "", {"id": "chat-1", "messages": [response]})[0] == 409
    send_follow_up(customer)
    lookup_result, refund_result = customer.list_tool_results()
    assert lookup_result == "delivered"
    assert UNKNOWN_OUTCOME_TEXT in refund_result
    assert customer.list_started_tools() == ["get_order_status", "refund_order"]


def test_sigkill_during_text_keeps_question_result_and_partial_text(failures):
    customer = failures.text_customer
    question, response = customer.fetch_messages()
    assert question["parts"] == [{"type": "text", "text": customer.question}]
    assert summarize_parts({"messages": [response]}) == [*LOOKUP_PARTS, ("text", "It is")]
    send_follow_up(customer)
    sent_texts = [message["content"] for message in customer.list_model_requests()[-1].json["messages"][1:]]
    assert sent_texts == [customer.question, "Checking.", "delivered", "It is", "And now?"]
    assert customer.list_started_tools() == ["get_order_status"]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_question_with_postgres_stopped_returns_503_without_model_call(framework, tmp_path_factory):
    with ExitStack() as exit_stack:
        with run_postgres() as database_server:
            customer = Customer(start_server(framework, tmp_path_factory, database_server, exit_stack, 2))
            assert customer.fetch_messages() == []
        with customer.open_chat(messages=[]) as chat:
            state = chat.send_message(customer.question).wait_until_finished()
        assert "database" in state["error"]
        assert customer.send_request("POST", "", {"id": "chat-1", "messages": state["messages"]})[0] == 503
        assert customer.server.project.upstream.requests == []


def test_two_servers_with_redis_store_share_approval_resume_and_stop(tmp_path, postgres_server, redis_server):  # noqa: F811
    with ScriptedModel() as upstream:
        project = SupportProject("flask", tmp_path, postgres_server, upstream, redis_server.url)
        with project.run_server(1) as first_server, project.run_server(1) as second_server:
            customer = Customer(first_server)
            customer.set_model_replies(Reply(customer.refund_call), Reply("It is", Stall()))
            with customer.open_chat() as chat:
                chat.send_message(customer.question).wait_until_finished()
            customer.server = second_server
            with customer.open_chat() as approving_chat:
                approving_chat.respond_to_approval("refund_1", True).wait_for_text("It is")
                customer.server = first_server
                with customer.open_chat() as resuming_chat:
                    resuming_chat.resume_stream().wait_for_text("It is")
                    assert customer.stop_response()
                    messages = resuming_chat.wait_until_finished()["messages"]
                assert approving_chat.wait_until_finished()["messages"] == messages == customer.fetch_messages()
            assert customer.fetch_status() == "stopped"
            assert customer.list_tool_results() == ["Refunded."]
            assert customer.list_started_tools() == ["refund_order"]
