"""Tests that run the stress tests briefly, and apply the fuzzer's assertions to its corpus and to mutated JSON."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sse_chat.wsgi import from_ui_messages

from ..support.offline import PROVIDER_BY_PATH, decode_response
from ..support.programs import posix_only, run_python
from .fuzz import UI_MESSAGES, check_ui_messages, iter_seed_inputs, run_fuzz_target

# Inputs for which the fuzzer has found a bug.
FUZZER_REGRESSION_INPUTS = [b"*@\x1c2"]
EDGE_CASE_VALUES = [None, True, 0, -1, 1e99, "", "x", "\ud800", [], [None], [[]], [{}], {}, {"a": []}, {"type": []}]


def run_stress_module(module_name, call_count):
    """Run the module `module_name` in a subprocess with `call_count` as `--calls`, and return its JSON report."""
    script = f"import runpy\nrunpy.run_module({module_name!r}, run_name='__main__')"
    return json.loads(run_python(script, "--calls", call_count, timeout=110))


def iter_json_fields(value):
    """Yield (container, key or index) for each item that is nested at any depth in the JSON data `value`."""
    if isinstance(value, dict):
        keys = value.keys()
    elif isinstance(value, list):
        keys = range(len(value))
    else:
        return
    for key in keys:
        yield value, key
        yield from iter_json_fields(value[key])


def test_client_stress_with_injected_faults_reports_success_and_failure_statuses():
    report = run_stress_module("tests.stress.client_stress", 1500)
    expected_statuses = {
        "completed",
        "StreamCancelled",
        "TruncatedError",
        "DeadlineError",
        "CallbackError",
        "completed after continuation",
    }
    assert report["calls"] == 1500
    assert expected_statuses <= set(report["final_statuses"])


@posix_only
def test_web_stress_with_worker_restarts_reports_done_and_error_statuses():
    report = run_stress_module("tests.stress.web_stress", 300)
    assert report["calls"] == 300
    assert report["final_statuses"]["done"] > 100
    assert "error" in report["final_statuses"]


@posix_only
def test_conversation_stress_with_worker_restarts_runs_tools_and_reports_statuses():
    report = run_stress_module("tests.stress.conversation_stress", 300)
    assert report["calls"] == 300
    assert report["killed"] == 1
    assert {"complete", "awaiting_approval", "stopped", "failed"} <= set(report["stored_statuses"])
    assert set(report["tool_runs"]) == {"get_order", "refund_order"}


def test_fuzz_target_with_seed_and_regression_inputs_raises_no_exception():
    for fuzz_input in (*iter_seed_inputs(), *FUZZER_REGRESSION_INPUTS):
        run_fuzz_target(fuzz_input)


@pytest.mark.parametrize("protocol_index", range(3), ids=["completions", "messages", "responses"])
@settings(max_examples=400)
@given(st.booleans(), st.integers(0, 10_000), st.sampled_from(EDGE_CASE_VALUES))
def test_decoder_with_mutated_field_returns_valid_types(protocol_index, is_non_streaming, field_index, new_value):
    """Replace the JSON value at `field_index` with `new_value`, because byte mutations rarely produce valid JSON.

    `protocol_index` and `is_non_streaming` select the response from the seed corpus.
    """
    # The corpus starts with a streaming and a non-streaming response for each protocol, after a 2-byte header each.
    corpus_index = 2 * protocol_index + (1 if is_non_streaming else 0)
    lines = list(iter_seed_inputs())[corpus_index][2:].splitlines()
    payloads = [json.loads(line.removeprefix(b"data: ")) for line in lines if line.rstrip().endswith(b"}")]
    fields = [field for payload in payloads for field in iter_json_fields(payload)]
    container, key = fields[field_index % len(fields)]
    container[key] = new_value
    body = "".join(f"data: {json.dumps(payload)}\n\n" for payload in payloads).encode()

    decoded = decode_response(list(PROVIDER_BY_PATH)[protocol_index], [body])

    assert isinstance(decoded["content"], str)
    assert isinstance(decoded["finish_reason"], str | None)


def test_from_ui_messages_with_mutated_field_raises_only_config_error():
    field_count = len(list(iter_json_fields(UI_MESSAGES)))
    for field_index in range(field_count):
        for new_value in EDGE_CASE_VALUES:
            # Unlike deepcopy, a JSON round trip also separates the dicts that UI_MESSAGES contains more than once.
            ui_messages = json.loads(json.dumps(UI_MESSAGES))
            container, key = list(iter_json_fields(ui_messages))[field_index]
            container[key] = new_value
            check_ui_messages(json.dumps(ui_messages))
    assert len(from_ui_messages(UI_MESSAGES)) == 6
