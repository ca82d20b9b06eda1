"""Tests of the continuation of an interrupted response (`continue_on_cut`)."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sse_chat
from sse_chat import Router, Timeouts, providers, sse
from sse_chat._protocols.overlap_trimmer import OverlapTrimmer
from sse_chat.testing import Cut, Raw, Reply, Stall, Thinking, Tool
from sse_chat.wsgi import StreamHub

from ...support.calls import (
    FAST_RETRY,
    NO_RETRY,
    TEST_TIMEOUT,
    RecordingCallback,
    encode_chunk,
    encode_event,
    run_stream,
)

PARTIAL_TEXT = "The quick brown fox jumps"
REMAINING_TEXT = " over the dog."
COMPLETE_TEXT = PARTIAL_TEXT + REMAINING_TEXT
TRUNCATED_REPLY = Reply("The quick brown", " fox jumps", Cut())
ERROR_EVENT = encode_event({"error": {"code": 500, "message": "late"}})
INCOMPLETE_TOOL_CALL_CHUNK = encode_chunk(tool_calls=[{"index": 0, "function": {"name": "f", "arguments": '{"a'}}])


def run_with_continuation(client, **options):
    """Stream from `client` with `options` and `continue_on_cut=True`, and return `(result, error)`.

    Assert that the concatenated content deltas equal `result.content`.
    """
    recorder = RecordingCallback()
    result, error = run_stream(client, recorder, continue_on_cut=True, **options)
    assert "".join(recorder.get_values("content")) == result.content
    assert "restart" not in recorder.event_types[:-2]
    return result, error


@pytest.mark.parametrize("fault", [Cut(), Stall(), Raw(ERROR_EVENT)], ids=["disconnect", "stall", "error event"])
def test_continuation_after_interruption_produces_single_stream(serve, fault):
    server = serve(Reply(PARTIAL_TEXT, fault), REMAINING_TEXT)
    provider = server.provider(retry=FAST_RETRY)
    result, error = run_with_continuation(provider, max_tokens=100, timeouts=Timeouts(idle=0.3))
    assert error is None
    assert result.content == COMPLETE_TEXT
    assert result.finish_reason == "stop"
    assert [attempt.continues_at for attempt in result.stats.attempts] == [None, len(PARTIAL_TEXT)]
    body = server.requests[1].json
    assert [message["role"] for message in body["messages"]] == ["user", "assistant", "user"]
    assert body["messages"][1]["content"] == PARTIAL_TEXT
    assert 90 < body["max_tokens"] < 100
    assert result.messages == [{"role": "assistant", "content": COMPLETE_TEXT}]


def test_continuation_with_default_options_is_disabled(serve):
    provider = serve(TRUNCATED_REPLY, REMAINING_TEXT).provider(retry=FAST_RETRY)
    assert type(run_stream(provider)[1]) is sse_chat.TruncatedError
    router = Router([serve(TRUNCATED_REPLY).provider(), serve(REMAINING_TEXT).provider()], continue_on_cut=True)
    assert "".join(router.stream("hi")) == COMPLETE_TEXT
    assert type(run_stream(router, continue_on_cut=False)[1]) is sse_chat.TruncatedError


def test_hub_with_continuation_across_protocols_relays_complete_text(serve):
    results = []

    def record_result(result, *other_arguments):
        results.append(result)

    router = Router([serve(TRUNCATED_REPLY).provider(), serve(REMAINING_TEXT).provider(providers.OpenAIResponses)])
    hub = StreamHub()
    stream_id = hub.start(router, "hi", continue_on_cut=True, on_end=record_result)
    events = list(sse.decode(hub.relay(stream_id)))
    assert "".join(json.loads(event.data)["text"] for event in events[:-1]) == COMPLETE_TEXT
    assert events[-1].event == "done"
    assert results[0].content == COMPLETE_TEXT


@pytest.mark.parametrize(
    ("provider_class", "expected_message_fields", "expected_body_fields", "expected_path"),
    [
        (providers.BaiLian, {"partial": True}, {}, "/v1/chat/completions"),
        (providers.Moonshot, {"partial": True}, {}, "/v1/chat/completions"),
        (providers.DeepSeek, {"prefix": True}, {}, "/beta/chat/completions"),
        (providers.Mistral, {"prefix": True}, {}, "/v1/chat/completions"),
        (providers.VLLM, {}, {"continue_final_message": True, "add_generation_prompt": False}, "/v1/chat/completions"),
        (providers.Anthropic, {}, {}, "/v1/messages"),
    ],
)
def test_continuation_with_prefill_support_uses_vendor_prefill_format(
    serve, provider_class, expected_message_fields, expected_body_fields, expected_path
):
    server = serve(Reply(PARTIAL_TEXT + " ", Cut()), REMAINING_TEXT)
    result, _ = run_with_continuation(server.provider(provider_class, retry=FAST_RETRY))
    assert result.content == COMPLETE_TEXT
    assert server.requests[1].path == expected_path
    body = server.requests[1].json
    assert expected_body_fields.items() <= body.items()
    assert (expected_message_fields | {"role": "assistant"}).items() <= body["messages"][-1].items()
    if provider_class is providers.Anthropic:
        assert f'{PARTIAL_TEXT}"' in json.dumps(body)  # Anthropic rejects a prefill with trailing whitespace


def test_continuation_after_prefill_rejection_uses_instruction_for_later_calls(serve):
    prefill_rejection = Reply.error(400, "This model does not support assistant message prefill.")
    server = serve(TRUNCATED_REPLY, prefill_rejection, REMAINING_TEXT, TRUNCATED_REPLY, REMAINING_TEXT)
    provider = server.provider(providers.Anthropic, retry=sse_chat.RetryPolicy(attempts=2, backoff=0))
    for _ in range(2):
        result, _ = run_with_continuation(provider)
        assert result.content == COMPLETE_TEXT
    last_roles = [request.json["messages"][-1]["role"] for request in server.requests]
    assert last_roles == ["user", "assistant", "user", "user", "user"]


@pytest.mark.parametrize(
    ("partial_text", "continuation_text", "expected_content"),
    [
        (PARTIAL_TEXT, COMPLETE_TEXT, COMPLETE_TEXT),
        (PARTIAL_TEXT, "brown fox jumps" + REMAINING_TEXT, COMPLETE_TEXT),
        (PARTIAL_TEXT, "jumps" + REMAINING_TEXT, COMPLETE_TEXT),
        (PARTIAL_TEXT, " quick thinking.", PARTIAL_TEXT + " quick thinking."),
        (PARTIAL_TEXT + "\n", COMPLETE_TEXT, PARTIAL_TEXT + "\n" + REMAINING_TEXT),
        (PARTIAL_TEXT + " ", COMPLETE_TEXT, COMPLETE_TEXT),
        ("[0, 0, 0, 0, 0, 0,", " 0, 0, 0, 0, 0, 0]", "[0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]"),
        ("#", "# Title", "## Title"),
        ("It jum", "jumps high.", "It jumps high."),
        ("It jum", "ps high.", "It jumps high."),
        ("It costs 10", "0 dollars.", "It costs 100 dollars."),
        ("The foot", "tball", "The foottball"),
        ("One.\n", "\nTwo.", "One.\nTwo."),
        ("北京是中国的首都", "首都，人口众多。", "北京是中国的首都，人口众多。"),
    ],
)
@pytest.mark.parametrize("delta_size", [1, 3, 99])
def test_continuation_with_repeated_text_removes_only_unambiguous_overlap(
    serve, partial_text, continuation_text, expected_content, delta_size
):
    deltas = [continuation_text[index : index + delta_size] for index in range(0, len(continuation_text), delta_size)]
    provider = serve(Reply(partial_text, Cut()), Reply(*deltas)).provider(retry=FAST_RETRY)
    result, error = run_with_continuation(provider)
    assert error is None
    assert result.content == expected_content


@given(
    st.text("ab 1\n", min_size=1).filter(str.strip),
    st.lists(st.text("ab 1\n", min_size=1)),
    st.sampled_from([None, "exact", "echoed"]),
)
def test_overlap_trimmer_with_any_delta_boundaries_returns_same_text(previous_text, deltas, prefill):
    def trim_overlap(input_deltas):
        trimmer = OverlapTrimmer(
            previous_text, prefill, tag_splitter=None, is_response_complete=lambda: True, on_text_buffered=lambda: None
        )
        return "".join(trimmer.feed_text(delta)[1] for delta in input_deltas) + trimmer.flush_text()[1]

    continuation_text = "".join(deltas)
    trimmed_text = trim_overlap(deltas)
    assert trimmed_text == trim_overlap([continuation_text])
    assert continuation_text.endswith(trimmed_text)


def test_continuation_after_repeated_interruptions_returns_complete_text(serve):
    server = serve(
        Reply(Thinking("Hm."), PARTIAL_TEXT, Cut()),
        Reply("The quick", Cut()),  # interrupted while repeating PARTIAL_TEXT
        Reply(" over", Cut()),
        " the dog.",
    )
    result, error = run_with_continuation(server.provider(retry=sse_chat.RetryPolicy(attempts=4, backoff=0)))
    assert error is None
    assert result.content == COMPLETE_TEXT
    assert result.thinking == "Hm."
    assert result.total_usage.prompt_tokens > 50


@pytest.mark.parametrize(
    "continuation_reply",
    [Reply.error(500), Reply.error(400), Reply(), Reply(PARTIAL_TEXT), Reply(Cut())],
    ids=["500", "400", "empty", "repetition only", "disconnect"],
)
def test_continuation_without_new_text_raises_truncated_error_with_partial_text(serve, continuation_reply):
    provider = serve(TRUNCATED_REPLY, continuation_reply).provider(retry=FAST_RETRY)
    router = Router(
        [serve(TRUNCATED_REPLY).provider(retry=NO_RETRY), serve(continuation_reply).provider(retry=FAST_RETRY)]
    )
    for client in (provider, router):
        result, error = run_with_continuation(client)
        assert type(error) is sse_chat.TruncatedError
        assert result.content == PARTIAL_TEXT
        assert result.finish_reason is None


@pytest.mark.parametrize(
    ("first_reply", "options"),
    [
        (Reply(PARTIAL_TEXT, Raw(INCOMPLETE_TOOL_CALL_CHUNK), Cut()), {}),
        (Reply(PARTIAL_TEXT, Tool("f"), Cut()), {}),
        (Reply('{"a', Cut()), {"response_format": {"type": "json_object"}}),
        (Reply(PARTIAL_TEXT, Raw('data: {"choices":[{"del\n\n'), "more", Cut()), {}),
    ],
    ids=["incomplete tool call", "complete tool call", "json output", "corrupt chunk"],
)
def test_continuation_after_non_resumable_output_is_not_attempted(serve, first_reply, options):
    server = serve(first_reply, REMAINING_TEXT)
    _, error = run_with_continuation(server.provider(retry=FAST_RETRY), **options)
    assert error is not None
    assert len(server.requests) == 1


def test_cancel_during_continuation_preserves_text_from_both_attempts(serve):
    provider = serve(TRUNCATED_REPLY, Reply(REMAINING_TEXT, Stall())).provider(retry=FAST_RETRY)
    with provider.stream("hi", continue_on_cut=True) as stream:
        assert REMAINING_TEXT in stream
    with pytest.raises(sse_chat.StreamCancelled) as raised:
        stream.result(TEST_TIMEOUT)
    assert raised.value.partial.message["content"] == COMPLETE_TEXT


@pytest.mark.parametrize(
    ("partial_text", "continuation_text"),
    [
        ("def f():\n    p.forward(10)\n", "    p.forward(10)\n"),
        ("|------|------|", "------|------|"),
        ("1000000000000", "000000000000."),
        ("One.\n", "\nTwo."),
        ("*", "*Bold**"),
        ("1", "1 is prime"),
    ],
)
def test_continuation_with_exact_prefill_preserves_repeated_text(serve, partial_text, continuation_text):
    provider = serve(Reply(partial_text, Cut()), Reply(*continuation_text)).provider(providers.VLLM, retry=FAST_RETRY)
    result, _ = run_with_continuation(provider)
    assert result.content == partial_text + continuation_text


@pytest.mark.parametrize(
    ("provider_class", "partial_text"),
    [(providers.Mistral, "#"), (providers.Mistral, "One.\n"), (providers.LlamaCpp, "The")],
)
def test_continuation_with_echoed_prefill_removes_duplicate_text(serve, provider_class, partial_text):
    server = serve(Reply(partial_text, Cut()), Reply(*partial_text, *"\nTwo"))
    result, _ = run_with_continuation(server.provider(provider_class, retry=FAST_RETRY))
    assert result.content == partial_text + "\nTwo"


def test_continuation_at_token_limit_discards_repeated_text(serve):
    provider = serve(TRUNCATED_REPLY, Reply("The quick", finish_reason="length")).provider(retry=FAST_RETRY)
    result, _ = run_with_continuation(provider)
    assert result.content == PARTIAL_TEXT
    assert result.is_whole is False


def test_continuation_with_delayed_overlap_does_not_trigger_first_token_timeout(serve):
    server = serve(TRUNCATED_REPLY, Reply(*PARTIAL_TEXT, REMAINING_TEXT, interval=0.04))
    result, _ = run_with_continuation(server.provider(retry=FAST_RETRY, timeouts=Timeouts(first_token=0.6)))
    assert result.content == COMPLETE_TEXT


def test_continuation_with_think_tags_inserts_no_blank_line(serve):
    provider = serve(Reply("It jum", Cut()), "<think>b</think>\n\nps.").provider(retry=FAST_RETRY, think_tags=True)
    result, _ = run_with_continuation(provider)
    assert result.content == "It jumps."


def test_continuation_with_small_token_budget_disables_thinking(serve):
    server = serve(Reply("word " * 500, Cut()), "end")
    run_with_continuation(server.provider(providers.Anthropic, retry=FAST_RETRY), max_tokens=1400, thinking=True)
    assert ["thinking" in request.json for request in server.requests] == [True, False]


def test_router_after_restart_does_not_return_discarded_text_as_success(serve):
    primary = serve(TRUNCATED_REPLY, Reply(" and", Tool("f"), Cut()), Reply.error(500)).provider(retry=FAST_RETRY)
    router = Router([primary, serve(Reply()).provider()])
    result, error = run_stream(router, RecordingCallback(restart=True), continue_on_cut=True)
    assert type(error) is sse_chat.AllProvidersFailedError
    assert result.content == ""


@pytest.mark.parametrize("provider_class", [providers.OpenAIResponses, providers.OpenAICompatible])
def test_stream_with_buffered_text_repeated_in_terminal_event_delivers_text_once(serve, provider_class):
    def build_reply(text):
        if provider_class is providers.OpenAIResponses:
            return Reply(text)  # the terminal event of this protocol always repeats the text
        payload = {"choices": [{"index": 0, "message": {"content": text}, "finish_reason": "stop"}]}
        return Reply(text, Raw(encode_event(payload)))

    provider = serve(TRUNCATED_REPLY, build_reply(" quick")).provider(provider_class, retry=FAST_RETRY)
    result, _ = run_with_continuation(provider)
    assert result.content == PARTIAL_TEXT + " quick"

    result, _ = run_stream(serve(build_reply("<think>Hm.</think>")).provider(provider_class, think_tags=True))
    assert result.thinking == "Hm."
    assert result.content == ""


def test_continuation_after_finish_reason_is_not_attempted(serve):
    server = serve(Reply(PARTIAL_TEXT, Raw(encode_chunk(finish_reason="stop") + ERROR_EVENT), Cut()), REMAINING_TEXT)
    result, _ = run_with_continuation(server.provider(retry=FAST_RETRY))
    assert result.content == PARTIAL_TEXT
    assert len(server.requests) == 1
