"""Tests of the classification of vendor errors, and of the resulting retries."""

import json
import pickle
import time
from email.utils import formatdate
from urllib.parse import urlsplit

import pytest

from sse_chat import (
    AuthenticationError,
    BadRequestError,
    ContextLengthError,
    ModerationError,
    NetworkError,
    QuotaError,
    RateLimitError,
    RetryPolicy,
    ServerError,
    Timeouts,
    TruncatedError,
    providers,
)
from sse_chat.testing import Cut, Reply, Thinking

from ...support.calls import (
    FAST_RETRY,
    NO_RETRY,
    TEST_TIMEOUT,
    RecordingCallback,
    build_raw_reply,
    capture_result,
    run_stream,
    wait_until,
)
from ...support.network import reserve_closed_url


def build_error_body(message="m1", **fields):
    return {"error": {"message": message, **fields}}


@pytest.mark.parametrize(
    ("provider_name", "status", "body", "error_class"),
    [
        ("OpenAI", 429, build_error_body(type="insufficient_quota"), QuotaError),
        ("OpenAI", 429, build_error_body(code="project_spend_limit_exceeded"), QuotaError),
        ("OpenAI", 429, build_error_body("m1: quota per minute"), RateLimitError),
        ("OpenAI", 400, build_error_body(code="context_length_exceeded"), ContextLengthError),
        ("OpenAI", 404, build_error_body(code="model_not_found"), BadRequestError),
        ("OpenAI", 408, build_error_body(), ServerError),
        ("AzureOpenAI", 400, build_error_body(code="content_filter"), ModerationError),
        ("BaiLian", 429, build_error_body(code="insufficient_quota"), RateLimitError),
        ("BaiLian", 400, build_error_body(code="Arrearage"), QuotaError),
        ("BaiLian", 400, build_error_body("m1 Range of input length should be [1, 9]"), ContextLengthError),
        ("SiliconFlow", 401, "m1", AuthenticationError),
        ("SiliconFlow", 403, {"code": 30001, "message": "m1"}, QuotaError),
        ("SiliconFlow", 400, {"code": 20015, "message": "m1 must be less than max_seq_len"}, ContextLengthError),
        ("AIHubMix", 403, build_error_body(code="insufficient_user_quota"), QuotaError),
        ("DeepSeek", 402, build_error_body(), QuotaError),
        ("DeepSeek", 401, build_error_body(code="invalid_request_error"), AuthenticationError),
        ("OpenRouter", 403, build_error_body(metadata={"flagged_input": "x"}), ModerationError),
        ("OpenRouter", 502, build_error_body("Provider error", metadata={"raw": "m1"}), ServerError),
        ("Groq", 498, build_error_body(), ServerError),
        ("Groq", 413, build_error_body(code="rate_limit_exceeded"), ContextLengthError),
        ("Mistral", 401, {"detail": "m1"}, AuthenticationError),
        ("Mistral", 422, {"object": "error", "message": {"detail": [{"msg": "m1"}]}}, BadRequestError),
        ("Gemini", 429, [build_error_body("m1 You exceeded your current quota", code=429)], RateLimitError),
        ("Gemini", 400, [build_error_body("m1 API key not valid")], AuthenticationError),
        ("Moonshot", 429, build_error_body(type="exceeded_current_quota_error"), QuotaError),
        ("Moonshot", 400, build_error_body("m1 Your request exceeded model token limit: 8192"), ContextLengthError),
        (
            "Gemini",
            400,
            [build_error_body("m1 count exceeds the maximum number of tokens allowed")],
            ContextLengthError,
        ),
        ("Groq", 400, build_error_body("m1 Please reduce the length of the messages"), ContextLengthError),
        ("Mistral", 400, {"message": "m1 too large for model with 32768"}, ContextLengthError),
        ("Ollama", 400, build_error_body("m1 prompt too long"), ContextLengthError),
        ("XAI", 400, {"error": "m1 This model's maximum prompt length is 9"}, ContextLengthError),
        ("Zhipu", 429, build_error_body(code="1113"), QuotaError),
        ("Zhipu", 429, {"code": 1302, "message": "m1"}, RateLimitError),
        ("XAI", 400, {"code": "invalid-argument", "error": "m1 Incorrect API key provided"}, AuthenticationError),
        ("LlamaCpp", 500, build_error_body("m1 Context size has been exceeded"), ContextLengthError),
        ("Anthropic", 400, build_error_body("m1 Your credit balance is too low"), QuotaError),
        ("Anthropic", 429, build_error_body(details={"error_code": "enforced_spend_limit_reached"}), QuotaError),
        ("Anthropic", 400, build_error_body("m1 prompt is too long"), ContextLengthError),
        ("Groq", 429, build_error_body("m1 Rate limit reached on tokens per day (TPD)"), QuotaError),
        (
            "Gemini",
            429,
            [build_error_body(details=[{"violations": [{"quotaId": "RequestsPerDay"}]}, {"retryDelay": "9s"}])],
            QuotaError,
        ),
        (
            "Groq",
            429,
            build_error_body("m1 20 requests per minute. Upgrade for 1000 requests per day."),
            RateLimitError,
        ),
        ("GeminiNative", 429, build_error_body("m1 Your prepayment credits are depleted."), QuotaError),
        ("GeminiNative", 400, build_error_body(details=[{"reason": "API_KEY_INVALID"}]), AuthenticationError),
        (
            "VertexAI",
            400,
            build_error_body("m1 the input token count is 9 but model only supports up to 8"),
            ContextLengthError,
        ),
        (
            "Groq",
            409,
            build_error_body("m1 failed to call a tool with the words: insufficient balance"),
            BadRequestError,
        ),
        ("Anthropic", 529, build_error_body(type="overloaded_error"), ServerError),
    ],
)
def test_provider_on_vendor_error_response_raises_matching_error_class(serve, provider_name, status, body, error_class):
    server = serve(build_raw_reply(json.dumps(body), status=status))
    _, error = run_stream(server.provider(getattr(providers, provider_name), retry=NO_RETRY))
    assert type(error) is error_class
    assert error.status == status
    assert "m1" in str(error)
    assert json.loads(error.body) == body


def test_api_error_after_pickle_round_trip_preserves_response_details(serve):
    body = json.dumps(build_error_body(code="slow_down"))
    headers = {"Retry-After": "120", "X-Request-Id": "r1"}
    provider = serve(build_raw_reply(body, status=429, headers=headers)).provider()
    _, original_error = capture_result(lambda: provider.chat("hi"))
    error = pickle.loads(pickle.dumps(original_error))
    assert error.code == "slow_down"
    assert error.retry_after == 120
    assert error.request_id == "r1"
    assert error.attempts == 1
    assert error.provider == "openai-compatible"
    assert error.partial.content == ""


def test_error_message_for_large_html_body_is_truncated_and_printable(serve):
    server = serve(build_raw_reply("<p>down</p>\n\x1b[2J" * 50_000, status=521))
    _, error = run_stream(server.provider(retry=NO_RETRY))
    message = str(error)
    assert "521" in message
    assert len(message) < 1100
    assert message.isprintable()


def test_provider_on_refused_connection_raises_network_error_with_address():
    with reserve_closed_url() as url:
        _, error = run_stream(providers.Ollama("m", base_url=url, retry=FAST_RETRY))
    assert type(error) is NetworkError
    assert urlsplit(url).netloc in str(error)
    assert error.attempts == 3
    assert isinstance(error.__cause__, ConnectionRefusedError)


@pytest.mark.parametrize("is_streaming", [True, False])
def test_provider_on_retry_reuses_idempotency_key(serve, is_streaming):
    server = serve(Reply.error(503), build_raw_reply(Cut()), "a")
    provider = server.provider(retry=FAST_RETRY)
    result = run_stream(provider)[0] if is_streaming else provider.chat("hi")
    provider.chat("hi")
    keys = [request.headers["Idempotency-Key"] for request in server.requests]
    assert result.content == "a"
    assert keys[0] == keys[1] == keys[2]
    assert keys[3] != keys[0]
    error_summaries = [attempt.error.summary if attempt.error else None for attempt in result.stats.attempts]
    assert error_summaries == ["ServerError (503)", "NetworkError", None]


def test_retry_delay_after_repeated_errors_increases_exponentially_up_to_max_backoff(serve):
    callback = RecordingCallback()
    retry_policy = RetryPolicy(attempts=5, backoff=0.04, max_backoff=0.16)
    _, error = run_stream(serve(Reply.error(500)).provider(retry=retry_policy), callback)
    assert error.attempts == 5
    delays = [attempt.wait for attempt in callback.get_values("retry")]
    # Jitter reduces each delay by a random amount.
    for delay, max_delay in zip(delays, [0.04, 0.08, 0.16, 0.16], strict=True):
        assert 0 <= delay <= max_delay
    assert max(delays) > 0.08


@pytest.mark.parametrize(
    "build_headers",
    [
        lambda: {"Retry-After": "30"},
        lambda: {"retry-after-ms": "30000", "Retry-After": "1"},
        lambda: {"retry-after-ms": "0", "Retry-After": "30"},
        lambda: {"Retry-After": formatdate(time.time() + 30, usegmt=True)},
    ],
    ids=["seconds", "milliseconds take precedence", "zero milliseconds", "HTTP date"],
)
def test_provider_with_retry_after_header_uses_header_value_as_retry_delay(serve, build_headers):
    callback = RecordingCallback()
    with serve(build_raw_reply("", status=429, headers=build_headers())).provider() as provider:
        provider.stream_chat("hi", callback)
        failed_attempts = wait_until(lambda: callback.get_values("retry"))
        assert 20 < failed_attempts[0].wait <= 30


@pytest.mark.parametrize("retry_after", ["soon", "nan", "-5", "0"])
def test_provider_with_invalid_retry_after_header_falls_back_to_backoff(serve, retry_after):
    server = serve(build_raw_reply("", status=429, headers={"Retry-After": retry_after}), "a")
    assert server.provider(retry=FAST_RETRY).chat("hi").content == "a"


@pytest.mark.parametrize(
    ("body", "expected_seconds"),
    [
        ([build_error_body(details=[{"retryDelay": "45.5s"}])], 45.5),
        (build_error_body("Limit reached. Please try again in 1m2.5s."), 62.5),
        (build_error_body("Retry after 250 ms"), 0.25),
        (build_error_body("Try again in 2 days."), 172800),
        (build_error_body("Try again in 1d2h."), 93600),
        (build_error_body("Retry after 3 other requests have finished"), None),
        (build_error_body(metadata={"retry_after_seconds": 7}), 7),
    ],
)
def test_api_error_with_delay_in_response_body_sets_retry_after(serve, body, expected_seconds):
    server = serve(build_raw_reply(json.dumps(body), status=429))
    _, error = run_stream(server.provider(retry=NO_RETRY))
    assert error.retry_after == expected_seconds


@pytest.mark.parametrize(
    ("status", "header_value", "expected_attempt_count"), [(400, "true", 3), (503, "false", 1), (429, "False", 1)]
)
def test_retry_decision_with_should_retry_header_ignores_status_code(
    serve, status, header_value, expected_attempt_count
):
    server = serve(build_raw_reply("{}", status=status, headers={"x-should-retry": header_value}))
    _, error = run_stream(server.provider(retry=FAST_RETRY))
    assert error.attempts == expected_attempt_count


def test_provider_with_retry_after_above_total_timeout_raises_rate_limit_error_immediately(serve):
    provider = serve(Reply.error(429, retry_after=50)).provider(timeouts=Timeouts(total=40))
    with pytest.raises(RateLimitError):
        provider.stream_chat("hi").result(TEST_TIMEOUT)


@pytest.mark.parametrize("output_step", ["a", Thinking("t")], ids=["content", "thinking"])
def test_stream_interrupted_after_output_is_not_retried(serve, output_step):
    server = serve(Reply(output_step, Cut()), "again")
    _, error = run_stream(server.provider(retry=FAST_RETRY))
    assert type(error) is TruncatedError
    assert len(server.requests) == 1


def test_provider_on_sequential_calls_reuses_connection_until_server_closes_it(serve):
    server = serve("a", Reply.error(400), "a")
    provider = server.provider(retry=NO_RETRY)
    assert [run_stream(provider)[0].content for _ in range(3)] == ["a", "", "a"]
    server.drop_connections()
    assert provider.chat("hi").content == "a"
    assert [request.connection for request in server.requests] == [1, 1, 1, 2]


def test_provider_on_read_events_exception_fails_call_with_partial_result(serve):
    class FailingHookProvider(providers.OpenAICompatible):
        def read_events(self, events):
            yield from (next(events), next(events))
            raise KeyError

    result, error = run_stream(serve(Reply("a", "b")).provider(FailingHookProvider))
    assert result.content == "a"
    assert isinstance(error.__cause__, KeyError)
