"""Tests of batch processing with `map`."""

import itertools
import signal
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import dataclass

import pytest

import sse_chat
from benchmarks.limited_vendor import RateLimitedVendor
from sse_chat import ConfigError, RetryPolicy, Router, StreamAsyncExecutor, Timeouts, Workflow
from sse_chat.testing import Reply, Stall, Wait

from ...support.calls import NO_RETRY, TEST_TIMEOUT, wait_until
from ...support.docs import find_code_blocks

BATCH_SCRIPT = """
import signal, sys
from sse_chat.providers import VLLM

signal.signal(signal.SIGINT, signal.default_int_handler)
list(VLLM("m", base_url=sys.argv[1]).map(["hi"] * 99, 4))
"""


@dataclass
class Label:
    name: str


def get_prompt(request):
    return request.json["messages"][-1]["content"]


def echo_prompt(request):
    """Return a reply that echoes the prompt of `request`, or HTTP 400 for "bad", or a stalled reply for "stall"."""
    prompt = get_prompt(request)
    if prompt == "bad":
        return Reply.error(400)
    if prompt == "stall":
        return Reply(Stall())
    return Reply(prompt)


def test_map_with_out_of_order_completion_yields_results_in_input_order(serve):
    last_request_received = threading.Event()

    def delay_first_response(request):
        prompt = get_prompt(request)
        if prompt == "0":
            return Reply(Wait(last_request_received), "0")
        if prompt == "3":
            last_request_received.set()
        return echo_prompt(request)

    results = serve(delay_first_response).provider().map(["0", "1", "2", "3"], 2)
    assert [result.content for result in results] == ["0", "1", "2", "3"]


def test_map_with_infinite_input_reads_lazily_with_bounded_prefetch(serve):
    counter = itertools.count()
    results = serve(echo_prompt).provider().map(map(str, counter), concurrency=3)
    assert next(counter) == 0
    assert [result.content for result in itertools.islice(results, 20)] == [str(number) for number in range(1, 21)]
    assert next(counter) <= 21 + 6


def test_map_with_invalid_prompt_yields_error_at_same_index(serve):
    results = list(serve(echo_prompt).provider().map(["a", "bad", None, [], "b"]))
    expected_types = [sse_chat.ChatResult, sse_chat.BadRequestError, ConfigError, ConfigError, sse_chat.ChatResult]
    assert [type(result) for result in results] == expected_types


@pytest.mark.parametrize(
    ("prompts", "options"), [("abc", {}), (5, {}), (["a"], {"concurrency": 0}), (["a"], {"temprature": 1})]
)
def test_map_with_invalid_arguments_raises_config_error_before_iteration(serve, prompts, options):
    with pytest.raises(ConfigError):
        serve().provider().map(prompts, **options)


def test_map_with_failing_input_iterator_yields_pending_results_before_raising(serve):
    results = serve(echo_prompt).provider().map(str(6 // divisor) for divisor in (1, 2, 0))
    assert next(results).content == "6"
    assert next(results).content == "3"
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_map_with_saturated_executor_completes_without_queue_timeout(serve):
    server = serve(lambda request: Reply("a", "b", interval=0.01))
    executor = StreamAsyncExecutor(1, 0)
    provider = server.provider(executor=executor, max_concurrency=1, timeouts=Timeouts(queue=0.001))
    with serve(Reply(Stall())).provider(executor=executor).stream("hi"):
        assert [result.content for result in provider.map(["hi"] * 12)] == ["ab"] * 12


@pytest.mark.parametrize("has_rate_limit_headers", [False, True])
@pytest.mark.parametrize("is_routed", [False, True])
def test_map_with_transient_rate_limit_responses_completes_all_prompts(serve, has_rate_limit_headers, is_routed):
    provider = serve(RateLimitedVendor(20, 10**6, 0.3, sends_headers=has_rate_limit_headers)).provider(retry=NO_RETRY)
    client = Router([provider]) if is_routed else provider
    prompts = [str(number) for number in range(80)]
    assert [result.content for result in client.map(prompts)] == prompts


def test_map_with_persistent_rate_limit_responses_yields_rate_limit_error(serve):
    server = serve(lambda request: Reply.error(429) if get_prompt(request) == "big" else echo_prompt(request))
    provider = server.provider(retry=RetryPolicy(backoff=0.001, max_backoff=0.02, max_retry_after=0.2))
    results = list(provider.map(["big", *["a"] * 50], 4))
    assert type(results[0]) is sse_chat.RateLimitError
    assert {result.content for result in results[1:]} == {"a"}
    assert [type(result) for result in provider.map(["big"] * 3)] == [sse_chat.RateLimitError] * 3


@pytest.mark.parametrize("trigger", ["iterator close", "reference deletion", "provider close"])
def test_unfinished_map_on_cleanup_cancels_remaining_calls(serve, trigger):
    fourth_call_started = threading.Event()

    def generate_prompts():
        yield from ("a", "stall", "stall", "stall")
        # If the first response arrived earlier, `map` would yield its result before reading the fourth prompt.
        fourth_call_started.set()
        yield from ["stall"] * 97

    def delay_first_response(request):
        if get_prompt(request) == "a":
            return Reply(Wait(fourth_call_started), "a")
        return echo_prompt(request)

    server = serve(delay_first_response)
    provider = server.provider()
    results = provider.map(generate_prompts(), 3)
    assert next(results).content == "a"
    assert server.wait_for_request(4)
    if trigger == "iterator close":
        results.close()
    elif trigger == "reference deletion":
        del results
    else:
        provider.close()
        assert {type(result) for result in results} == {sse_chat.StreamCancelled, sse_chat.ClosedError}
    assert all(request.client_left.wait(TEST_TIMEOUT) for request in server.requests if get_prompt(request) == "stall")
    wait_until(lambda: "sse-chat-map" not in [thread.name for thread in threading.enumerate()])
    assert len(server.requests) == 4


def test_map_on_sigint_raises_keyboard_interrupt_and_sends_no_more_requests(serve):
    server = serve(Reply(Stall()))
    command = [sys.executable, "-c", BATCH_SCRIPT, server.url]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        server.wait_for_request(4)
        process.send_signal(signal.SIGINT)
        _, stderr = process.communicate(timeout=TEST_TIMEOUT)
        assert stderr.endswith("KeyboardInterrupt\n")
    assert len(server.requests) == 4


def test_map_with_typed_response_format_parses_each_result(serve):
    provider = serve(lambda request: Reply(f'{{"name": "{get_prompt(request)}"}}')).provider()
    assert [result.parsed for result in provider.map(["a", "b"], response_format=Label)] == [Label("a"), Label("b")]

    def write_label_twice(run, request):
        label = provider.chat(request.messages, response_format=Label).parsed
        run.write(label.name * 2)

    assert [result.content for result in Workflow(write_label_twice).map(["a", "b"])] == ["aa", "bb"]


def test_workflow_on_cancel_cancels_nested_map(serve):
    server = serve(Reply(Stall()))

    def run_infinite_batch(run, request):
        return list(server.provider().map(itertools.repeat("hi"), 2))

    handle = Workflow(run_infinite_batch).stream_chat("hi")
    server.wait_for_request(2)
    assert handle.cancel()
    assert handle.wait(TEST_TIMEOUT)
    assert [request.client_left.wait(TEST_TIMEOUT) for request in server.requests] == [True, True]


@pytest.fixture
def ticket_database(tmp_path):
    """Yield a connection to `tickets.db` in `tmp_path`, with the empty table that docs/rates.md defines."""
    (schema,) = find_code_blocks("docs/rates.md", "sql")
    with closing(sqlite3.connect(tmp_path / "tickets.db", timeout=TEST_TIMEOUT, autocommit=True)) as connection:
        connection.execute(schema)
        yield connection


def insert_tickets(connection, texts):
    connection.executemany("INSERT INTO tickets (text) VALUES (?)", [(text,) for text in texts])


def read_ticket_column(connection, column_name):
    return [value for (value,) in connection.execute(f"SELECT {column_name} FROM tickets ORDER BY id")]


def build_batch_script_command(server):
    """Return the command that runs the batch script in docs/rates.md against `server`."""
    documented_script = find_code_blocks("docs/rates.md", "python")[-1]
    assert '"qwen-plus"' in documented_script
    script = documented_script.replace('"qwen-plus"', f'"m", base_url="{server.url}", api_key="k"')
    return [sys.executable, "-c", script]


def test_documented_batch_script_after_kill_resends_only_unsaved_prompts(serve, tmp_path, ticket_database):
    other_texts = ["duplicate", "duplicate", 'two\nlines; "é"', *map(str, range(20))]
    texts = ["slow", "bad", *other_texts]
    insert_tickets(ticket_database, texts)
    is_first_run = True

    def handle_request(request):
        if is_first_run and get_prompt(request) == "slow":
            return Reply(Stall())
        return echo_prompt(request)

    server = serve(handle_request)
    command = build_batch_script_command(server)

    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        try:
            server.wait_for_request(len(texts))
            wait_until(lambda: read_ticket_column(ticket_database, "label") == [None, None, *other_texts])
        finally:
            process.kill()

    is_first_run = False
    subprocess.run(command, cwd=tmp_path, check=True, timeout=TEST_TIMEOUT)
    assert sorted(map(get_prompt, server.requests)) == sorted([*texts, "bad", "slow"])
    assert read_ticket_column(ticket_database, "label") == ["slow", None, *other_texts]
    slow_error, bad_error, *other_errors = read_ticket_column(ticket_database, "error")
    assert "400" in bad_error
    assert {slow_error, *other_errors} == {None}


@pytest.mark.parametrize(
    "first_reply", [Reply("bill", finish_reason="length"), Reply(" ")], ids=["truncated", "whitespace"]
)
def test_documented_batch_script_with_unusable_label_stores_error_until_next_run(
    serve, tmp_path, ticket_database, first_reply
):
    insert_tickets(ticket_database, ["", "I was charged twice"])
    server = serve(first_reply, "billing")
    command = build_batch_script_command(server)

    subprocess.run(command, cwd=tmp_path, check=True, timeout=TEST_TIMEOUT)
    assert read_ticket_column(ticket_database, "label") == [None, None]
    assert "incomplete or empty" in read_ticket_column(ticket_database, "error")[1]

    subprocess.run(command, cwd=tmp_path, check=True, timeout=TEST_TIMEOUT)
    assert read_ticket_column(ticket_database, "label") == [None, "billing"]
    assert read_ticket_column(ticket_database, "error") == [None, None]
    assert len(server.requests) == 2
