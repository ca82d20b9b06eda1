"""A WSGI application that uses RelayMiddleware, and helpers that send raw HTTP requests to that application.

The application reads two environment variables: `STACK` is a Python expression that builds the middleware stack, and
`STALL` is the `stall` argument of RelayMiddleware, in seconds.
"""

import http.client
import socket

from .browser import SSEClient
from .calls import TEST_TIMEOUT

MIDDLEWARE_APP_SOURCE = """
import gzip, os, zlib
from sse_chat import providers
from sse_chat.wsgi import RelayMiddleware, SSEResponse, StreamHub

client = providers.create(os.environ["MODEL"], base_url=os.environ["BASE_URL"])
hub = StreamHub(heartbeat=600)

def route_request(environ, start_response):
    match environ["PATH_INFO"]:
        case "/health":
            start_response("200 OK", [("Content-Length", "2")])
            return [b"ok"]
        case "/hub":
            return hub.relay(hub.start(client, "hi"))(environ, start_response)
        case "/save":
            return stream_and_save_result(environ, start_response)
        case "/two-responses":
            return stream_two_responses(environ, start_response)
        case "/django-style":
            response = SSEResponse(client.stream("hi"))
            start_response("200 OK", list(response.headers.items()))
            return response
        case "/heartbeat":
            return SSEResponse(client.stream("hi"), 0.05)(environ, start_response)
    return SSEResponse(client.stream("hi"), 600)(environ, start_response)

def stream_and_save_result(environ, start_response):
    with client.stream("hi") as stream:
        yield from SSEResponse(stream)(environ, start_response)
    print("saved", stream.result().content, flush=True)

def stream_two_responses(environ, start_response):
    yield from SSEResponse(client.stream("hi"))(environ, start_response)
    try:
        yield from (b"event: bet", b"", b"ween\\ndata: {}\\n\\n")
        assert not environ["QUERY_STRING"]  # a test sends a query string to make this view raise
        yield from SSEResponse(client.stream("hi"))
    finally:
        print("view exited", flush=True)

def add_header_lazily(app):
    def generate_body(environ, start_response):
        yield from app(environ, lambda status, headers: start_response(status, [*headers, ("X-Inner", "1")]))
    return generate_body

def buffer_body(app):
    return lambda environ, start_response: [b"".join(app(environ, start_response))]

def compress_body(app):
    def generate_body(environ, start_response):
        compressor = zlib.compressobj(0, wbits=31)
        for chunk in app(environ, start_response):
            yield compressor.compress(chunk) + compressor.flush(zlib.Z_SYNC_FLUSH)
        yield compressor.flush()
    return generate_body

def add_relay(app):
    return RelayMiddleware(app, stall=float(os.environ.get("STALL", 60)))

app = eval(os.environ.get("STACK", "add_relay(route_request)"))
"""


def send_raw_request(port, path="/", http_version="1.1", extra_headers="", method="GET"):
    """Send a `method` request for `path` to the loopback `port`, and return the socket.

    The request uses `http_version` and has no body. `extra_headers` is inserted verbatim after the `Host` header. The
    socket has a 64 KiB receive buffer.
    """
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    sock.settimeout(TEST_TIMEOUT)
    sock.connect(("127.0.0.1", port))
    sock.sendall(f"{method} {path} HTTP/{http_version}\r\nHost: localhost\r\n{extra_headers}\r\n".encode())
    return sock


def read_response_head(sock):
    """Read the status line and headers from `sock`, and return the response with its body unread."""
    response = http.client.HTTPResponse(sock)
    response.begin()
    return response


def is_healthy(port):
    """Return whether the server on `port` responds to `GET /health`, which requires an idle server thread."""
    with SSEClient(port).send_request("GET", "/health") as response:
        return response.read() == b"ok"
