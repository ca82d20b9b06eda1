"""Tests of tool result serialization, and of the retention of executed tool calls in `messages` after an error."""

import asyncio
import itertools
import json
import subprocess
import sys
from dataclasses import dataclass
from decimal import Decimal

import gevent
import numpy
import pydantic
import pytest
import sqlalchemy
from sqlalchemy import orm

from sse_chat import CallbackError, ConfigError, ToolLoop, Workflow
from sse_chat.testing import Reply, Tool

from ...support.calls import capture_result, run_stream


@dataclass
class Container:
    content: object


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr
    details: object


class Base(orm.DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "account"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    password_hash: orm.Mapped[str] = orm.mapped_column(default="hash")
    biography: orm.Mapped[str] = orm.mapped_column(default="long", deferred=True)


def build_loop(serve, get_value):
    def get_data():
        return get_value()

    return ToolLoop(serve(Reply(Tool("get_data")), "Done.").provider(), [get_data])


def run_tool(serve, value):
    """Run a ToolLoop whose tool returns `value`, and return the tool message. `serve` starts the FakeServer."""
    return build_loop(serve, lambda: value).chat("hi").messages[1]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (Container({"rows": (number for number in range(2))}), {"content": {"rows": [0, 1]}}),
        ([{1}, {"a": 2}.values(), range(1), b"text"], [[1], [2], [0], "text"]),
        ({1: Decimal("1.10"), None: 2**70}, {"1": "1.10", "null": str(2**70)}),
        (numpy.arange(2000), list(range(2000))),
        ([numpy.float32(0.5), numpy.bool(True), numpy.datetime64("2030-01-02")], [0.5, True, "2030-01-02"]),
        (Login(password="a", details=numpy.int64(1)), {"password": "**********", "details": 1}),
    ],
    ids=[
        "dataclass_with_generator",
        "iterables_and_bytes",
        "non_string_keys_and_large_numbers",
        "numpy_array",
        "numpy_scalars",
        "pydantic_model_with_secret",
    ],
)
def test_tool_result_with_supported_type_is_serialized_to_json(serve, value, expected):
    assert json.loads(run_tool(serve, value)["content"]) == expected


def build_cycle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("build_value", "expected_message"),
    [
        (lambda: {"a": [Container(object())]}, "type object has no JSON form"),
        (lambda: Login(password="a", details=object()), "type object has no JSON form"),
        (lambda: [b"\xff"], "not UTF-8"),
        (lambda: {1: "a", "1": "b"}, "same JSON form"),
        (build_cycle, "circular"),
        (lambda: Container(itertools.count()), "500000 values"),
        (lambda: itertools.repeat("a" * 1_000_000), "32000000 characters"),
    ],
    ids=[
        "object_in_dataclass",
        "object_in_pydantic_model",
        "invalid_utf8",
        "duplicate_json_keys",
        "circular_reference",
        "too_many_values",
        "too_many_characters",
    ],
)
def test_tool_result_with_unserializable_value_is_reported_as_error(serve, caplog, build_value, expected_message):
    message = run_tool(serve, build_value())
    assert message["is_error"]
    assert message["content"].startswith("The tool ran")
    assert expected_message in message["content"]
    assert expected_message in caplog.text


def test_tool_result_with_sqlalchemy_objects_is_serialized_to_json(serve):
    engine = sqlalchemy.create_engine("sqlite://")
    Base.metadata.create_all(engine)
    expected = {"id": 1, "password_hash": "[redacted]"}
    with orm.Session(engine) as session:
        account = Account(id=1)
        session.add(account)
        session.commit()
        assert json.loads(run_tool(serve, account)["content"]) == expected
        id_query = sqlalchemy.select(Account.id)
        results = [
            session.query(Account),
            session.execute(id_query),
            session.execute(id_query).mappings(),
            session.scalars(id_query),
        ]
        assert json.loads(run_tool(serve, results)["content"]) == [[expected], [{"id": 1}], [{"id": 1}], [1]]
    engine.dispose()


DJANGO_PROGRAM = """
import django
from django.conf import settings
from django.db import connection, models
from django.utils.functional import SimpleLazyObject
from sse_chat import ToolLoop
from sse_chat.testing import FakeServer, Reply, Tool

settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}})
django.setup()

class Member(models.Model):
    password = models.TextField()
    class Meta:
        app_label = "club"

with connection.schema_editor() as editor:
    editor.create_model(Member)
Member.objects.bulk_create([Member(id=index + 1, password="a") for index in range(25)])

def list_members():
    members = Member.objects.order_by("id")
    ranked_members = members.annotate(rank=models.Value(3))
    return {"ids": members.values_list("id", flat=True), "first": [SimpleLazyObject(ranked_members.first)]}

with FakeServer(Reply(Tool("list_members")), "Done.") as server:
    print(ToolLoop(server.provider(), [list_members]).chat("hi").messages[1]["content"])
"""


def test_tool_result_with_django_objects_is_serialized_to_json():
    output = subprocess.check_output([sys.executable, "-c", DJANGO_PROGRAM])
    assert json.loads(output) == {"ids": list(range(1, 26)), "first": [{"id": 1, "password": "[redacted]", "rank": 3}]}


def build_failing_loop(serve, exception_class):
    def raise_exception():
        raise exception_class

    return build_loop(serve, raise_exception)


@pytest.mark.parametrize("exception_class", [asyncio.CancelledError, GeneratorExit, gevent.Timeout, KeyboardInterrupt])
def test_tool_loop_stream_on_base_exception_retains_tool_call_in_messages(serve, exception_class):
    result, error = run_stream(build_failing_loop(serve, exception_class))
    assert type(error.__cause__) is exception_class
    assert [message["role"] for message in result.messages] == ["assistant", "tool"]


def test_tool_loop_chat_on_base_exception_propagates_only_interrupts(serve):
    for exception_class in (KeyboardInterrupt, gevent.Timeout):
        with pytest.raises(exception_class):
            build_failing_loop(serve, exception_class).chat("hi")
    result, error = capture_result(lambda: build_failing_loop(serve, asyncio.CancelledError).chat("hi"))
    assert type(error) is CallbackError
    assert len(result.messages) == 2


def test_workflow_with_inner_loop_failure_after_text_retains_tool_messages(serve):
    def write_then_chat(run, request):
        run.write("Wait.")
        return build_failing_loop(serve, ValueError).chat(request)

    result = run_stream(Workflow(write_then_chat))[0]
    assert [message["role"] for message in result.messages] == ["assistant", "assistant", "tool"]


def test_add_tool_result_with_unserializable_output_retains_tool_call_in_messages(serve):
    def run_custom_tool_loop(run, request):
        run.runs_tools = True
        result = run.answer(serve(Reply(Tool("get_data"))).provider(), request)
        run.add_tool_result(result.tool_calls[0], object())

    result, error = run_stream(Workflow(run_custom_tool_loop))
    assert type(error) is ConfigError
    assert [message["role"] for message in result.messages] == ["assistant", "tool"]
