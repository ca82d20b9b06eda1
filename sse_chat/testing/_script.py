"""`Reply` and its steps, which describe the responses of a `FakeServer`."""

import json
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .._types.usage import Usage


@dataclass(frozen=True, slots=True)
class Thinking:
    """A `Reply` step that sends one thinking delta.

    Attributes:
        text: The thinking text that the server sends in this delta.
    """

    text: str


@dataclass(frozen=True, slots=True)
class Tool:
    """A `Reply` step that sends one tool call.

    Attributes:
        name: The name of the tool.
        arguments: A mapping, which is serialized as JSON, or JSON text, which can be invalid. Defaults to "{}".
        id: The tool call id. By default, the server generates "call_0", "call_1" and so on.
        fragment: The number of characters of the arguments in each delta. Defaults to 8. The Gemini and Ollama
            protocols ignore it, and send a call in one delta.
    """

    name: str
    arguments: str | Mapping[str, Any] = "{}"
    id: str = ""
    fragment: int = 8


@dataclass(frozen=True, slots=True)
class Raw:
    """A `Reply` step that writes data to the response body without encoding it for the chat protocol.

    Attributes:
        data: The data to write. A string is encoded as UTF-8. Empty data sends only the response headers.
        times: The number of times to write `data`. Defaults to 1.
    """

    data: bytes | str
    times: int = 1


@dataclass(frozen=True, slots=True)
class Pause:
    """A `Reply` step that delays the next step by `seconds`.

    Attributes:
        seconds: The time that the server waits before it executes the next step, in seconds.
    """

    seconds: float


@dataclass(frozen=True, slots=True)
class Wait:
    """A `Reply` step that blocks the response until `event` is set.

    Attributes:
        event: The event to wait for. There is no timeout, but the response ends if the client disconnects.
    """

    event: threading.Event


@dataclass(frozen=True, slots=True)
class Stall:
    """A `Reply` step that sends no more output, and keeps the connection open until the client disconnects.

    Attributes:
        heartbeat: The interval, in seconds, between keep-alive messages, such as SSE comments. The default, None, sends
            none.
    """

    heartbeat: float | None = None


@dataclass(frozen=True, slots=True)
class Cut:
    """A `Reply` step that closes the connection before the response is complete. Later steps are not executed.

    Attributes:
        reset: Whether to close the connection with a TCP reset. Defaults to False.
    """

    reset: bool = False


type Step = str | Thinking | Tool | Raw | Pause | Wait | Stall | Cut


class Reply:
    """The script for one response of a `FakeServer`. One instance can be used for any number of requests.

    The response headers are sent with the first step that writes data, as llama.cpp and Ollama do. A script that starts
    with `Stall()` or `Cut()` therefore never sends them, and `Raw("")` sends the headers without body data.

    Each argument is available as an attribute of the same name.

    Args:
        *steps: The steps, which the server executes in order. A string is one content delta.
        interval: The delay between consecutive deltas, in seconds. Defaults to 0.
        finish_reason: The finish reason, which is translated for the protocol of the request. The default, "stop",
            becomes "tool_calls" if there is a `Tool` step. With None, the server sends no terminal events after the
            steps, and no JSON body for a non-streaming request.
        usage: The prompt, completion and total token counts to report. By default, none are reported.
        status: The HTTP status code. Defaults to 200.
        headers: Additional response headers. Each one replaces a default header of the same name, ignoring case.
        chunked: Whether to use chunked transfer encoding and keep the connection alive. Defaults to True. If False, the
            server ends the body by closing the connection.
    """

    def __init__(
        self,
        *steps: Step,
        interval: float = 0,
        finish_reason: str | None = "stop",
        usage: Usage | None = None,
        status: int = 200,
        headers: Mapping[str, str] | None = None,
        chunked: bool = True,
    ) -> None:
        self.steps = steps
        self.interval = interval
        self.finish_reason = finish_reason
        self.usage = usage
        self.status = status
        self.headers = dict(headers or {})
        self.chunked = chunked

    @classmethod
    def error(
        cls,
        status: int,
        message: str = "scripted failure",
        *,
        code: str | None = None,
        retry_after: float | None = None,
    ) -> Reply:
        """Create an HTTP error response with `status`, and with `message` and `code` in an OpenAI-format JSON body.

        Args:
            status: The HTTP status code.
            message: The value of `error.message` in the body. Defaults to "scripted failure".
            code: The value of `error.code` in the body. Defaults to None.
            retry_after: The value of the `Retry-After` header, in seconds. By default, the header is omitted.

        Returns:
            A reply that sends the same body for every protocol.
        """
        headers = {"Content-Type": "application/json"}
        if retry_after is not None:
            headers["Retry-After"] = f"{retry_after:g}"
        body = json.dumps({"error": {"message": message, "code": code}})
        return cls(Raw(body), finish_reason=None, status=status, headers=headers)
