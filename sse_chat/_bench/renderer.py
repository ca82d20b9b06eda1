"""The conversion of a workload to the bytes of an HTTP response."""

from collections.abc import Sequence

from .._types.usage import Usage
from ..testing import Thinking, Tool
from ..testing._encoders import create_encoder
from .workload import Workload

_MODEL_NAME = "gpt-4o-mini-2024-07-18"
_PROMPT_TOKEN_COUNT = 10
_LAST_HTTP_CHUNK = b"0\r\n\r\n"


def encode_response_head(content_type: str, *headers: str) -> bytes:
    """Return the status line and header block of an HTTP 200 response with `content_type` and the lines `headers`.

    The result includes the terminating blank line.
    """
    return "\r\n".join(["HTTP/1.1 200 OK", f"Content-Type: {content_type}", *headers, "", ""]).encode()


class ResponseRenderer:
    """The renderer of one response. The benchmarks subclass it to add other token types and framings.

    Args:
        path: The request path, which selects the wire protocol.
        workload: The `Workload` that specifies the tokens of the response.
        is_padded: Whether each chunk has padding of varying length, as OpenAI's chunks do.
    """

    def __init__(self, path: str, workload: Workload, is_padded: bool = True) -> None:
        self._workload = workload
        self._encoder = create_encoder(path, _MODEL_NAME, is_padded=is_padded)
        self._usage = Usage(_PROMPT_TOKEN_COUNT, workload.token_count, _PROMPT_TOKEN_COUNT + workload.token_count)

    def render_stream(self) -> list[bytes]:
        """Return the segments of a streaming response: the HTTP head, then one chunk per token.

        The last segment also contains the terminal events, and terminates the body.
        """
        deltas = self._encode_deltas()
        deltas[-1] += self._encoder.encode_stream_end("stop", self._usage)
        return self._frame_deltas(deltas)

    def _build_steps(self) -> Sequence[str | Thinking | Tool]:
        """Return the steps to encode: one string for each token of `_workload`."""
        return self._workload.build_tokens()

    def _encode_deltas(self) -> list[bytes]:
        """Encode the result of `_build_steps()` in the wire protocol, and return the deltas without HTTP framing."""
        return [delta for step in self._build_steps() for delta in self._encoder.encode_step(step)]

    def _frame_deltas(self, deltas: list[bytes], *extra_headers: str) -> list[bytes]:
        """Return the response head with `extra_headers`, followed by one HTTP chunk for each item of `deltas`."""
        head = encode_response_head(self._encoder.content_type, "Transfer-Encoding: chunked", *extra_headers)
        http_chunks = [b"%x\r\n%b\r\n" % (len(delta), delta) for delta in deltas]
        http_chunks[-1] += _LAST_HTTP_CHUNK
        return [head, *http_chunks]
