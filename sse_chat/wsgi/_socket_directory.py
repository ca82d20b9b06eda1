"""The directories that contain the Unix sockets of `MachineStore` workers.

A socket's path is `<temporary directory>/sse-chat-<app id>-<process tag>/socket`. The directory has mode 0700, so only
processes of the same user can connect.
"""

import hashlib
import inspect
import itertools
import os
import socket
import stat
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from .._concurrency.wsgi_server import wsgi_server
from ._memory_store import PROCESS_TAG_LENGTH

SOCKET_FILE_NAME = "socket"
_PENDING_SOCKET_FILE_NAME = "new"
_APP_ID_LENGTH = 12  # hexadecimal digits
_APP_ID_GLOB = "[0-9a-f]" * _APP_ID_LENGTH
_PROCESS_TAG_GLOB = "[0-9a-f]" * PROCESS_TAG_LENGTH
_MAX_TEMPORARY_PATH_BYTES = 55  # the full path of a Unix socket is limited to about 100 bytes
_LISTEN_BACKLOG = 4096
_STALE_DIRECTORY_AGE = 60
"""Seconds after which a directory without a socket file is stale. Until then, its worker may still create the file."""

_store_counters_by_module: defaultdict[str, itertools.count[int]] = defaultdict(itertools.count)


def get_caller_identity() -> tuple[str, str]:
    """Return a default name for a new store, and the path of the module that is creating that store.

    The name is `<module name>#<index>`, where the index counts the stores that the module has created. Every worker of
    an application therefore computes the same name.
    """
    frame = inspect.currentframe()
    while frame and frame.f_back and str(frame.f_globals.get("__name__")).startswith("sse_chat.wsgi"):
        frame = frame.f_back
    caller_globals = frame.f_globals if frame else {}
    module_name = str(caller_globals.get("__name__")).replace("__mp_main__", "__main__")
    store_index = next(_store_counters_by_module[module_name])
    module_path = os.path.abspath(caller_globals.get("__file__") or ".")
    return f"{module_name}#{store_index}", module_path


def compute_app_id(store_name: str, module_path: str | None) -> str:
    """Return the id that the processes of one application share: a hash of the host name, `store_name` and a scope.

    The scope distinguishes applications with the same default `store_name`. It is the server's listen addresses, which
    do not change when a new release is deployed to another directory, or `module_path` if they are unknown. For an
    explicitly named store, `module_path` is None and there is no scope.
    """
    scope = None
    if module_path is not None:
        scope = wsgi_server.get().listen_addresses or module_path
    identity = repr((socket.gethostname(), store_name, scope))
    return hashlib.sha256(identity.encode()).hexdigest()[:_APP_ID_LENGTH]


def get_directory_path(app_id: str, process_tag: str) -> Path:
    temporary_directory = tempfile.gettempdir()
    if len(os.fsencode(temporary_directory)) > _MAX_TEMPORARY_PATH_BYTES:
        temporary_directory = "/tmp"
    return Path(temporary_directory, f"sse-chat-{app_id}-{process_tag}")


def list_process_tags(app_id: str) -> set[str]:
    """Return the tags of the processes of the application `app_id` that have a socket directory.

    A process has a socket directory while it stores streams.
    """
    pattern = get_directory_path(app_id, _PROCESS_TAG_GLOB)
    return {directory.name[-PROCESS_TAG_LENGTH:] for directory in pattern.parent.glob(pattern.name)}


def create_listening_socket(directory: Path) -> socket.socket:
    """Create `directory` if it is missing, and return a Unix socket that listens in it.

    Raises OSError if `directory` cannot be created or is not private, or if the socket cannot be bound.
    """
    with suppress(FileExistsError):
        directory.mkdir(0o700)
    _check_directory_is_private(directory)
    sock = socket.socket(socket.AF_UNIX)
    try:
        # The file gets its final name only after `listen`, because a peer deletes a socket that refuses connections.
        sock.bind(str(directory / _PENDING_SOCKET_FILE_NAME))
        sock.listen(_LISTEN_BACKLOG)
        os.rename(directory / _PENDING_SOCKET_FILE_NAME, directory / SOCKET_FILE_NAME)
    except OSError:
        sock.close()
        remove_directory(directory)
        raise
    return sock


def connect_socket(directory: Path, timeout: float) -> socket.socket:
    """Return a socket that is connected to the listener in `directory`, with a timeout of `timeout` seconds.

    Raises OSError if `directory` is not private or the connection fails. A stale `directory` is removed.
    """
    _check_directory_is_private(directory)
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.settimeout(timeout)
        sock.connect(str(directory / SOCKET_FILE_NAME))
    except OSError as error:
        sock.close()
        if _is_directory_stale(directory, error):
            remove_directory(directory)
        raise
    return sock


def remove_stale_directories(parent_directory: Path) -> None:
    """Remove the current user's stale socket directories in `parent_directory`.

    This includes those of other applications, because a killed application may never run again.
    """
    for directory in parent_directory.glob(f"sse-chat-{_APP_ID_GLOB}-{_PROCESS_TAG_GLOB}"):
        remove_directory_if_stale(directory)


def remove_directory_if_stale(directory: Path) -> None:
    with suppress(OSError):
        connect_socket(directory, timeout=0).close()


def remove_directory(directory: Path) -> None:
    with suppress(OSError):
        for file_name in (SOCKET_FILE_NAME, _PENDING_SOCKET_FILE_NAME):
            (directory / file_name).unlink(missing_ok=True)
        directory.rmdir()


def _is_directory_stale(directory: Path, connect_error: OSError) -> bool:
    if isinstance(connect_error, FileNotFoundError):
        return time.time() - directory.stat().st_mtime > _STALE_DIRECTORY_AGE
    return isinstance(connect_error, ConnectionRefusedError)


def _check_directory_is_private(directory: Path) -> None:
    """Raise FileNotFoundError unless `directory` is a directory that only the current user can access.

    Another user could create a directory with the expected name, and listen on a socket in it.
    """
    status = directory.lstat()
    is_accessible_to_others = status.st_mode & (stat.S_IRWXG | stat.S_IRWXO) != 0
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or is_accessible_to_others:
        raise FileNotFoundError(f"{directory} is not a private directory of the current user")
