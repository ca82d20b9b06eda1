"""Tests of `Workflow`, which runs a multi-step function as a single call."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import sse_chat
from sse_chat import CallbackError, ConfigError, StreamAsyncExecutor, StreamCancelled, Timeouts, Usage, Workflow
from sse_chat.otel import OpenTelemetryObserver
from sse_chat.testing import Cut, Reply, Stall, Thinking, Tool, Wait
from sse_chat.wsgi import SSEResponse, StreamHub

from ...support.browser import parse_events
from ...support.calls import FAST_RETRY, NO_RETRY, TEST_TIMEOUT, RecordingCallback, capture_result, run_stream
from ...support.programs import run_python

STEP_USAGE = Usage(3, 2, 5)


def build_assistant_messages(*texts):
    return [{"role": "assistant", "content": text} for text in texts]


def build_workflow_function(provider):
    """Return a workflow function that sends a data event, then emits two `provider` responses between "<" and ">"."""

    def run_steps(run, request):
        run.send("status", {"at": 1})
        run.write("<")
        run.write(provider.chat(request).content)
        run.answer(provider, request)
        run.write(">")

    return run_steps


@pytest.mark.parametrize("is_nested", [False, True], ids=["top_level", "nested"])
def test_workflow_with_one_worker_returns_same_output_through_every_interface(serve, is_nested):
    with StreamAsyncExecutor(1) as executor:
        provider = serve(Reply("a", "b", usage=STEP_USAGE)).provider(executor=executor)
        inner_workflow = Workflow(build_workflow_function(provider), executor=executor)
        workflow = inner_workflow
        if is_nested:
            workflow = Workflow(lambda run, request: run.answer(inner_workflow, request), executor=executor)
        recorder = RecordingCallback()
        stream = workflow.stream("hi")
        hub = StreamHub()
        assert [event.type for event in stream.events()] == ["data", *["content"] * 5]

        for result in (stream.result(), run_stream(workflow, recorder)[0], workflow.chat("hi")):
            assert result.content == "<abab>"
            assert result.finish_reason == "stop"
            assert result.messages == build_assistant_messages("<ab", "ab", ">")
            assert result.total_usage == STEP_USAGE + STEP_USAGE
            assert [attempt.number for attempt in result.stats.attempts] == [1, 2]
        assert "".join(recorder.get_values("content")) == "<abab>"
        assert recorder.terminal_event_type == "complete"

        for response in (SSEResponse(workflow.stream("hi")), hub.relay(hub.start(workflow, "hi"))):
            first_event, *content_events, last_event = parse_events(response)
            assert first_event == ("data", {"name": "status", "data": {"at": 1}})
            assert last_event[0] == "done"
            assert "".join(data["text"] for _, data in content_events) == "<abab>"


def chat_with_nested_workflow(run, provider):
    return Workflow(lambda inner_run, request: provider.chat("hi")).chat("hi")


def answer_with_nested_workflow(run, provider):
    return run.answer(Workflow(lambda inner_run, request: inner_run.answer(provider, "hi")), "hi")


def answer_from_other_thread(run, provider):
    return ThreadPoolExecutor(1).submit(run.answer, provider, "hi").result()


STEP_FUNCTIONS = {
    "chat": lambda run, provider: provider.chat("hi"),
    "answer": lambda run, provider: run.answer(provider, "hi"),
    "stream": lambda run, provider: list(provider.stream("hi")),
    "stream_chat": lambda run, provider: provider.stream_chat("hi").result(),
    "nested_workflow_chat": chat_with_nested_workflow,
    "nested_workflow_answer": answer_with_nested_workflow,
    "answer_from_other_thread": answer_from_other_thread,
}


@pytest.mark.parametrize("run_step", STEP_FUNCTIONS.values(), ids=STEP_FUNCTIONS)
def test_workflow_on_cancellation_cancels_running_step(serve, run_step):
    server = serve(Reply(Stall()))
    recorder = RecordingCallback()

    def write_around_step(run, request):
        run.write("a")
        run_step(run, server.provider())
        run.write("b")

    handle = Workflow(write_around_step).stream_chat("hi", recorder)
    recorded_request = server.wait_for_request()
    assert handle.cancel()
    assert recorded_request.client_left.wait(TEST_TIMEOUT)
    result, error = capture_result(lambda: handle.result(TEST_TIMEOUT))
    assert type(error) is StreamCancelled
    assert recorder.terminal_event_type == "cancel"
    assert result.content == "a"
    assert result.messages == build_assistant_messages("a")
    assert result.finish_reason is None
    assert result.total_usage == Usage(5, 0, 5, estimated=True)


def test_workflow_function_continuing_after_cancellation_sends_no_output_or_request(serve):
    server = serve()
    recorder = RecordingCallback()
    started_event = threading.Event()
    resume_event = threading.Event()
    error_classes = []
    cancelled_flags = []

    def ignore_cancellation(run, request):
        started_event.set()
        resume_event.wait(TEST_TIMEOUT)
        operations = [partial(run_step, run, server.provider()) for run_step in STEP_FUNCTIONS.values()]
        operations += [partial(run.write, "a"), partial(run.send, "a")]
        for operation in operations:
            _, error = capture_result(operation)
            error_classes.append(type(error))
        cancelled_flags.append(run.cancelled)

    handle = Workflow(ignore_cancellation).stream_chat("hi", recorder)
    assert started_event.wait(TEST_TIMEOUT)
    assert handle.cancel()
    assert not handle.done()
    resume_event.set()
    handle.wait(TEST_TIMEOUT)
    assert set(error_classes) == {StreamCancelled}
    assert cancelled_flags == [True]
    assert recorder.event_types == ["cancel"]
    assert server.requests == []


def test_workflow_on_external_abort_terminates_call(serve):
    server = serve(Reply(Stall()))
    provider = server.provider()
    workflow = Workflow(lambda run, request: provider.chat("hi"))
    _, error = capture_result(lambda: workflow.chat("hi", timeouts=Timeouts(total=0.1)))
    assert "0.1 s" in str(error)

    recorder = RecordingCallback()
    handle = workflow.stream_chat("hi", recorder)
    server.wait_for_request(2)
    provider.close()
    assert handle.wait(TEST_TIMEOUT)
    assert recorder.terminal_event_type == "cancel"


def test_workflow_with_uncaught_step_error_raises_that_error_with_partial_content(serve):
    provider = serve(Reply("a", Cut())).provider(retry=NO_RETRY)

    def catch_first_error(run, request):
        capture_result(lambda: run.answer(provider, request))
        run.answer(provider, request)

    result, error = run_stream(Workflow(catch_first_error))
    assert type(error) is sse_chat.TruncatedError
    assert result.content == "aa"
    assert result.messages == build_assistant_messages("a", "a")


def test_workflow_on_function_exception_logs_message_and_omits_it_from_sse_response(serve, caplog):
    server = serve(Reply(Stall()))

    def raise_during_stream(run, request):
        run.write("a")
        server.provider().stream_chat("hi")
        server.wait_for_request(len(server.requests) + 1)
        raise KeyError("private")

    workflow = Workflow(raise_during_stream)
    result, error = run_stream(workflow)
    assert type(error) is CallbackError
    assert type(error.__cause__) is KeyError
    assert result.content == "a"
    assert server.requests[0].client_left.wait(TEST_TIMEOUT)
    for wire_format in ("sse", "ai-sdk"):
        body = b"".join(SSEResponse(workflow.stream("hi"), format=wire_format))
        assert b"CallbackError" in body
        assert b"private" not in body
    assert "KeyError: 'private'" in caplog.text


@pytest.mark.parametrize(
    "run_step",
    [
        pytest.param(STEP_FUNCTIONS["answer"], id="answer"),
        pytest.param(answer_with_nested_workflow, id="nested_workflow_answer"),
        pytest.param(lambda run, provider: run.write("a"), id="write"),
    ],
)
def test_workflow_with_caught_consumer_exception_fails_call(serve, run_step):
    provider = serve().provider()
    deltas = []

    def catch_step_errors(run, request):
        return [capture_result(lambda: run_step(run, provider)) for _ in range(2)]

    def record_delta_and_raise(text):
        deltas.append(text)
        raise ZeroDivisionError

    _, error = run_stream(Workflow(catch_step_errors), record_delta_and_raise)
    assert type(error.__cause__) is ZeroDivisionError
    assert len(deltas) == 1


def test_workflow_stream_without_earlier_output_allows_restart(serve):
    def build_workflow(prefix):
        provider = serve(Reply("x", Cut()), "b").provider(retry=FAST_RETRY)

        def write_prefix_then_stream_response(run, request):
            run.write(prefix)
            return run.answer(provider, request)

        return Workflow(write_prefix_then_stream_response)

    result, _ = run_stream(build_workflow(""), RecordingCallback(restart=True))
    assert result.content == "b"
    _, error = run_stream(build_workflow("a"), RecordingCallback(restart=True))
    assert type(error) is sse_chat.TruncatedError
    assert build_workflow("a").chat("hi").content == "ab"


def test_workflow_with_return_value_emits_output_once(serve):
    provider = serve(Reply(Thinking("t"), "a", Tool("f"), usage=STEP_USAGE)).provider()
    recorder = RecordingCallback()
    result, _ = run_stream(Workflow(lambda run, request: provider.chat(request)), recorder)
    assert recorder.event_types == ["thinking", "content", "tool_call", "complete"]
    assert result.content == "a"
    assert result.finish_reason == "tool_calls"
    assert result.total_usage == STEP_USAGE
    assert Workflow(lambda run, request: "b").chat("hi").content == "b"
    assert Workflow(lambda run, request: run.answer(provider, request).content).chat("hi").content == "a"


def test_workflow_with_concurrent_writers_serializes_output_and_rejects_late_writes(serve):
    provider = serve(Reply(*"abc")).provider()
    recorder = RecordingCallback()
    runs = []

    def write_prefix_then_stream_response(run, request):
        run.write("(")
        run.write("!")
        return run.answer(provider, "hi")

    def write_concurrently(run, request):
        clients = [provider, Workflow(write_prefix_then_stream_response)] * 4
        with ThreadPoolExecutor(4) as pool:
            for index, client in enumerate(clients):
                pool.submit(run.write, str(index))
                pool.submit(run.answer, client, "hi")
        runs.append(run)

    result, _ = run_stream(Workflow(write_concurrently), recorder)
    assert "".join(recorder.get_values("content")) == result.content
    assert result.content.count("abc") == 8
    assert len(result.content) == 40
    with pytest.raises(sse_chat.ClosedError):
        runs[0].write("late")


def test_call_started_in_workflow_terminal_callback_is_not_cancelled(serve):
    provider = serve("title").provider()
    titles = []

    class TitleCallback(RecordingCallback):
        def on_cancel(self, partial):
            titles.append(provider.chat("hi").content)

    workflow = Workflow(lambda run, request: serve(Reply(Stall())).provider().chat("hi"))
    handle = workflow.stream_chat("hi", TitleCallback())
    assert handle.cancel()
    assert handle.wait(TEST_TIMEOUT)
    assert titles == ["title"]


def test_workflow_stream_without_consumer_applies_backpressure_to_function():
    completed_writes = []

    def write_large_deltas(run, request):
        for index in range(50):
            run.write("x" * 100_000)
            completed_writes.append(index)

    stream = Workflow(write_large_deltas).stream("hi")
    assert not stream.handle.wait(0.2)
    assert len(completed_writes) < 5
    assert len("".join(stream)) == 5_000_000


def test_workflow_with_invalid_function_raises_config_error():
    async def run_coroutine(run, request): ...

    def run_generator(run, request):
        yield

    for function in (run_coroutine, run_generator, "f"):
        with pytest.raises(ConfigError, match="plain function"):
            Workflow(function)
    functions_by_error_pattern = {
        "JSON": lambda run, request: run.send("a", object()),
        "name": lambda run, request: run.send("a\nb"),
        "run.answer": lambda run, request: iter("ab"),
        "string": lambda run, request: run.write(1),
    }
    for error_pattern, function in functions_by_error_pattern.items():
        with pytest.raises(ConfigError, match=error_pattern):
            Workflow(function).chat("hi")


def test_workflow_with_otel_observer_nests_step_spans_under_workflow_span(serve):
    span_exporter = InMemorySpanExporter()
    tracer_provider = TracerProvider()
    tracer_provider.add_span_processor(SimpleSpanProcessor(span_exporter))
    observer = OpenTelemetryObserver(tracer_provider)
    server = serve(Reply("a", usage=STEP_USAGE))
    records = []
    for provider in (server.provider(observers=[observer]), server.provider()):
        span_exporter.clear()
        with tracer_provider.get_tracer("app").start_as_current_span("request"):
            run_stream(Workflow(build_workflow_function(provider), observers=[observer, records.append]))
        *step_spans, workflow_span, request_span = span_exporter.get_finished_spans()
        assert [span.parent.span_id for span in step_spans] == [workflow_span.context.span_id] * 2
        assert workflow_span.name == "invoke_workflow run_steps"
        assert workflow_span.parent.span_id == request_span.context.span_id
    assert [(record.vendor, record.total_usage) for record in records] == [("workflow", STEP_USAGE + STEP_USAGE)] * 2


def test_workflow_during_process_drain_runs_remaining_steps(serve):
    resume_event = threading.Event()

    def build_delayed_reply(request):
        threading.Timer(0.5, resume_event.set).start()
        return Reply(Wait(resume_event), "a")

    server = serve(build_delayed_reply)
    script = """
        import sys
        from sse_chat import Workflow, providers, wsgi

        provider = providers.OpenAICompatible("m", base_url=sys.argv[1])

        def run_steps(run, request):
            text = "".join(provider.stream(request))
            text += provider.chat(request).content
            text += "".join(provider.stream(request))
            run.write(text)
            run.answer(provider, request)

        def print_result(result, error):
            print(result.content, error)

        wsgi.StreamHub().start(Workflow(run_steps), "hi", on_end=print_result)
    """
    assert run_python(script, server.url) == "aaaa None"


def test_workflow_step_on_other_thread_after_terminal_event_emits_no_output(serve):
    step_started_event = threading.Event()
    workflow_finished_event = threading.Event()
    recorder = RecordingCallback()
    step_futures = []

    class DelayedProvider(sse_chat.providers.VLLM):
        def stream_chat(self, *arguments, **options):
            step_started_event.set()
            workflow_finished_event.wait(TEST_TIMEOUT)
            return super().stream_chat(*arguments, **options)

    def start_background_step(run, request):
        provider = serve("late").provider(DelayedProvider)
        step_futures.append(pool.submit(run.answer, provider, "hi"))
        step_started_event.wait(TEST_TIMEOUT)

    with ThreadPoolExecutor(1) as pool:
        run_stream(Workflow(start_background_step), recorder)
        workflow_finished_event.set()
    assert recorder.event_types == ["complete"]
    assert type(step_futures[0].exception()) is StreamCancelled


def test_result_after_unsuccessful_call_is_incomplete(serve):
    truncating_provider = serve(Reply("a", Cut())).provider(retry=NO_RETRY)

    def catch_truncation(run, request):
        capture_result(lambda: run.answer(truncating_provider, "hi"))
        if request.messages[0]["content"] == "again":
            return run.answer(serve("b").provider(), "hi")
        return None

    def raise_exception(run, request):
        raise ZeroDivisionError

    recorder = RecordingCallback()
    handle = serve(Reply("a", Stall())).provider().stream_chat("hi", recorder)
    assert recorder.first_content_received.wait(TEST_TIMEOUT)
    assert handle.cancel()
    truncated_result, _ = run_stream(truncating_provider)
    cancelled_result, _ = capture_result(handle.result)
    failed_workflow_result, _ = run_stream(Workflow(raise_exception))
    assert not truncated_result.is_whole
    assert not cancelled_result.is_whole
    assert not failed_workflow_result.is_whole
    assert not Workflow(catch_truncation).stream("hi").result(TEST_TIMEOUT).is_whole
    assert Workflow(catch_truncation).stream("again").result(TEST_TIMEOUT).is_whole


def test_workflow_returning_dict_raises_config_error():
    with pytest.raises(ConfigError, match="can't return a dict"):
        Workflow(lambda run, request: {"answer": "a"}).chat("hi")


def test_send_on_other_thread_does_not_wait_for_running_callback(serve):
    callback_started = threading.Event()
    send_returned = threading.Event()
    provider = serve(Reply("a", "b")).provider()
    events = []

    class BlockingCallback(sse_chat.StreamCallback):
        def on_content(self, text):
            callback_started.set()
            assert send_returned.wait(TEST_TIMEOUT)
            events.append(text)

        def on_data(self, name, data):
            events.append(data)

    def send_progress(run):
        assert callback_started.wait(TEST_TIMEOUT)
        run.send("progress", 1)
        run.send("progress", 2)
        send_returned.set()

    def answer_with_progress(run, request):
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(send_progress, run)
            run.answer(provider, request)
            future.result()

    assert Workflow(answer_with_progress).stream_chat("hi", BlockingCallback()).result(TEST_TIMEOUT).content == "ab"
    assert events == ["a", 1, 2, "b"]


def test_send_from_concurrent_threads_delivers_events_serially_and_in_order(serve):
    provider = serve(Reply(*"abc" * 200)).provider()
    callback_lock = threading.Lock()
    values_by_name = {"first": [], "second": []}

    class ExclusiveCallback(sse_chat.StreamCallback):
        def on_content(self, text):
            self.record_value([], text)

        def on_data(self, name, data):
            self.record_value(values_by_name[name], data)

        def record_value(self, values, value):
            assert callback_lock.acquire(blocking=False)
            time.sleep(0)  # releases the GIL, so that an overlapping callback could run
            values.append(value)
            callback_lock.release()

    def send_values(run, name):
        for value in range(2000):
            run.send(name, value)

    def answer_while_sending(run, request):
        with ThreadPoolExecutor(2) as pool:
            futures = [pool.submit(send_values, run, name) for name in values_by_name]
            run.answer(provider, request)
            for future in futures:
                future.result()

    result = Workflow(answer_while_sending).stream_chat("hi", ExclusiveCallback()).result(TEST_TIMEOUT)
    assert result.content == "abc" * 200
    assert values_by_name == {"first": list(range(2000)), "second": list(range(2000))}
