"""Helpers that run the sse-chat command in a subprocess."""

import signal
import subprocess
import sys

COMMAND = [sys.executable, "-m", "sse_chat"]


def run_command(*arguments, input="", **process_options):
    """Run sse-chat with `arguments` and with `input` on stdin, and return the CompletedProcess.

    `process_options` are keyword arguments for `subprocess.run`.
    """
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, input=input, capture_output=True, encoding="utf-8", timeout=100, **process_options)


def _reset_sigint_handler():
    """Restore the default SIGINT handler, because a test run in a background job inherits SIG_IGN."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def spawn_command(*arguments, stdin=subprocess.DEVNULL):
    """Start sse-chat with `arguments`, and return the Popen object, which has text pipes for stdout and stderr.

    `stdin` is the standard input of the process (default: `subprocess.DEVNULL`).
    """
    return subprocess.Popen(
        [*COMMAND, *map(str, arguments)],
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=_reset_sigint_handler,
    )


def build_server_arguments(server):
    """Return the command-line arguments that make sse-chat send its requests to the FakeServer `server`."""
    return ["-m", "openai-compatible/m", "--base-url", server.url]
