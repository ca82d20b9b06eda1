"""Tests of `max_concurrent_tools` and `get_tool_context`."""

import contextvars
import threading

import flask
import pytest
from flask_sqlalchemy import SQLAlchemy

from sse_chat import CallbackError, ConfigError, StreamAsyncExecutor, StreamCancelled, ToolLoop, get_tool_context
from sse_chat.testing import Reply, Tool

from ...support.calls import TEST_TIMEOUT, wait_until


def build_calls(count):
    return Reply(*(Tool("run_job", {"number": number}, id=f"call_{number}") for number in range(count)))


def list_results(result):
    return [message["content"] for message in result.messages if message["role"] == "tool"]


def test_concurrent_tools_on_pool_of_one_overlap_and_keep_call_order_and_context(serve):
    current_user = contextvars.ContextVar("current_user")
    current_user.set("user_1")
    finished_events = [threading.Event() for _ in range(8)]

    def run_job(number: int):
        if number < 7:
            assert finished_events[number + 1].wait(TEST_TIMEOUT)
        finished_events[number].set()
        return f"{get_tool_context().call_id} {current_user.get()}"

    with StreamAsyncExecutor(1, max_queue=0) as executor:
        loop = ToolLoop(serve(build_calls(8), "Done.").provider(executor=executor), [run_job], max_concurrent_tools=8)
        result = loop.stream_chat("Go.").result(TEST_TIMEOUT)
    assert list_results(result) == [f"call_{number} user_1" for number in range(8)]


@pytest.mark.parametrize("max_concurrent_tools", [1, 3])
def test_concurrent_tools_use_at_most_max_concurrent_tools_threads(serve, max_concurrent_tools):
    barrier = threading.Barrier(max_concurrent_tools)
    threads = set()

    def run_job(number: int):
        threads.add(threading.current_thread())
        return barrier.wait(TEST_TIMEOUT)

    ToolLoop(serve(build_calls(9), "Done.").provider(), [run_job], max_concurrent_tools=max_concurrent_tools).chat(
        "Go."
    )
    assert len(threads) == max_concurrent_tools
    assert (threading.current_thread() in threads) is (max_concurrent_tools == 1)


def test_concurrent_tools_have_separate_database_sessions_and_see_request(serve):
    app = flask.Flask(__name__)
    app.config["SQLALCHEMY_DATABASE_URI"] = "sqlite://"
    database = SQLAlchemy(app)
    barrier = threading.Barrier(3)
    sessions = []

    def run_job(number: int):
        sessions.append(database.session())
        barrier.wait(TEST_TIMEOUT)
        return flask.request.path

    loop = ToolLoop(serve(build_calls(3), "Done.").provider(), [run_job], max_concurrent_tools=3)
    with app.test_request_context("/chat"):
        sessions.append(database.session())
        assert list_results(loop.chat("Go.")) == ["/chat"] * 3
    assert len(set(sessions)) == 4


def test_stop_lets_running_tools_finish_and_starts_no_other(serve):
    barrier = threading.Barrier(3)

    def run_job(number: int):
        context = get_tool_context()
        assert not context.cancelled
        barrier.wait(TEST_TIMEOUT)
        wait_until(lambda: context.cancelled)
        return f"stopped {number}"

    handle = ToolLoop(serve(build_calls(4)).provider(), [run_job], max_concurrent_tools=2).stream_chat("Go.")
    barrier.wait(TEST_TIMEOUT)
    handle.cancel()
    with pytest.raises(StreamCancelled) as error_info:
        handle.result(TEST_TIMEOUT)
    partial_result = error_info.value.partial
    assert list_results(partial_result) == ["stopped 0", "stopped 1"]
    assert len(partial_result.messages[0]["tool_calls"]) == 2


def test_failing_tool_keeps_result_of_tool_that_is_still_running(serve):
    barrier = threading.Barrier(2)

    def run_job(number: int):
        barrier.wait(TEST_TIMEOUT)
        return 1 / number

    with pytest.raises(CallbackError) as error_info:
        ToolLoop(serve(build_calls(2)).provider(), [run_job], max_concurrent_tools=2).chat("Go.")
    assert type(error_info.value.__cause__) is ZeroDivisionError
    assert list_results(error_info.value.partial) == ["The tool failed. It may have done part of its work.", "1.0"]


def test_get_tool_context_outside_tool_raises():
    with pytest.raises(ConfigError, match="only inside a tool"):
        get_tool_context()
