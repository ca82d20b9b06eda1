"""Helpers that read server-sent events from a web server or a WSGI application, as a browser does."""

import http.client
import json
from contextlib import closing, contextmanager
from wsgiref.util import setup_testing_defaults
from wsgiref.validate import validator

from sse_chat import sse

from .calls import TEST_TIMEOUT


def parse_events(chunks):
    """Decode the SSE byte strings `chunks`, and return a list of (event type, parsed JSON data) pairs."""
    return [(event.event, json.loads(event.data)) for event in sse.decode(chunks)]


def join_content(events):
    """Return the concatenated text of the `content` events in `events`."""
    return "".join(json.loads(event.data)["text"] for event in events if event.event == "content")


def iter_validated_body(application):
    """Send a GET request to the WSGI `application` through wsgiref's validator, and yield the body chunks."""

    def start_response(status, headers, exc_info=None):
        """Discard `status`, `headers` and `exc_info`."""

    environ = {"QUERY_STRING": ""}
    setup_testing_defaults(environ)
    with closing(validator(application)(environ, start_response)) as body:
        yield from body


class SSEClient:
    """An HTTP client for the loopback `port`, which stores the session cookie and decodes events incrementally."""

    def __init__(self, port):
        self.port = port
        self.cookie = {}  # the Cookie request header, after the server has set a cookie

    @contextmanager
    def send_request(self, method, path, body=None, headers=None):
        """Send a `method` request for `path` with `headers` and the JSON `body`, and yield the response.

        The `events` attribute of the response iterates over its server-sent events.

        Each request uses a new connection, so any worker process may handle it.
        """
        request_headers = {"Content-Type": "application/json", **self.cookie, **(headers or {})}
        encoded_body = None if body is None else json.dumps(body)
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=2 * TEST_TIMEOUT)) as connection:
            connection.request(method, path, encoded_body, request_headers)
            with closing(connection.getresponse()) as response:
                if cookie := response.getheader("Set-Cookie"):
                    self.cookie = {"Cookie": cookie.partition(";")[0]}
                response.events = sse.decode(iter(response.read1, b""))
                yield response

    def post_json(self, path, body=None, headers=None):
        """POST `body` as JSON to `path` with `headers`, and return the status code and the parsed JSON response."""
        with self.send_request("POST", path, body, headers) as response:
            return response.status, json.loads(response.read())

    def start_stream(self, prompt="hi"):
        """POST `prompt` to /streams, and return the URL path of the new stream."""
        _, response_body = self.post_json("/streams", {"prompt": prompt})
        return "/streams/" + response_body["id"]
