"""Cancellable DNS lookups. `getaddrinfo` cannot be interrupted, so each lookup runs on its own thread."""

import copy
import ipaddress
import socket
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from .._concurrency.blocking_task import BlockingTask
from .._concurrency.cancellation import CancellationToken
from .._concurrency.per_process import PerProcess

_MAX_SHARED_LOOKUP_AGE_SECONDS = 0.5
"""The maximum age of a running lookup that another call may share. An older lookup may be stalled."""


class _DnsLookup(BlockingTask[Sequence[Any]]):
    def __init__(self, host: str, port: int) -> None:
        super().__init__()
        self._host_and_port = (host, port)
        self.start_time = time.monotonic()

    def resolve_name(self) -> Sequence[Any]:
        try:
            return socket.getaddrinfo(*self._host_and_port, type=socket.SOCK_STREAM)
        finally:
            _running_lookups.get().pop(self._host_and_port, None)


_running_lookups: PerProcess[dict[tuple[str, int], _DnsLookup]] = PerProcess(dict)


def resolve_host(host: str, port: int, cancellation: CancellationToken) -> Sequence[Any]:
    """Block until `host` is resolved, and return the result of `socket.getaddrinfo` for `host` and `port`.

    Raises:
        OSError: The lookup failed, or `cancellation` was triggered (`ConnectionAbortedError`).
        BusyError: No thread could be started for the lookup.
    """
    if _is_ip_address(host):
        return socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    lookup = _running_lookups.get().get((host, port))
    if lookup is None or lookup.is_done or time.monotonic() - lookup.start_time > _MAX_SHARED_LOOKUP_AGE_SECONDS:
        lookup = _DnsLookup(host, port)
        _running_lookups.get()[host, port] = lookup
        lookup.start_thread("sse-chat-dns", lookup.resolve_name)
    if not lookup.wait_until_done(cancellation):
        raise ConnectionAbortedError
    if lookup.error is not None:
        raise copy.copy(lookup.error)  # a copy, so that calls that share the lookup do not share a traceback
    return lookup.get_result()


@lru_cache(maxsize=64)
def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
