"""Loopback ports, TCP servers and an HTTP proxy, for tests of the network layer."""

import select
import socket
import threading
from contextlib import contextmanager, suppress


def find_free_port():
    """Return a loopback port that is currently unused."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def reserve_closed_url():
    """Yield a loopback URL that refuses connections. The port stays bound, so that no other socket can use it."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{sock.getsockname()[1]}/v1"


@contextmanager
def reserve_unresponsive_port():
    """Yield the port of a listener whose backlog is full. On Linux, `connect()` to that port blocks."""
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        yield listener.getsockname()[1]


class TcpServer:
    """A loopback server that calls `handle_connection(sock)` on a new thread for each connection."""

    def __init__(self, handle_connection):
        self._connection_handler = handle_connection
        self._sockets = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.settimeout(0.05)
        self.port = self._listener.getsockname()[1]
        self._is_accepting = True
        self._accept_thread = threading.Thread(target=self._accept_connections, daemon=True)
        self._accept_thread.start()

    def _accept_connections(self):
        """Start a handler thread for each incoming connection, until `__exit__` is called."""
        while self._is_accepting:
            with suppress(TimeoutError):
                sock, _ = self._listener.accept()
                self._sockets.append(sock)
                threading.Thread(target=self._run_handler, args=(sock,), daemon=True).start()

    def _run_handler(self, sock):
        """Call `_connection_handler` with `sock`, then close `sock`. Suppress OSError and ValueError."""
        with suppress(OSError, ValueError), sock:
            self._connection_handler(sock)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._is_accepting = False
        self._accept_thread.join()
        self._listener.close()
        for sock in self._sockets:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)


class UnresponsiveServer(TcpServer):
    """A server that reads up to 64 bytes from a connection and never responds.

    Attributes:
        data_received: An event that the server sets after its first read.
        may_drain: An event that the test sets to make the server read until EOF. The server waits up to 10 s for it.
        client_disconnected: An event that the server sets on EOF or a connection error.
    """

    def __init__(self):
        self.data_received = threading.Event()
        self.may_drain = threading.Event()
        self.client_disconnected = threading.Event()
        super().__init__(self._discard_request)

    def _discard_request(self, sock):
        """Read once from `sock`, wait for `may_drain`, and then read until the client disconnects."""
        with suppress(ConnectionError):
            sock.recv(64)
            self.data_received.set()
            self.may_drain.wait(10)
            while sock.recv(1 << 20):
                pass
        self.client_disconnected.set()


class Proxy(TcpServer):
    """An HTTP proxy that tunnels CONNECT requests and forwards all other data, always to loopback `target_port`.

    If `tls_context` is given, clients connect to the proxy over TLS. `request_heads` holds the result of the first
    read from each connection.
    """

    def __init__(self, target_port, tls_context=None):
        self.target_port = target_port
        self.request_heads = []
        self._tls_context = tls_context
        super().__init__(self._relay_connection)
        scheme = "https" if tls_context else "http"
        self.url = f"{scheme}://127.0.0.1:{self.port}"

    def _relay_connection(self, client_socket):
        """Copy data in both directions between `client_socket` and `target_port`, until either peer disconnects."""
        if self._tls_context:
            client_socket = self._tls_context.wrap_socket(client_socket, server_side=True)
        with client_socket, socket.create_connection(("127.0.0.1", self.target_port)) as target_socket:
            request_head = client_socket.recv(65536)
            self.request_heads.append(request_head)
            if request_head.startswith(b"CONNECT"):
                client_socket.sendall(b"HTTP/1.1 200 Connected\r\n\r\n")
            else:
                target_socket.sendall(request_head)
            while True:
                readable_sockets, _, _ = select.select([client_socket, target_socket], [], [])
                for source in readable_sockets:
                    data = source.recv(65536)
                    if not data:
                        return
                    destination = target_socket if source is client_socket else client_socket
                    destination.sendall(data)
