"""Tests of the return value and finish reason of a `Workflow`."""

import time
from dataclasses import dataclass, replace

import pytest

from sse_chat import ChatError, ChatResult, ConfigError, MalformedError, ToolCall, ToolLoop, Workflow
from sse_chat._workflows.transcript import Transcript
from sse_chat.testing import Cut, Reply, Tool

from ...support.calls import DONE_EVENT, NO_RETRY, RecordingCallback, build_raw_reply, encode_chunk, run_stream


@dataclass
class Total:
    amount: int


def build_text_reply(content, finish_reason):
    return build_raw_reply(encode_chunk(content), encode_chunk(finish_reason=finish_reason), DONE_EVENT)


def relay_stream(run, provider):
    stream = provider.stream("hi")
    for text in stream:
        run.write(text)
    return stream.result()


@pytest.mark.parametrize(
    ("get_return_value", "expected"),
    [
        (lambda run, provider: provider.chat("hi"), '{"amount": 1}'),
        (lambda run, provider: provider.chat("hi").content, '{"amount": 1}'),
        (lambda run, provider: "1", "1"),
        (lambda run, provider: run.answer(provider, "hi"), '{"amount": 1}'),
        (lambda run, provider: run.answer(provider, "hi").content, '{"amount": 1}'),
        (lambda run, provider: run.answer(provider, "hi").json(), '{"amount": 1}'),
        (lambda run, provider: run.answer(provider, "hi", response_format=Total).parsed, '{"amount": 1}'),
        (lambda run, provider: replace(run.answer(provider, "hi"), content="!"), '{"amount": 1}!'),
        (relay_stream, '{"amount": 1}'),
    ],
    ids=[
        "chat_result",
        "chat_content",
        "string_literal",
        "answer_result",
        "answer_content",
        "answer_json",
        "answer_parsed",
        "modified_answer_result",
        "relayed_stream_result",
    ],
)
def test_workflow_return_value_after_text_is_emitted_once(serve, get_return_value, expected):
    def write_then_return(run, request):
        run.write("Step 1 ")
        return get_return_value(run, serve(Reply('{"amount":', " 1}")).provider())

    recorder = RecordingCallback()
    result, error = run_stream(Workflow(write_then_return), recorder)
    assert error is None
    assert result.content == "".join(recorder.get_values("content")) == f"Step 1 {expected}"
    assert "".join(message["content"] for message in result.messages) == result.content


@pytest.mark.parametrize(
    "value",
    [Total(1), {"a": 1}, ["a"], [], 0, False, b"a", iter("a")],
    ids=["dataclass", "dict", "list", "empty_list", "zero", "false", "bytes", "iterator"],
)
@pytest.mark.parametrize("text", ["", "Wait."], ids=["without_text", "after_text"])
def test_workflow_with_unsupported_return_type_raises_config_error(value, text):
    def write_then_return(run, request):
        run.write(text)
        return value

    with pytest.raises(ConfigError, match=f"can't return a {type(value).__name__}"):
        Workflow(write_then_return).chat("hi")


def test_workflow_with_relayed_result_preserves_finish_reason_and_tool_calls(serve):
    truncating_provider = serve(Reply("a", finish_reason="length")).provider()
    assert Workflow(lambda run, request: relay_stream(run, truncating_provider)).chat("hi").finish_reason == "length"
    tool_call_provider = serve(Reply("a", Tool("ping"))).provider()
    result = Workflow(lambda run, request: relay_stream(run, tool_call_provider)).chat("hi")
    assert result.content == "a"
    assert [call.name for call in result.tool_calls] == ["ping"]


@pytest.mark.parametrize("finish_reason", [None, "repetition", "tool_calls", "length", "stop"])
def test_workflow_with_each_finish_reason_reports_completeness_of_last_response(serve, finish_reason):
    provider = serve(build_text_reply("a", finish_reason)).provider()
    direct_result = run_stream(provider)[0]
    loop = ToolLoop(provider, [])
    for client in (loop, Workflow(lambda run, request: run.answer(loop, request))):
        result = run_stream(client)[0]
        assert result.is_whole == direct_result.is_whole
        assert (result.finish_reason == "stop") == direct_result.is_whole


def test_workflow_after_caught_failure_in_last_step_reports_no_finish_reason(serve):
    def ignore_failure(run, request):
        with pytest.raises(ChatError):
            run.answer(serve(Reply("a", Cut())).provider(retry=NO_RETRY), request)

    assert run_stream(Workflow(ignore_failure))[0].finish_reason is None


@pytest.mark.parametrize("finish_reason", [None, "repetition"])
def test_typed_output_with_unknown_finish_reason_is_validated(serve, finish_reason):
    for build_client in (lambda provider: provider, lambda provider: ToolLoop(provider, [])):
        valid_json_provider = serve(build_text_reply('{"amount": 1}', finish_reason)).provider()
        assert run_stream(build_client(valid_json_provider), response_format=Total)[0].parsed == Total(1)
        invalid_json_provider = serve(build_text_reply('{"amount', finish_reason)).provider()
        assert type(run_stream(build_client(invalid_json_provider), response_format=Total)[1]) is MalformedError


def test_transcript_with_many_tool_calls_drops_pending_calls_in_linear_time():
    def measure_cpu_seconds(call_count):
        calls = tuple(ToolCall(str(index), "ping", "{}") for index in range(call_count))
        transcript = Transcript(None)
        transcript.add_response(ChatResult(tool_calls=calls))
        for call in calls[::2]:
            transcript.add_entry({"role": "tool", "tool_call_id": call.id, "content": ""})
        start_cpu_time = time.thread_time()
        transcript.discard_unstarted_tool_calls()
        assert transcript.build_result(0, has_failed=False).tool_calls == ()
        return time.thread_time() - start_cpu_time

    assert measure_cpu_seconds(16_000) < 64 * measure_cpu_seconds(1000) + 0.2
