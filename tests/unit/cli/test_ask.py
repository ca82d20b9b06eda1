"""Tests of `sse-chat ask`."""

import json
import os
import signal
import threading

import pytest

from sse_chat import Usage
from sse_chat.testing import Cut, Reply, Stall, Thinking, Wait

from ...support.calls import TEST_TIMEOUT
from ...support.command import build_server_arguments, run_command, spawn_command
from ...support.programs import posix_only


def test_ask_with_demo_option_prints_simulation_notice():
    process = run_command("ask", "--demo", "--max-tokens", 3, "--thinking", "off", "Hello")
    assert process.returncode == 0
    assert process.stdout == 'You said: "Hello"\n'
    assert "simulated" in process.stderr


def test_ask_with_stats_option_writes_content_to_stdout_and_diagnostics_to_stderr(serve):
    server = serve(Reply(Thinking("hmm"), "你", "好", usage=Usage(1, 2, 3)))
    arguments = ["--system", "s", "-t", 0.5, "--stop", "x", "--stats", "two", "words"]
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    process = run_command("ask", *build_server_arguments(server), *arguments, env=environment)
    assert process.stdout == "你好\n"
    for expected_text in ("hmm", "connect", "first token", "tokens/s"):
        assert expected_text in process.stderr
    body = server.requests[0].json
    assert [message["content"] for message in body["messages"]] == ["s", "two words"]
    assert body["temperature"] == 0.5
    assert body["stop"] == ["x"]


@pytest.mark.parametrize(
    ("prompt_arguments", "expected_prompt"),
    [
        pytest.param([], "管道", id="no-argument"),
        pytest.param(["-"], "管道", id="hyphen"),
        pytest.param(["Read:"], "Read:\n\n管道", id="prefix"),
    ],
)
def test_ask_with_piped_stdin_includes_input_in_prompt(serve, prompt_arguments, expected_prompt):
    server = serve()
    run_command("ask", *build_server_arguments(server), *prompt_arguments, input="\ufeff管道\r\n")
    assert server.requests[0].json["messages"][0]["content"] == expected_prompt


def test_ask_with_output_format_option_prints_structured_output(serve):
    server = serve(Reply("a", "b"), Reply("a", "b"), Reply("a", Cut()))
    command = ["ask", *build_server_arguments(server)]
    json_process = run_command(*command, "--json", "hi")
    assert json.loads(json_process.stdout)["content"] == "ab"

    raw_lines = run_command(*command, "--raw", "hi").stdout.splitlines()
    timestamps, payloads = zip(*(line.split(None, 1) for line in raw_lines), strict=True)
    assert sorted(timestamps, key=float) == list(timestamps)
    assert json.loads(payloads[1])["choices"][0]["delta"] == {"content": "a"}

    failed_process = run_command(*command, "--json", "hi")
    output = json.loads(failed_process.stdout)
    assert failed_process.returncode == 1
    assert output["content"] == "a"
    assert output["error"]["type"] == "TruncatedError"


def test_ask_with_config_option_uses_configured_provider(serve, tmp_path):
    server = serve("routed")
    config_path = tmp_path / "router.toml"
    config_path.write_text(f'[providers.a]\nmodel = "vllm/m"\nbase_url = "{server.url}"')
    assert run_command("ask", "--config", config_path, "hi").stdout == "routed\n"


@pytest.mark.parametrize(
    ("arguments", "expected_exit_status", "expected_message"),
    [
        pytest.param(["-m", "bailian/m", "hi"], 2, "DASHSCOPE_API_KEY", id="missing-api-key"),
        pytest.param(["-m", "nobody/m", "hi"], 2, "ollama", id="unknown-vendor"),
        pytest.param(["-m", "ollama/m"], 2, "empty", id="empty-prompt"),
        pytest.param(["-m", "ollama/m", "-t", "nan", "hi"], 2, "temperature", id="invalid-temperature"),
        pytest.param(["hi"], 2, "--demo", id="missing-model"),
        pytest.param(["-m", "ollama/m", "hi"], 1, "no such model", id="multiline-vendor-error"),
    ],
)
def test_ask_on_error_prints_one_line_to_stderr(serve, arguments, expected_exit_status, expected_message):
    server = serve(Reply.error(404, "no such\nmodel"))
    process = run_command("ask", "--base-url", server.url, *arguments)
    assert process.returncode == expected_exit_status
    assert process.stdout == ""
    assert len(process.stderr.splitlines()) == 1
    assert expected_message in process.stderr


@posix_only
def test_ask_on_sigint_during_streaming_cancels_call(serve):
    server = serve(Reply("a", Stall()))
    with spawn_command("ask", *build_server_arguments(server), "hi") as process:
        assert process.stdout.read(1) == "a"
        process.send_signal(signal.SIGINT)
        assert process.wait(TEST_TIMEOUT) == 130
        assert process.stderr.read() == ""
        assert server.requests[0].client_left.wait(TEST_TIMEOUT)


@posix_only
def test_ask_with_closed_stdout_exits_without_error_message(serve):
    resume_event = threading.Event()
    server = serve(Reply("a", Wait(resume_event), "b", Stall()))
    with spawn_command("ask", *build_server_arguments(server), "hi") as process:
        process.stdout.read(1)
        process.stdout.close()
        resume_event.set()
        assert process.wait(TEST_TIMEOUT) == 141
        assert process.stderr.read() == ""


@posix_only
def test_ask_in_interactive_mode_retains_interrupted_response_in_history(serve):
    server = serve("one", Reply("tw", Stall()), "three")
    controller_fd, terminal_fd = os.openpty()
    with spawn_command("ask", *build_server_arguments(server), stdin=terminal_fd) as process:
        os.write(controller_fd, b"1\n2\n")
        assert process.stdout.read(6) == "one\ntw"
        process.send_signal(signal.SIGINT)
        os.write(controller_fd, b"3\n\x04")
        assert process.wait(TEST_TIMEOUT) == 0
        assert process.stdout.read() == "\nthree\n"
    os.close(controller_fd)
    os.close(terminal_fd)
    assert [message["content"] for message in server.requests[2].json["messages"]] == ["1", "one", "2", "tw", "3"]
