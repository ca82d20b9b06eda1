"""Stress test of the client with injected faults: `python -m tests.stress.client_stress --calls 100000 --seed 1`.

The seed determines the behavior of each server and caller. Thread scheduling is nondeterministic, and a 10 microsecond
switch interval increases the number of interleavings.
"""

import argparse
import contextvars
import gc
import json
import logging
import math
import random
import sys
import threading
import time
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import psutil

import sse_chat
from sse_chat import (
    BreakerPolicy,
    RateLimit,
    RetryPolicy,
    Router,
    StreamAsyncExecutor,
    Timeouts,
    ToolLoop,
    Workflow,
    providers,
)
from sse_chat.testing import FakeServer
from sse_chat.wsgi import SSEResponse, StreamHub

from ..support.calls import RecordingCallback, capture_result, wait_until
from .fault_injector import TOOL_RESULT, FaultInjector, assert_valid_text

CALLS_PER_ITERATION = 500
SHUTDOWN_CALL_INDEX = CALLS_PER_ITERATION - 20
CALLER_THREAD_COUNT = 16
MAX_WORKERS = 10
MAX_PROVIDER_CONCURRENCY = 4
TIMEOUT_SECONDS = 60
MAX_RSS_GROWTH_MIB = 25
MAX_OBJECT_COUNT_GROWTH = 10_000
current_call_id = contextvars.ContextVar("current_call_id")


class MemorySample(NamedTuple):
    """The resident set size of the process, and the number of objects that the garbage collector tracks."""

    rss_mib: int
    object_count: int


class RandomizedCallback(RecordingCallback):
    """A callback that accumulates content in `text`. `rng` determines whether it allows restarts, sleeps or raises."""

    def __init__(self, rng):
        super().__init__(restart=rng.random() < 0.5)
        self.text = ""
        self._behavior = rng.choice(["normal"] * 8 + ["sleep", "raise"])
        self.blocks = self._behavior == "sleep" or rng.random() < 0.5

    def on_content(self, text):
        super().on_content(text)
        self.text += text
        if self._behavior == "sleep":
            time.sleep(0.002)
        elif self._behavior == "raise" and len(self.events) == 3:
            raise KeyError

    def on_restart(self, partial):
        assert partial.content == self.text
        allows_restart = super().on_restart(partial)
        if allows_restart:
            self.text = ""
        return allows_restart


def assert_valid_result(call_id, result, error, allows_continuation):
    """Assert that `result.content` is valid for `call_id`, and that `error` is None or caused by an injected fault.

    Unless `allows_continuation` is true, all of the content must come from one attempt.
    """
    try:
        assert_valid_text(call_id, result.content, is_complete=not error, allows_continuation=allows_continuation)
    except AssertionError as assertion_error:
        assertion_error.add_note(repr([(attempt, attempt.error) for attempt in result.stats.attempts]))
        raise
    assert type(error) is not sse_chat.ChatError, error.__cause__
    if isinstance(error, sse_chat.CallbackError):
        assert isinstance(error.__cause__, KeyError), error.__cause__


def assert_events_match_result(events, result, error):
    """Assert that the SSE `events` carry `result.content`, followed by the terminal event that matches `error`."""
    if isinstance(error, sse_chat.StreamCancelled):
        expected_terminal_type = "cancelled"
    elif error:
        expected_terminal_type = "error"
    else:
        expected_terminal_type = "done"
    events = [event for event in events if event.event != "tool_call"]
    assert [event.event for event in events] == ["content"] * (len(events) - 1) + [expected_terminal_type]
    assert "".join(json.loads(event.data)["text"] for event in events[:-1]) == result.content


def describe_final_status(result, error):
    """Return the label under which the report counts a call that ended with `result` and `error`."""
    if error:
        return type(error).__name__
    attempts = [attempt for attempt in result.stats.attempts if attempt.is_hedge or attempt.continues_at]
    if not attempts:
        return "completed"
    return "completed after hedge" if attempts[-1].is_hedge else "completed after continuation"


class StressIteration:
    """The servers, executor and clients for CALLS_PER_ITERATION (500) calls, with faults determined by `seed`.

    Each method that `choose_interface` can return makes one call, and returns (result, error). If its interface
    supports cancellation, the method cancels the call unless `cancel_delay` (in seconds) is None.
    """

    def __init__(self, seed):
        self.seed = seed
        fault_injector = FaultInjector(seed)
        self.servers = [FakeServer(fault_injector, record=False), FakeServer(fault_injector, tls=True, record=False)]
        self.executor = StreamAsyncExecutor(MAX_WORKERS, 12, max_per_tenant=3)
        self.finished_callbacks = []  # (callback, number of events when its call finished)
        self.observed_call_ids = []  # one item for each CallRecord
        self.allowed_record_counts = {}  # by call id
        self.tool_run_call_ids = []  # one item for each run of the tool
        provider_options = {
            "executor": self.executor,
            "max_concurrency": MAX_PROVIDER_CONCURRENCY,
            "observers": [lambda record: self.observed_call_ids.append(current_call_id.get())],
            "retry": RetryPolicy(backoff=0.002),
            "timeouts": Timeouts(queue=0.3, connect=1, first_token=0.15, idle=0.1, total=2),
        }
        provider_classes = (providers.OpenAICompatible, providers.Anthropic, providers.OpenAIResponses)
        rate_limits = (None, RateLimit(20, 2000, per=0.1))
        self.providers = [
            server.provider(provider_class, rate_limit=rate_limit, **provider_options)
            for server, rate_limit in zip(self.servers, rate_limits, strict=True)
            for provider_class in provider_classes
        ]
        breaker = BreakerPolicy(failures=2, cooldown=0.02)
        self.routers = [Router(self.providers[::-2], breaker=breaker, hedge=hedge) for hedge in (None, 0.01)]
        self.hub = StreamHub(retention=2, heartbeat=0.05)

    def run_random_call(self, call_index):
        """Make and verify call number `call_index`, and return its final status.

        `seed` and `call_index` determine the pseudorandom client, interface and options.
        """
        rng = random.Random(f"{self.seed}/{call_index}")
        call_id = f"call{call_index}"
        current_call_id.set(call_id)
        model = rng.choice(self.routers if rng.random() < 0.5 else self.providers)
        allows_continuation = rng.random() < 0.3
        client = self.choose_client(rng, model)
        run_call = self.choose_interface(rng)
        cancel_delay = rng.choice([0, rng.random() / 50]) if rng.random() < 0.25 else None
        if call_index == SHUTDOWN_CALL_INDEX and rng.random() < 0.5:
            self.executor.shutdown(wait=False, cancel=rng.random() < 0.7)
        options = {"tenant": rng.choice([None, None, "a", "b"]), "continue_on_cut": allows_continuation}
        try:
            result, error = run_call(client, call_id, rng, cancel_delay, **options)
        except sse_chat.BusyError, sse_chat.ClosedError:
            self.allowed_record_counts[call_id] = {0}
            return "rejected"

        assert_valid_result(call_id, result, error, allows_continuation)
        uses_tool = isinstance(client, ToolLoop)
        step_count = 2 if uses_tool else 1
        if error and client is not model:
            # A workflow or a tool loop can fail before it has started all of its steps.
            self.allowed_record_counts[call_id] = range(step_count + 1)
        else:
            self.allowed_record_counts[call_id] = {step_count}
        tool_run_count = self.tool_run_call_ids.count(call_id)
        tool_results = [message for message in result.messages if message.get("content") == TOOL_RESULT]
        assert tool_run_count == len(tool_results), (call_id, result.messages)
        assert tool_run_count <= 1, (call_id, result.messages)
        if not error:
            assert tool_run_count == (1 if uses_tool else 0)
        return describe_final_status(result, error)

    def choose_client(self, rng, model):
        """Return `model`, or a Workflow or a ToolLoop that calls `model`, as selected by `rng`."""
        workflow = Workflow(lambda run, request: run.answer(model, request), executor=self.executor)
        tool_loop = ToolLoop(model, [self.record_tool_run], executor=self.executor)
        return rng.choice([model] * 6 + [workflow, tool_loop])

    def choose_interface(self, rng):
        """Return a `run_*_call` method selected by `rng`, such as `run_callback_call` or `run_hub_call`."""
        methods = [self.run_callback_call] * 3
        methods += [self.run_iterator_call, self.run_chat_call, self.run_relay_call, self.run_hub_call]
        method = rng.choice(methods)
        return self.run_map_call if rng.random() < 0.05 else method

    # The tool that FaultInjector calls. A docstring would be sent with each request, as the tool description.
    def record_tool_run(self, call_id: str):
        self.tool_run_call_ids.append(call_id)
        return TOOL_RESULT

    def run_map_call(self, client, call_id, rng, cancel_delay, **options):
        """Send the prompt `call_id` with `options` through `client.map`, and return (result, error).

        `rng` and `cancel_delay` are unused.
        """
        (result_or_error,) = client.map([call_id], **options)
        if isinstance(result_or_error, sse_chat.ChatError):
            return result_or_error.partial, result_or_error
        return result_or_error, None

    def run_chat_call(self, client, call_id, rng, cancel_delay, **options):
        """Send the prompt `call_id` with `options` through `client.chat`, and return (result, error).

        `rng` and `cancel_delay` are unused.
        """
        return capture_result(lambda: client.chat(call_id, **options))

    def run_callback_call(self, client, call_id, rng, cancel_delay, **options):
        """Send the prompt `call_id` with `options` through `client.stream_chat`, and return (result, error).

        Unless `cancel_delay` is None, cancel the call after that many seconds. Assert that the events of the callback,
        which `rng` configures, match the result.
        """
        callback = RandomizedCallback(rng)
        handle = client.stream_chat(call_id, callback, **options)
        was_cancelled = False
        if cancel_delay is not None and not handle.wait(cancel_delay):
            was_cancelled = handle.cancel()
        delta_count_at_cancel = len(callback.get_values("content"))
        result, error = capture_result(lambda: handle.result(TIMEOUT_SECONDS))

        assert callback.text == result.content
        if handle.cancelled():
            assert callback.terminal_event_type == "cancel"
        elif error:
            assert callback.terminal_event_type == "error"
        else:
            assert callback.terminal_event_type == "complete"
        if was_cancelled:
            assert handle.cancelled()
            assert len(callback.get_values("content")) <= delta_count_at_cancel + 1
        self.finished_callbacks.append((callback, len(callback.events)))
        return result, error

    def run_iterator_call(self, client, call_id, rng, cancel_delay, **options):
        """Send the prompt `call_id` with `options` through `client.stream`, and return (result, error).

        Unless `cancel_delay` is None, close the stream after the first delta. `rng` is unused.
        """
        stream = client.stream(call_id, **options)
        deltas = []
        with stream, suppress(sse_chat.ChatError):
            if cancel_delay is None:
                deltas.extend(stream)
            else:
                deltas.append(next(stream, ""))
        result, error = capture_result(lambda: stream.result(TIMEOUT_SECONDS))
        if cancel_delay is None:
            assert "".join(deltas) == result.content
        else:
            assert result.content.startswith("".join(deltas))
        return result, error

    def run_relay_call(self, client, call_id, rng, cancel_delay, **options):
        """Stream the prompt `call_id` with `options` from `client` through an SSEResponse, and return (result, error).

        Assert that the SSE events match the result. `rng` and `cancel_delay` are unused.
        """
        stream = client.stream(call_id, **options)
        events = list(sse_chat.sse.decode(SSEResponse(stream, 0.05)))
        result, error = capture_result(stream.result)
        assert_events_match_result(events, result, error)
        return result, error

    def run_hub_call(self, client, call_id, rng, cancel_delay, **options):
        """Send the prompt `call_id` with `options` to `client` through `hub`, and return (result, error).

        Unless `cancel_delay` is None, cancel the stream after that many seconds. Reconnect after one event, and assert
        that the events match the result. `rng` is unused.
        """
        on_end_arguments = []

        def record_final_result(result, error):
            on_end_arguments.append((result, error))

        stream_id = self.hub.start(client, call_id, on_end=record_final_result, **options)
        if cancel_delay is not None:
            time.sleep(cancel_delay)
            self.hub.cancel(stream_id)
        first_event = next(sse_chat.sse.decode(self.hub.relay(stream_id)))
        remaining_events = sse_chat.sse.decode(self.hub.relay(stream_id, last_event_id=first_event.id))
        events = [first_event, *remaining_events]
        ((result, error),) = on_end_arguments
        assert_events_match_result(events, result, error)
        return result, error

    def shut_down_and_verify_server(self):
        """Shut down `executor`, `providers` and `servers`, and assert that no worker, permit or connection leaked.

        Also assert that each call has an allowed CallRecord count, that the tool ran at most once per call, and that no
        callback method ran after a terminal callback.
        """
        self.executor.shutdown()
        stats = self.executor.stats()
        assert stats.running == 0
        assert stats.queued == 0
        assert stats.peak <= MAX_WORKERS

        record_counts = Counter(self.observed_call_ids)
        for call_id, allowed_counts in self.allowed_record_counts.items():
            assert record_counts[call_id] in allowed_counts, (call_id, record_counts[call_id], allowed_counts)
        assert record_counts.keys() <= self.allowed_record_counts.keys()
        assert max(Counter(self.tool_run_call_ids).values()) == 1
        for callback, event_count in self.finished_callbacks:
            assert len(callback.events) == event_count, "a callback method ran after the terminal callback"

        assert not any(breaker._probe for router in self.routers for breaker in router._breakers.get().values())
        for provider in self.providers:
            assert provider.limiter._state.get().in_flight_count == 0, "a limiter permit was not released"
            provider.close()
        # The client must have closed every connection before the servers are closed.
        wait_until(lambda: not any(server._threads_by_socket for server in self.servers), TIMEOUT_SECONDS)
        for server in self.servers:
            server.close()


def is_garbage_collected(reference):
    """Run the garbage collector, and return whether the target of the weak `reference` has been freed."""
    gc.collect()
    return reference() is None


def run_iteration(seed):
    """Run a StressIteration with `seed`, and return the number of calls for each final status.

    Before returning, wait until the executor of the iteration is garbage-collected.
    """
    iteration = StressIteration(seed)
    with ThreadPoolExecutor(CALLER_THREAD_COUNT) as caller_pool:
        status_counts = Counter(caller_pool.map(iteration.run_random_call, range(CALLS_PER_ITERATION)))
    iteration.shut_down_and_verify_server()
    executor_reference = weakref.ref(iteration.executor)
    del iteration
    wait_until(lambda: is_garbage_collected(executor_reference), TIMEOUT_SECONDS)
    return status_counts


def run_stress_test(call_count, seed):
    """Make at least `call_count` calls with faults determined by `seed`, and return a report.

    Assert that no threads, sockets or memory leaked.
    """
    process = psutil.Process()
    initial_socket_count = len(process.net_connections())
    status_counts = Counter()
    memory_samples = []
    for iteration_index in range(math.ceil(call_count / CALLS_PER_ITERATION)):
        status_counts += run_iteration(f"{seed}/{iteration_index}")
        memory_samples.append(MemorySample(process.memory_info().rss >> 20, len(gc.get_objects())))

    wait_until(lambda: threading.active_count() == 1, TIMEOUT_SECONDS)
    assert len(process.net_connections()) == initial_socket_count
    baseline_sample = memory_samples[len(memory_samples) // 4]  # the first quarter of the run is the warm-up
    final_sample = memory_samples[-1]
    assert final_sample.rss_mib < baseline_sample.rss_mib + MAX_RSS_GROWTH_MIB, memory_samples
    assert final_sample.object_count < baseline_sample.object_count + MAX_OBJECT_COUNT_GROWTH, memory_samples
    return {
        "calls": status_counts.total(),
        "final_statuses": dict(status_counts.most_common()),
        "MiB": [baseline_sample.rss_mib, final_sample.rss_mib],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=2000)
    parser.add_argument("--seed", default="0")
    arguments = parser.parse_args()
    logging.getLogger("sse_chat").setLevel(logging.CRITICAL)
    sys.setswitchinterval(1e-5)
    print(json.dumps(run_stress_test(arguments.calls, arguments.seed)))
