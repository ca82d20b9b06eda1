"""The launcher of the standby process, which stores finished streams when no other worker can accept them.

A server may start a replacement only after the old worker has exited (gunicorn's `--max-requests`, uWSGI's reload), and
a new worker has no listener before its first stream. The standby process serves the streams as any worker does.

The standby process is a new interpreter, because a fork would retain the application's memory and run its at-fork
hooks.
"""

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ._memory_store import FinishedStream
from ._transfer import send_streams

_STARTUP_TIMEOUT = 10.0  # seconds
_ENTRY_POINT = "import sys; from sse_chat.wsgi._machine_store import run_standby; run_standby(*sys.argv[1:])"


def start_standby(app_id: str, max_bytes: int, server_pid: int, streams: Sequence[FinishedStream]) -> bool:
    """Start a standby process for `app_id`, send it `streams`, and return whether it has stored them.

    The process stores up to `max_bytes` bytes, and exits when the process `server_pid` exits. Raises OSError if it
    cannot be started, or if the transfer fails or blocks for `_STARTUP_TIMEOUT` (10 s).
    """
    import_paths = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(import_paths), "TMPDIR": tempfile.gettempdir()}
    command = [_find_interpreter(), "-S", "-P", "-c", _ENTRY_POINT, app_id, str(max_bytes), str(server_pid)]
    parent_socket, child_socket = socket.socketpair()
    with parent_socket:
        with child_socket:
            subprocess.Popen(
                command,
                stdin=child_socket.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=environment,
            )
        parent_socket.settimeout(_STARTUP_TIMEOUT)
        return send_streams(parent_socket, streams)


def is_process_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:  # a master process may run as root
        pass
    return True


def _find_interpreter() -> str:
    """Return the path of the Python interpreter. Under uWSGI, `sys.executable` may be the server's own binary."""
    if Path(sys.executable).name.startswith("python"):
        return sys.executable
    executable_name = f"python{sys.version_info.major}.{sys.version_info.minor}"
    executable_path = Path(sys.exec_prefix, "bin", executable_name)
    if not executable_path.exists():
        executable_path = Path(sys.base_exec_prefix, "bin", executable_name)
    return str(executable_path)
