"""A subclass of `http.client.HTTPResponse` that parses common response headers quickly, and never logs them."""

import http.client
import re

_SIMPLE_200_HEADER_BLOCK = re.compile(rb"HTTP/1\.1 200 [ -~]*\r\n((?:[\w-]+:[ -~]*\r\n){1,99})\r\n")
"""An HTTP/1.1 200 status line, 1 to 99 header lines in printable ASCII (group 1), and the terminating blank line."""
_MAX_CONTENT_LENGTH_DIGITS = 15
_HTTP_VERSION_1_1 = 11
"""The value of `HTTPResponse.version` for HTTP/1.1."""


class FastHTTPResponse(http.client.HTTPResponse):
    """An `HTTPResponse` with a fast path for the headers of a typical 200 response."""

    def begin(self) -> None:
        if self._parse_headers_fast_path():
            return
        super().begin()
        # urllib3 would log a header line that cannot be parsed, and the server may have echoed the API key in it.
        self.headers.defects.clear()
        self.headers.set_payload("")

    def _parse_headers_fast_path(self) -> bool:
        """Parse the headers of a well-formed keep-alive 200 response with a chunked or fixed-length body.

        The standard library parses headers with its email parser, which adds 5% to the CPU time of a `chat` call.

        Returns:
            False for any other response, in which case no input has been consumed.
        """
        match = _SIMPLE_200_HEADER_BLOCK.match(self.fp.peek())
        if match is None:
            return False
        header_items = [line.split(":", 1) for line in match[1].decode().split("\r\n")[:-1]]
        headers = {name.lower(): value.strip() for name, value in header_items}
        is_chunked = headers.get("transfer-encoding") == "chunked"
        content_length = headers.get("content-length", "")
        if is_chunked:
            has_valid_framing = not content_length
        else:
            has_valid_framing = (
                content_length.isdigit()
                and len(content_length) <= _MAX_CONTENT_LENGTH_DIGITS
                and "transfer-encoding" not in headers
            )
        is_keep_alive = headers.get("connection", "keep-alive") == "keep-alive"
        has_duplicate_names = len(headers) < len(header_items)
        if not has_valid_framing or not is_keep_alive or has_duplicate_names:
            return False

        self.fp.read(match.end())
        self.version = _HTTP_VERSION_1_1
        self.status = 200
        self.code = 200
        self.reason = "OK"
        self.chunked = is_chunked
        self.chunk_left = None
        self.will_close = False
        self.length = None if is_chunked else int(content_length)
        self.headers = http.client.HTTPMessage()
        self.msg = self.headers
        for name, value in header_items:
            self.headers.set_raw(name, value.strip())
        return True
