"""Tests of `on_message`, which receives each history message as soon as it is final."""

import json
import signal
import subprocess
import sys
import threading

import flask
import pytest
import sqlalchemy
from flask_sqlalchemy import SQLAlchemy

from sse_chat import CallbackError, ToolError, ToolLoop, TooManyTurnsError, Workflow
from sse_chat.testing import Cut, Reply, Tool
from sse_chat.wsgi import MemoryStore, StreamHub

from ...support.calls import NO_RETRY, TEST_TIMEOUT, RecordingCallback, run_stream

TWO_CALLS = Reply("Wait.", Tool("send_email", id="first"), Tool("send_email", id="second"))
KILLED_PROGRAM = """
import json, os, signal, sys
from sse_chat import StreamCallback, ToolLoop, providers

class Writer(StreamCallback):
    def on_message(self, message):
        print(json.dumps(message), flush=True)

def send_email():
    os.kill(os.getpid(), signal.SIGKILL)

ToolLoop(providers.OpenAICompatible("m", base_url=sys.argv[1]), [send_email]).stream_chat("Go.", Writer()).result()
"""


class MessageRecorder(RecordingCallback):
    """A RecordingCallback whose `on_message` raises for the message at `failing_index`, and which provides a tool."""

    def __init__(self, failing_index=None):
        super().__init__()
        self._failing_index = failing_index

    def on_message(self, message):
        if len(self.get_values("message")) == self._failing_index:
            raise OSError("The database is down")
        self._record_event("message", message)

    def send_email(self):
        self._record_event("execution", None)
        return "Sent."

    def list_writes_and_executions(self):
        return [event_type for event_type in self.event_types if event_type in ("message", "execution")]


def wrap_in_workflow(client):
    return Workflow(lambda run, request: run.answer(client, request))


@pytest.mark.parametrize(
    ("reply", "expected_types"),
    [
        (Reply("a", Tool("f")), ["content", "message", "tool_call", "complete"]),
        (Reply("a", Cut()), ["content", "message", "error"]),
        (Reply(Cut()), ["error"]),
    ],
)
def test_provider_delivers_message_once_before_tool_calls_and_terminal_callback(serve, reply, expected_types):
    recorder = MessageRecorder()
    result, _ = run_stream(serve(reply).provider(retry=NO_RETRY), recorder)
    assert recorder.event_types == expected_types
    assert recorder.get_values("message") == ([result.message] if result.content else [])


@pytest.mark.parametrize("wrap_client", [lambda client: client, wrap_in_workflow])
def test_loop_delivers_calls_before_and_each_result_after_execution(serve, wrap_client):
    recorder = MessageRecorder()
    result, _ = run_stream(wrap_client(ToolLoop(serve(TWO_CALLS, "Done.").provider(), [recorder.send_email])), recorder)
    assert recorder.list_writes_and_executions() == ["message", *["execution", "message"] * 2, "message"]
    assert recorder.get_values("message") == result.messages


@pytest.mark.parametrize("wrap_client", [lambda client: client, wrap_in_workflow])
@pytest.mark.parametrize(("failing_index", "expected_execution_count"), [(0, 0), (1, 1), (3, 2)])
def test_on_message_that_raises_fails_call_and_runs_no_further_tool(
    serve, wrap_client, failing_index, expected_execution_count
):
    recorder = MessageRecorder(failing_index)
    _, error = run_stream(wrap_client(ToolLoop(serve(TWO_CALLS, "Done.").provider(), [recorder.send_email])), recorder)
    assert (type(error), type(error.__cause__)) == (CallbackError, OSError)
    assert len(recorder.get_values("execution")) == expected_execution_count
    assert [message["content"] for message in error.partial.messages].count("Sent.") == expected_execution_count


@pytest.mark.parametrize(("failing_index", "expected_execution_count"), [(0, 0), (1, 1)])
def test_on_message_that_raises_stops_own_loop(serve, failing_index, expected_execution_count):
    recorder = MessageRecorder(failing_index)
    model = serve(TWO_CALLS).provider()

    def run_own_loop(run, request):
        for call in run.answer(model, request).tool_calls:
            run.add_tool_result(call, recorder.send_email())

    _, error = run_stream(Workflow(run_own_loop), recorder)
    assert type(error) is CallbackError
    assert len(recorder.get_values("execution")) == expected_execution_count


def test_delivered_calls_that_never_start_get_error_result(serve):
    recorder = MessageRecorder()
    result, error = run_stream(ToolLoop(serve(TWO_CALLS).provider(), [recorder.send_email], max_turns=1), recorder)
    assert type(error) is TooManyTurnsError
    assert recorder.get_values("message") == result.messages
    assert ["was not run" in message["content"] for message in result.messages] == [False, True, True]


@pytest.mark.parametrize("failing_index", [None, 2])
def test_workflow_delivers_written_text_as_one_message(serve, failing_index):
    model = serve("b").provider()
    recorder = MessageRecorder(failing_index)
    workflow = Workflow(
        lambda run, request: (run.write("a"), run.write("a"), run.answer(model, request), run.write("c"))
    )
    _, error = run_stream(workflow, recorder)
    assert [message["content"] for message in recorder.get_values("message")] == ["aa", "b", "c"][:failing_index]
    assert (error is None) is (failing_index is None)


def test_commit_in_on_message_excludes_changes_of_failed_tool(serve, tmp_path):
    app = flask.Flask(__name__)
    app.config["SQLALCHEMY_DATABASE_URI"] = f"sqlite:///{tmp_path}/app.db"
    database = SQLAlchemy(app)
    rows = database.Table("rows", sqlalchemy.Column("source", sqlalchemy.Text))

    def send_email():
        database.session.execute(rows.insert().values(source="failed tool"))
        raise ToolError("The address is invalid.")

    def store_message(message):
        database.session.execute(rows.insert().values(source=message["role"]))
        database.session.commit()

    hub = StreamHub(MemoryStore())
    loop = ToolLoop(serve(Reply(Tool("send_email")), "Done.").provider(), [send_email])
    with app.test_request_context():
        database.create_all()
        assert b"event: done" in b"".join(hub.relay(hub.start(loop, "Go.", on_message=store_message)))
        assert list(database.session.scalars(rows.select())) == ["assistant", "tool", "assistant"]


def test_history_from_process_killed_inside_tool_reports_call_and_does_not_repeat_it(serve):
    server = serve(Reply(Tool("send_email")), "Done.")
    command = [sys.executable, "-c", KILLED_PROGRAM, server.url]
    process = subprocess.run(command, capture_output=True, timeout=3 * TEST_TIMEOUT)
    assert process.returncode == -signal.SIGKILL
    recorder = MessageRecorder()
    history = [{"role": "user", "content": "Go."}, *map(json.loads, process.stdout.splitlines())]
    assert ToolLoop(server.provider(), [recorder.send_email]).chat(history).content == "Done."
    assert "was not run or did not finish" in server.requests[-1].json["messages"][-1]["content"]
    assert recorder.events == []


def test_on_message_after_other_callback_raises_receives_results_of_running_tools(serve):
    barrier = threading.Barrier(2)

    class FailingRecorder(MessageRecorder):
        def on_tool_result(self, call, output):
            raise OSError("The browser has disconnected")

        def send_email(self):
            barrier.wait(TEST_TIMEOUT)
            return "Sent."

    recorder = FailingRecorder()
    loop = ToolLoop(serve(TWO_CALLS).provider(), [recorder.send_email], max_concurrent_tools=2)
    _, error = run_stream(loop, recorder)
    assert type(error) is CallbackError
    assert recorder.get_values("message") == error.partial.messages
    assert [message["content"] for message in error.partial.messages] == ["Wait.", "Sent.", "Sent."]
