"""An HTTP server on the loopback interface that sends scripted responses."""

import http.client
import socket
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from io import BufferedIOBase
from itertools import count
from pathlib import Path
from typing import Any, Self, Unpack

import orjson

from .._http.sockets import shut_down_socket
from .._types.headers import Headers
from .._types.secrets import clear_traceback_locals
from ..providers import ChatProvider, OpenAICompatible, ProviderArguments
from ._certificates import create_server_ssl_context
from ._encoders import create_encoder, is_streaming_path
from ._response_writer import ClientDisconnected, ResponseWriter
from ._script import Reply

_LOOPBACK_ADDRESS = "127.0.0.1"
_LISTEN_BACKLOG = 1024
_THREAD_NAME = "fake-server"
_SHUTDOWN_TIMEOUT_SECONDS = 1
_MAX_REQUEST_LINE_BYTES = 65536
# A current version, so that the Ollama provider does not interpret scripted usage as a truncated prompt.
_OLLAMA_VERSION_BODY = b'{"version":"0.24.0"}'


@dataclass(frozen=True, slots=True)
class RecordedRequest:
    """An HTTP request that a `FakeServer` received.

    Attributes:
        path: The request path, including the query string.
        headers: The request headers, as a case-insensitive mapping.
        json: The body, parsed as JSON. An empty body is parsed as `{}`.
        body: The body exactly as it was received, for example to verify a signature.
        connection: The number of the connection, starting at 1. Requests on one keep-alive connection have the same
            number.
        client_left: An event that is set if the client disconnects before the response is complete.
    """

    path: str
    headers: Headers = field(repr=False)
    json: Any
    body: bytes = field(repr=False)
    connection: int
    client_left: threading.Event = field(default_factory=threading.Event, repr=False)


type ReplySource = Reply | str | Callable[[RecordedRequest], Reply]


class FakeServer:
    """A chat server for tests, which listens on a free port of 127.0.0.1 as soon as it is created.

    The request path selects the protocol of each response: Anthropic Messages, Bedrock Converse, Gemini, Ollama, OpenAI
    Responses, or by default Chat Completions. The response is streamed if the request enables streaming.

    Each connection is served by a separate daemon thread. Use the server as a context manager, or call `close`.

    Args:
        *replies: One entry for each request, in order. The last entry is repeated for all later requests. An entry is a
            `Reply`, a string (a reply with that one content delta), or a function that takes the `RecordedRequest` and
            returns a `Reply`. The function runs on the thread of the connection. Defaults to "Hello".
        tls: Whether to serve HTTPS, with a certificate from a temporary certificate authority. Defaults to False.
        record: Whether to append each request to `requests`. Defaults to True.

    Attributes:
        url: The base URL, such as "http://127.0.0.1:54321/v1".
        port: The TCP port that the server listens on.
        requests: The recorded requests, in order of arrival. Ollama version requests are not recorded.
        ca_file: The path of the CA certificate, to pass as `verify` to a provider. None unless `tls` is True.

    Raises:
        ConfigError: If `tls` is True and the extra `sse-chat[testing]` is not installed.
    """

    def __init__(self, *replies: ReplySource, tls: bool = False, record: bool = True) -> None:
        self._reply_sources = replies or ("Hello",)
        self._should_record = record
        self._tool_call_numbers = count()
        self._ca_directory = tempfile.TemporaryDirectory(prefix="sse-chat-") if tls else None
        self.ca_file = Path(self._ca_directory.name, "ca.pem") if self._ca_directory else None
        self._ssl_context = create_server_ssl_context(self.ca_file) if self.ca_file else None
        self._listener = socket.create_server((_LOOPBACK_ADDRESS, 0), backlog=_LISTEN_BACKLOG)
        self.port: int = self._listener.getsockname()[1]
        scheme = "https" if tls else "http"
        self.url = f"{scheme}://{_LOOPBACK_ADDRESS}:{self.port}/v1"

        # Guards the next four attributes, and is notified for each request.
        self._condition = threading.Condition()
        self.requests: list[RecordedRequest] = []
        self._threads_by_socket: dict[socket.socket, threading.Thread] = {}
        self._request_count = 0
        self._is_closed = False

        self._accept_thread = threading.Thread(target=self._accept_connections, name=_THREAD_NAME, daemon=True)
        self._accept_thread.start()

    @clear_traceback_locals
    def provider(
        self, kind: type[ChatProvider] = OpenAICompatible, model: str = "fake", **arguments: Unpack[ProviderArguments]
    ) -> ChatProvider:
        """Create a provider of class `kind` for `model`, which sends its requests to this server.

        Args:
            kind: The provider class. Defaults to `OpenAICompatible`.
            model: The model name. Defaults to "fake".
            **arguments: Constructor arguments for the provider. They override the defaults: `api_key` is a dummy key,
                `proxies` is empty, `base_url` is `self.url`, and `verify` is `self.ca_file` if the server uses TLS.

        Returns:
            A new instance of `kind`. Closing the server does not close it.

        Raises:
            ConfigError: If the provider rejects an argument.
        """
        default_arguments: ProviderArguments = {
            "api_key": "sk-fake-key",
            "proxies": {},
            "verify": self.ca_file or True,
            "base_url": self.url,
        }
        return kind(model, **(default_arguments | arguments))

    def wait_for_request(self, number: int = 1, timeout: float = 10) -> RecordedRequest:
        """Block the calling thread until the server has recorded `number` requests.

        Args:
            number: The 1-based index of the request to wait for. Defaults to 1.
            timeout: The maximum time to wait, in seconds. Defaults to 10.

        Returns:
            The request `requests[number - 1]`. Its response may still be in progress.

        Raises:
            TimeoutError: If fewer than `number` requests are recorded within `timeout`. With `record=False`, no request
                is recorded.
        """
        with self._condition:
            if not self._condition.wait_for(lambda: len(self.requests) >= number, timeout):
                raise TimeoutError(
                    f"Timed out after {timeout} s waiting for request number {number}: {len(self.requests)} recorded"
                )
            return self.requests[number - 1]

    def drop_connections(self) -> None:
        """Close all open connections, idle or active. The server continues to accept new connections.

        Blocks until the thread of each connection has exited, for at most 1 second per connection.
        """
        with self._condition:
            threads = list(self._threads_by_socket.values())
            for sock in self._threads_by_socket:
                shut_down_socket(sock)
        for thread in threads:
            thread.join(_SHUTDOWN_TIMEOUT_SECONDS)

    def close(self) -> None:
        """Stop listening, close all connections, and delete `ca_file`. Later calls have no effect.

        Blocks until the server threads have exited, for at most 1 second per thread.
        """
        with self._condition:
            if self._is_closed:
                return
            self._is_closed = True
        # Connecting is the only portable way to wake a thread that is blocked in accept().
        with suppress(OSError):
            socket.create_connection((_LOOPBACK_ADDRESS, self.port), timeout=_SHUTDOWN_TIMEOUT_SECONDS).close()
        self._accept_thread.join(_SHUTDOWN_TIMEOUT_SECONDS)
        self._listener.close()
        self.drop_connections()
        if self._ca_directory:
            self._ca_directory.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def _accept_connections(self) -> None:
        connection_number = 0
        while not self._is_closed:
            with suppress(OSError):
                sock, _ = self._listener.accept()
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if self._ssl_context:
                    sock = self._ssl_context.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
                connection_number += 1
                thread = threading.Thread(
                    target=self._serve_connection, args=(sock, connection_number), name=_THREAD_NAME, daemon=True
                )
                with self._condition:
                    self._threads_by_socket[sock] = thread
                    thread.start()

    def _serve_connection(self, sock: socket.socket, connection_number: int) -> None:
        try:
            with suppress(OSError, ValueError, http.client.HTTPException), sock.makefile("rb") as reader:
                while request := _read_request(reader, connection_number):
                    is_reusable = self._handle_request(sock, request)
                    if not is_reusable:
                        break
        finally:
            with self._condition:
                del self._threads_by_socket[sock]
                sock.close()

    def _handle_request(self, sock: socket.socket, request: RecordedRequest) -> bool:
        """Send the response to `request` on `sock`, and return whether the connection can be reused."""
        if request.path.partition("?")[0].endswith("/api/version"):
            # The Ollama provider sends this request by itself, so it does not consume a scripted reply.
            _send_ollama_version(sock)
            return True
        reply = _resolve_reply(self._record_request(request), request)
        model = request.json.get("model", "fake")
        encoder = create_encoder(request.path, model, tool_call_numbers=self._tool_call_numbers)
        writer = ResponseWriter(sock, reply, encoder, is_streaming=_is_streaming_request(request))
        try:
            return writer.write_response()
        except ClientDisconnected:
            request.client_left.set()
            return False

    def _record_request(self, request: RecordedRequest) -> ReplySource:
        """Record `request`, notify the threads in `wait_for_request`, and return the next item of `_reply_sources`.

        `request` is appended to `requests` only if `_should_record` is true.
        """
        with self._condition:
            reply_index = min(self._request_count, len(self._reply_sources) - 1)
            self._request_count += 1
            if self._should_record:
                self.requests.append(request)
            self._condition.notify_all()
        return self._reply_sources[reply_index]


def _read_request(reader: BufferedIOBase, connection_number: int) -> RecordedRequest | None:
    """Read the next HTTP request from `reader`, and return a RecordedRequest whose `connection` is `connection_number`.

    Return None if the client has disconnected or the request line is malformed.
    """
    match reader.readline(_MAX_REQUEST_LINE_BYTES).split():
        case [_method, path, _http_version]:
            headers = Headers(http.client.parse_headers(reader).items())
            body = reader.read(int(headers.get("content-length", 0)))
            return RecordedRequest(path.decode(), headers, orjson.loads(body or b"{}"), body, connection_number)
        case _:
            return None


def _resolve_reply(reply_source: ReplySource, request: RecordedRequest) -> Reply:
    if callable(reply_source):
        return reply_source(request)
    if isinstance(reply_source, str):
        return Reply(reply_source)
    return reply_source


def _is_streaming_request(request: RecordedRequest) -> bool:
    if is_streaming_path(request.path):
        return True
    # Only Ollama streams when the body has no `stream` field.
    is_ollama_request = request.path.endswith("/api/chat")
    return bool(request.json.get("stream", is_ollama_request))


def _send_ollama_version(sock: socket.socket) -> None:
    sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(_OLLAMA_VERSION_BODY), _OLLAMA_VERSION_BODY))
