"""Functions that start child processes for a measurement, increase the open file limit, and read the peak memory."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .._types.exceptions import ChatError

if sys.platform == "win32":

    def raise_open_file_limit() -> None:
        """Do nothing, because Windows has no equivalent of `RLIMIT_NOFILE` for sockets."""

    def get_peak_memory_bytes() -> int | None:
        """Return None, because Windows has no `resource` module."""
        return None

else:
    import resource

    _MAX_OPEN_FILES = 65_536
    _MAX_OPEN_FILES_WITHOUT_HARD_LIMIT = 10_240

    def raise_open_file_limit() -> None:
        """Increase the soft `RLIMIT_NOFILE` to the hard limit, up to `_MAX_OPEN_FILES` (65,536).

        Without a hard limit, the new value is 10,240. The limit is process-wide, so call this only in a benchmark
        process.
        """
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        new_limit = _MAX_OPEN_FILES_WITHOUT_HARD_LIMIT if hard_limit < 0 else min(hard_limit, _MAX_OPEN_FILES)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, new_limit), hard_limit))

    def get_peak_memory_bytes() -> int | None:
        """Return the peak resident set size of this process, in bytes."""
        # On Linux, ru_maxrss survives exec, so it includes the peak of the parent process. VmHWM does not.
        with suppress(OSError):
            if match := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
                return int(match[1]) * 1024
        # The unit of ru_maxrss is bytes on macOS, and kibibytes elsewhere.
        bytes_per_unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


@contextmanager
def run_child_process(module: str, *arguments: str) -> Iterator[subprocess.Popen[bytes]]:
    """Run the Python module `module` with `arguments` in a child process, yield the process, and kill it on exit.

    Its stdin and stdout are pipes. The process runs in a new session, so it does not receive the SIGINT that Ctrl-C
    sends.
    """
    command = [sys.executable, "-m", module, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def run_load_server(module: str = "sse_chat._bench.server", *arguments: str, scheme: str = "http") -> Iterator[str]:
    """Run the load server `module` with `arguments` in a child process, and yield its origin.

    The origin starts with `scheme`, as in `http://127.0.0.1:8000`. Raises ChatError if the process exits before it
    prints its port.
    """
    with run_child_process(module, *arguments) as process:
        assert process.stdout is not None
        port_line = process.stdout.readline()
        if not port_line:
            raise ChatError("the built-in load server exited before it reported its port")
        yield f"{scheme}://127.0.0.1:{int(port_line)}"
