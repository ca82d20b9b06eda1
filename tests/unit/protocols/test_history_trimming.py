"""Tests of the `max_history_tokens` option."""

from copy import deepcopy
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sse_chat import ChatRequest, ConfigError, RateLimit, Router, ToolLoop, Workflow, estimate_tokens
from sse_chat._protocols.history_trimming import trim_history
from sse_chat.testing import Reply, Tool

from ...support.calls import NO_RETRY, TEST_TIMEOUT, capture_result
from ...support.protocols import PROTOCOL_PROVIDERS, build_message
from ...support.scaling import assert_linear_time

SYSTEM_MESSAGE = build_message("system", "Be brief.")
QUESTION = build_message("user", "Last question")


def build_call_message(call_id):
    return build_message("assistant", None, tool_calls=[{"id": call_id, "function": {"name": "f", "arguments": "{}"}}])


def build_turn(number, turn_type="text", length=64):
    """Return the messages of turn `number`, whose question has 20 tokens and whose response has `length` characters."""
    question = build_message("user", f"Question {number}".ljust(64, "."))
    response = build_message("assistant", "a" * length)
    result = build_message("tool", "é" * length, tool_call_id="c")
    return {
        "text": [question, response],
        "tool": [question, build_call_message("c"), result, response],
        "late result": [question, build_call_message("c"), build_message("user", "Hello?"), result, response],
        "blank question": [build_message("user", " "), response],
    }[turn_type]


def build_history(turn_count, turn_type="text"):
    messages = [message for number in range(turn_count) for message in build_turn(number, turn_type)]
    return [SYSTEM_MESSAGE, *messages, QUESTION]


def trim_messages(messages, max_tokens):
    return list(trim_history(ChatRequest(messages, max_history_tokens=max_tokens))[0].messages)


@given(
    turns=st.lists(
        st.tuples(st.sampled_from(["text", "tool", "late result", "blank question"]), st.integers(1, 400)), max_size=30
    ),
    max_tokens=st.integers(15, 2000),
)
def test_trimmed_history_with_any_turns_fits_limit_and_starts_at_question(turns, max_tokens):
    history = [message for number, turn in enumerate(turns) for message in build_turn(number, *turn)]
    messages = [SYSTEM_MESSAGE, *history, QUESTION]
    trimmed_messages = trim_messages(messages, max_tokens)
    assert estimate_tokens(trimmed_messages) <= max_tokens
    assert trimmed_messages == [SYSTEM_MESSAGE, *messages[1 - len(trimmed_messages) :]]
    if estimate_tokens(messages) <= max_tokens:
        assert trimmed_messages == messages
    else:
        assert trimmed_messages[1]["content"].startswith(("Question", "Last question"))


def test_history_exactly_at_limit_is_unchanged():
    messages = [build_message("assistant", "Hi!"), *build_history(5, "tool")]
    assert trim_messages(messages, estimate_tokens(messages)) == messages
    assert len(trim_messages(messages, estimate_tokens(messages) - 1)) < len(messages)


@pytest.mark.parametrize("turn_type", ["text", "tool", "late result"])
def test_growing_conversation_keeps_first_message_for_many_turns(turn_type):
    max_tokens = 30 * estimate_tokens(build_turn(0, turn_type))
    first_questions = []
    for turn_count in range(30, 120):
        trimmed_messages = trim_messages(build_history(turn_count, turn_type), max_tokens)
        assert max_tokens / 2 <= estimate_tokens(trimmed_messages) <= max_tokens
        first_questions.append(trimmed_messages[1]["content"])
    repetition_counts = [len(list(group)) for _, group in groupby(first_questions)]
    assert len(repetition_counts) > 3
    assert min(repetition_counts[1:-1]) >= 13


def test_system_messages_among_dropped_turns_are_retained():
    developer_message = build_message("developer", "d" * 200)
    messages = [SYSTEM_MESSAGE, *build_turn(0), developer_message, *build_turn(1), QUESTION]
    assert trim_messages(messages, 80) == [SYSTEM_MESSAGE, developer_message, QUESTION]


def test_result_after_last_question_retains_its_call():
    last_turn = build_turn(1, "late result")[:-1]
    assert trim_messages([*build_turn(0), *last_turn], 10) == last_turn


@pytest.mark.parametrize("turn_type", ["text", "late result"])
def test_trimming_long_history_takes_linear_time(turn_type):
    def build_request(turn_count):
        return ChatRequest(build_history(turn_count, turn_type), max_history_tokens=10 * turn_count)

    assert_linear_time(trim_history, build_request, 8000)


@pytest.mark.parametrize("is_routed", [False, True])
@pytest.mark.parametrize("method_name", ["chat", "stream"])
@pytest.mark.parametrize("reply", ["a", Reply.error(400)], ids=["success", "failure"])
def test_call_with_limit_sends_trimmed_history_and_reports_count(serve, is_routed, method_name, reply):
    records = []
    server = serve(reply)
    # The rate limit would reject the untrimmed history.
    provider = server.provider(observers=[records.append], retry=NO_RETRY, rate_limit=RateLimit(tokens=300))
    client = Router([provider]) if is_routed else provider
    messages = build_history(50)
    original_messages = deepcopy(messages)

    def call_client():
        outcome = getattr(client, method_name)(messages, max_history_tokens=200)
        return outcome if method_name == "chat" else outcome.result(TEST_TIMEOUT)

    result, _ = capture_result(call_client)
    sent_messages = server.requests[0].json["messages"]
    assert estimate_tokens(sent_messages) <= 200
    assert messages == original_messages
    assert result.stats.dropped_message_count == len(messages) - len(sent_messages)
    assert result.stats.figures()["dropped_message_count"] == result.stats.dropped_message_count
    assert records[0].stats.dropped_message_count == result.stats.dropped_message_count


def test_question_above_limit_raises_config_error_before_request(serve):
    server = serve("a")
    provider = server.provider()
    for call_client in (provider.chat, provider.stream, Router([provider]).stream_chat, ToolLoop(provider, []).chat):
        with pytest.raises(ConfigError, match=r"estimated 109 tokens.*max_history_tokens=100"):
            call_client("a" * 400, system="abcd", max_history_tokens=100)
    assert not server.requests


def test_call_id_from_dropped_turn_is_not_reused(serve):
    provider = serve(Reply(Tool("f", id="c"))).provider()
    result = provider.chat(build_history(1, "tool"), max_history_tokens=20)
    assert result.stats.dropped_message_count == 4
    assert result.tool_calls[0].id != "c"


@pytest.mark.parametrize("provider_class", PROTOCOL_PROVIDERS)
def test_tool_loop_with_result_above_limit_sends_current_turn(serve, provider_class):
    def read_report() -> str:
        """Read the report."""
        return "r" * 4000

    server = serve(Reply(Tool("read_report")), "a")
    loop = ToolLoop(server.provider(provider_class), [read_report])
    result = loop.chat(build_history(10), max_history_tokens=200)
    first_body, second_body = (str(request.json) for request in server.requests)
    assert "Question 9" in first_body
    assert "Question 0" not in first_body
    assert "Question 9" not in second_body
    assert all(text in second_body for text in ("Be brief.", "Last question", read_report()))
    assert result.stats.dropped_message_count == 20


def test_tool_loop_after_correction_retains_question_and_results(serve):
    def read_report() -> str:
        """Read the report."""
        return "r" * 4000

    server = serve(Reply(Tool("read_report")), Reply(Tool("read_report", "{invalid")), "a")
    provider = server.provider(retry=NO_RETRY)
    prepared_messages = []
    provider.customize_request_body = lambda body, request: prepared_messages.extend(request.messages)
    ToolLoop(provider, [read_report]).chat(build_history(10), max_history_tokens=200)
    last_body = str(server.requests[2].json)
    assert all(text in last_body for text in ("Last question", read_report(), "No tool was run"))
    assert "is_correction" not in str(prepared_messages)


def test_workflow_limit_applies_to_steps_and_reports_maximum_count(serve):
    records = []
    provider = serve("a").provider(observers=[records.append])

    def call_provider(run, request):
        run.answer(provider, request.messages)
        run.answer(provider, request.messages, max_history_tokens=10_000)
        provider.chat(request.messages)
        raise ConfigError("the workflow failed")

    result, _ = capture_result(lambda: Workflow(call_provider).chat(build_history(10), max_history_tokens=20))
    assert [record.stats.dropped_message_count for record in records] == [20, 0, 0]
    assert result.stats.dropped_message_count == 20


@pytest.mark.parametrize("value", [0, True, 1.5, "100"])
def test_request_with_invalid_limit_raises_config_error(value):
    with pytest.raises(ConfigError, match="max_history_tokens must be"):
        ChatRequest("hi", max_history_tokens=value)
