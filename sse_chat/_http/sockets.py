"""Socket operations that another thread can interrupt: connecting, polling and shutting down."""

import errno
import math
import os
import select
import socket
import ssl
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

from urllib3.util import wait_for_read

from .._concurrency.cancellation import CancellationToken
from .._concurrency.descriptors import descriptor_budget, is_descriptor_shortage
from .._types.exceptions import BusyError
from .dns import resolve_host

# On Linux, shutting down a socket wakes every thread that is waiting on it. Other platforms do not guarantee that, so
# each poll there has a timeout, after which the caller checks for cancellation.
_NEEDS_POLL_TIMEOUT = sys.platform != "linux"
_POLL_TIMEOUT_SECONDS = 0.025
_MAX_CONNECT_SECONDS_PER_ADDRESS = 3.0
_DESCRIPTOR_TIMEOUT_SECONDS = 1.0
_DESCRIPTOR_RETRY_INTERVAL_SECONDS = 0.025
_CONNECT_IN_PROGRESS_ERRNOS = (errno.EINPROGRESS, errno.EWOULDBLOCK, errno.EINTR, getattr(errno, "WSAEWOULDBLOCK", -1))


def create_poll_function(
    sock: socket.socket, *, wait_for_write: bool = False, use_timeout: bool = _NEEDS_POLL_TIMEOUT
) -> Callable[[], object]:
    """Return a function that blocks until `sock` is readable, or writable if `wait_for_write` is true.

    The function returns a true value when `sock` is ready. If `use_timeout` is true or the platform has no
    `select.poll`, it returns a false value after `_POLL_TIMEOUT_SECONDS`.
    """
    if hasattr(select, "poll"):
        poller = select.poll()
        poller.register(sock, select.POLLOUT if wait_for_write else select.POLLIN)
        return partial(poller.poll, _POLL_TIMEOUT_SECONDS * 1000) if use_timeout else poller.poll
    read_sockets = [] if wait_for_write else [sock]
    write_sockets = [sock] if wait_for_write else []
    return lambda: any(select.select(read_sockets, write_sockets, [sock], _POLL_TIMEOUT_SECONDS))


def is_readable(sock: socket.socket, timeout: float) -> bool:
    """Block until `sock` is readable or `timeout` seconds have passed, and return whether it is readable."""
    return wait_for_read(sock, timeout)


def shut_down_socket(sock: socket.socket) -> None:
    """Shut down `sock`, which wakes the threads that are waiting on it and notifies the peer.

    Calling `close()` from another thread does neither.
    """
    with suppress(OSError):
        # `SSLSocket.shutdown` is bypassed, because it would disable TLS while another thread is still reading.
        socket.socket.shutdown(sock, socket.SHUT_RDWR)


def clear_tls_errors() -> None:
    """Empty the current thread's OpenSSL error queue.

    Call this after a TLS socket has failed or closed, before the thread reads another TLS socket. Recent Python
    versions leave the failure in the queue, where it would break a healthy connection (cpython#148594). The only
    public way to empty the queue is to start a handshake, which this function does in memory.
    """
    with suppress(ssl.SSLError):
        _get_dummy_tls_context().wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_side=True).do_handshake()


@cache
def _get_dummy_tls_context() -> ssl.SSLContext:
    return ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)


def open_descriptor_with_retry[T](open_descriptor: Callable[[], T], cancellation: CancellationToken) -> T:
    """Return `open_descriptor()`, and retry it while no file descriptor is free.

    Raises BusyError if the shortage lasts for `_DESCRIPTOR_TIMEOUT_SECONDS` (1 s) or half the remaining time of
    `cancellation`, or if `cancellation` is triggered during the shortage.

    A descriptor shortage is a local problem, so it must not end as a NetworkError or a connect timeout, which count
    against the vendor's circuit breaker.
    """
    deadline = time.monotonic() + min(_DESCRIPTOR_TIMEOUT_SECONDS, cancellation.get_remaining_time() / 2)
    while True:
        try:
            return open_descriptor()
        except OSError as error:
            if not is_descriptor_shortage(error):
                raise
            error_message = error.strerror
        budget = descriptor_budget.get()
        if cancellation.reason or time.monotonic() >= deadline:
            budget.log_shortage("a call could not connect, and failed with BusyError")
            raise BusyError(
                f"No file descriptor is free for a connection ({error_message}); retry later, or increase ulimit -n"
            )
        budget.close_idle_connections()
        cancellation.sleep(_DESCRIPTOR_RETRY_INTERVAL_SECONDS)


def release_descriptor_reservation() -> None:
    """Release the current thread's descriptor reservation. Call this once the thread's socket is open."""
    descriptor_budget.get().reservations.discard(threading.get_ident())


def connect_to_host(host: str, port: int, cancellation: CancellationToken) -> socket.socket:
    """Resolve `host`, connect to `port` on each address in order, and return the first connected socket.

    Raises:
        OSError: The lookup failed, every address failed, no descriptor is free, or `cancellation` was triggered.
    """
    last_error = OSError(f"{host} resolved to no addresses")
    try:
        address_infos = resolve_host(host, port, cancellation)
    except socket.gaierror:
        # A resolver may report a descriptor shortage as an unknown host name. In that case, this raises EMFILE.
        os.close(os.open(os.devnull, os.O_RDONLY))
        raise
    for index, (socket_domain, socket_type, protocol, _, address) in enumerate(address_infos):
        if cancellation.reason:
            raise ConnectionAbortedError
        # An unresponsive address, as with broken IPv6 routing, must leave time for the remaining addresses.
        remaining_count = len(address_infos) - index
        if remaining_count > 1:
            timeout = min(cancellation.get_remaining_time() / remaining_count, _MAX_CONNECT_SECONDS_PER_ADDRESS)
        else:
            timeout = math.inf
        try:
            sock = socket.socket(socket_domain, socket_type, protocol)
            _connect_socket(sock, address, cancellation, deadline=time.monotonic() + timeout)
            return sock
        except OSError as error:
            if is_descriptor_shortage(error):
                raise
            last_error = error
    raise last_error


def _connect_socket(
    sock: socket.socket, address: tuple[object, ...], cancellation: CancellationToken, deadline: float
) -> None:
    """Connect `sock` to `address` before the monotonic time `deadline`. On failure, close `sock` and re-raise.

    An interrupt that shuts down `sock` is attached to `cancellation`, and remains attached on success.
    """
    try:
        release_descriptor_reservation()
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setblocking(False)
        error_number = sock.connect_ex(address)
        cancellation.attach_interrupt(
            partial(shut_down_socket, sock)
        )  # only now, since a shutdown before `connect_ex` has no effect
        if error_number in _CONNECT_IN_PROGRESS_ERRNOS:
            poll_writable = create_poll_function(sock, wait_for_write=True, use_timeout=True)
            while not cancellation.reason and not poll_writable():
                if time.monotonic() > deadline:
                    raise TimeoutError
            error_number = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if error_number or cancellation.reason:
            error_number = error_number or errno.ECONNABORTED
            raise OSError(error_number, os.strerror(error_number))
        sock.setblocking(True)
    except BaseException:
        cancellation.detach_interrupt()
        sock.close()
        raise
