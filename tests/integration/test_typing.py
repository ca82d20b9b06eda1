"""Tests of the types that mypy infers in an application."""

from ..support.programs import run_python

# In strict mode, a `type: ignore` comment on a line without that error is itself an error.
PROGRAM = """
from dataclasses import dataclass
from typing import Any, TypedDict, assert_type

from pydantic import BaseModel

from sse_chat import CancellationHandle, ChatClient, ChatError, ChatOptions, ChatResult, ChatStream, Run
from sse_chat.wsgi import SSEResponse, StreamHub


@dataclass
class City:
    name: str


class Order(BaseModel):
    number: int


class Page[T](TypedDict):
    items: list[T]


def check_inferred_types(client: ChatClient, run: Run) -> None:
    assert_type(client.chat("hi", response_format=City), ChatResult[City])
    assert_type(client.chat("hi", response_format=Page[int], temperature=0).parsed, Page[int])
    assert_type(client.stream_chat("hi", print, response_format=Order).result().parsed, Order)
    assert_type(run.answer(client, "hi", response_format=City).parsed, City)
    with client.stream("hi", response_format=City) as stream:
        assert_type(stream.result().parsed, City)
        assert_type(stream.handle.result().parsed, City)
    for outcome in client.map(["hi"], response_format=City):
        if not isinstance(outcome, ChatError):
            assert_type(outcome.parsed, City)
    client.chat("hi", response_format=City).parsed.population  # type: ignore[attr-defined]
    client.chat("hi", temperature="high")  # type: ignore[arg-type]


def check_default_types(client: ChatClient, options: ChatOptions) -> tuple[ChatResult, ChatStream, CancellationHandle]:
    assert_type(client.chat("hi").parsed, Any)
    assert_type(client.chat("hi", response_format={"type": "json_object"}).parsed, Any)
    assert_type(client.stream("hi", **options).result().parsed, Any)
    stream = client.stream("hi", response_format=City)
    return stream.result(), stream, stream.handle


def check_visible_events(stream: ChatStream[City], hub: StreamHub) -> None:
    SSEResponse(stream, show="thinking")
    SSEResponse(stream, show=["tool_call", "tool_result"])
    SSEResponse(stream, show=())
    SSEResponse(stream, show="thoughts")  # type: ignore[arg-type]
    SSEResponse(stream, show=["tool_results"])  # type: ignore[list-item]
    hub.relay("id", owner=None, show={"thinking"})
    hub.relay("id", owner=None, show="thoughts")  # type: ignore[arg-type]
"""


def test_application_under_strict_mypy_has_expected_types(tmp_path):
    program_path = tmp_path / "application.py"
    program_path.write_text(PROGRAM)
    script = """
        import sys
        from mypy import api

        report, errors, _ = api.run(["--strict", "--cache-dir", sys.argv[1], sys.argv[2]])
        print(report, errors)
    """
    assert run_python(script, tmp_path / "cache", program_path) == "Success: no issues found in 1 source file"
