"""Helpers that run Python scripts and loopback servers in subprocesses, and terminate them by process id."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from .calls import wait_until
from .network import find_free_port

ROOT = Path(__file__).parents[2]
posix_only = pytest.mark.skipif(os.name != "posix", reason="requires fork and POSIX signals")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="depends on Linux-specific behavior")


def skip_or_fail_test(reason):
    """Skip the test with the message `reason`, or fail it if SSE_CHAT_REQUIRE_PROGRAMS is set.

    Call this when a required program is missing. CI installs every program, so it sets that variable.
    """
    if os.environ.get("SSE_CHAT_REQUIRE_PROGRAMS"):
        pytest.fail(reason)
    pytest.skip(reason)


def find_program(*names):
    """Return the path of the first installed executable in `names`. Skip or fail the test if there is none."""
    search_path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", ""), "/usr/sbin"])
    for name in names:
        if program_path := shutil.which(name, path=search_path):
            return program_path
    return skip_or_fail_test(f"{names[0]} is not installed")


def run_python(code, *arguments, timeout=60, **process_options):
    """Run `code` with the command-line `arguments` in a new interpreter, and return its stripped stdout.

    Assert exit status 0 and an empty stderr. `timeout` (in seconds) and `process_options` are passed to
    `subprocess.run`.
    """
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(code), *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=timeout, cwd=ROOT, **process_options)
    assert process.returncode == 0, f"exit status {process.returncode}: {process.stderr}"
    assert process.stderr == "", process.stderr
    return process.stdout.strip()


def is_listening(port):
    """Return whether the loopback `port` accepts a TCP connection."""
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) == 0


def _kill_process_tree(pid):
    """Kill the process `pid` and all of its descendants."""
    parent = psutil.Process(pid)
    for process in [parent, *parent.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def run_server_process(command, port, env=None, **process_options):
    """Start `command` with `env` added to the environment, and yield its Popen object when it listens on `port`.

    `process_options` are keyword arguments for Popen. The Popen object has an additional method, `read_log()`. On exit,
    kill the process and its descendants, and print the last 3,000 bytes of the log.
    """
    with tempfile.TemporaryFile() as log_file:

        def read_log():
            """Return the first 1 MiB of the server's combined stdout and stderr."""
            return os.pread(log_file.fileno(), 1 << 20, 0).decode(errors="replace")

        environment = {**os.environ, **(env or {})}
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file, **process_options
        )
        try:
            wait_until(lambda: process.poll() is not None or is_listening(port), 60)
            assert process.poll() is None, f"{command[0]} exited with status {process.returncode} during startup"
            process.read_log = read_log
            yield process
        finally:
            if process.poll() is None:
                _kill_process_tree(process.pid)
            process.wait()
            log_file.seek(0)
            print(log_file.read()[-3000:].decode(errors="replace"))


class RedisServer:
    """A context manager that runs redis-server on a free loopback port, with additional command-line `arguments`.

    Entering it sets the attributes `port`, `url`, `process` and `client`.
    """

    def __init__(self, *arguments):
        self._arguments = arguments

    def __enter__(self):
        import redis

        self.port = find_free_port()
        self._data_directory = tempfile.TemporaryDirectory()
        command = [find_program("redis-server"), "--port", str(self.port), "--bind", "127.0.0.1", "--save", ""]
        command += self._arguments
        self._process_context = run_server_process(command, self.port, cwd=self._data_directory.name)
        self.process = self._process_context.__enter__()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url)
        return self

    def __exit__(self, *exc_info):
        self.client.close()
        self._process_context.__exit__(*exc_info)
        self._data_directory.cleanup()
