"""Tests of the repair of tool arguments that a model encoded incorrectly."""

import datetime
import json
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import pydantic
import pytest

from sse_chat import FunctionTool, ToolError


@dataclass
class Node:
    name: str = "root"
    note: str | None = "none"
    children: list[Node] = field(default_factory=list)


class TextBlock(pydantic.BaseModel):
    type: Literal["text"]
    text: str
    size: int = 12


class ListBlock(pydantic.BaseModel):
    type: Literal["list"]
    text: list[int]


type Block = Annotated[TextBlock | ListBlock, pydantic.Field(discriminator="type")]


def run_tool(annotation, arguments_json):
    """Call a tool whose parameter `value` has the type `annotation`, and return the value that it receives."""

    def get_value(value, limit=10):
        assert limit == 10
        return value

    get_value.__annotations__ = {"value": annotation, "limit": int}
    return FunctionTool(get_value).bind_arguments(arguments_json).execute()


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (list[int], "[1, 2]", [1, 2]),
        (list[int] | None, json.dumps("[1]"), [1]),
        (list[int] | None, "null", None),
        (list[str], '["a\nb", 1.10, 12345678901234567890123]', ["a\nb", "1.10", "12345678901234567890123"]),
        (tuple[str, set[int]], [7, "[1]"], ("7", {1})),
        (dict[str, list[int]], '{"a": "[1]"}', {"a": [1]}),
        (str | None, 90210, "90210"),
        (Literal[1, 2], "2", 2),
        (Literal["1", "2"], 2, "2"),
        (Literal["all"] | list[int], "[1]", [1]),
        (datetime.date | None, "null", None),
        (Node, {"name": None, "note": None, "children": None}, Node(note=None)),
        (Node, json.dumps({"children": json.dumps(['{"name": 5}'])}), Node(children=[Node("5")])),
        (Block, {"type": "text", "text": "[1]", "size": None}, TextBlock(type="text", text="[1]")),
        (Block, {"type": "list", "text": "[1]"}, ListBlock(type="list", text=[1])),
    ],
)
def test_argument_with_incorrect_encoding_is_repaired(annotation, value, expected):
    assert run_tool(annotation, json.dumps({"value": value})) == expected


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (str, "[1]", "[1]"),
        (str | None, "null", "null"),
        (list[int] | str, "[1]", "[1]"),
        (int | str, 5, 5),
        (int | None, None, None),
        (Any, '{"a": 1}', '{"a": 1}'),
        (dict[str, Any], {"a": None, "b": "[1]", "c": 2**70}, {"a": None, "b": "[1]", "c": 2**70}),
        (Annotated[list[str], pydantic.BeforeValidator(lambda text: [text])], "[1]", ["[1]"]),
    ],
)
def test_valid_argument_with_repaired_argument_is_unchanged(annotation, value, expected):
    assert run_tool(annotation, json.dumps({"value": value, "limit": None})) == expected


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (int, None),
        (list[int], "1, 2"),
        (list[int], "1"),
        (list[int], ""),
        (list[int], [1, None]),
        (list[float], "[NaN]"),
        (list[str], '["\\ud800"]'),
        (dict[str, int], {"a": None}),
        (str, True),
        (str, {"a": 1}),
        pytest.param(list[Any], "[" * 100_000 + "]" * 100_000, id="nested_beyond_parser_limit"),
        pytest.param(list[Any], "[" * 900 + "]" * 900, id="nested_beyond_serializer_limit"),
    ],
)
def test_argument_without_unambiguous_repair_raises_tool_error(annotation, value):
    with pytest.raises(ToolError, match="value"):
        run_tool(annotation, json.dumps({"value": value}))


@pytest.mark.parametrize(
    "arguments", ['{"value": "[1]"}', {"arguments": {"value": [1]}}, {"parameters": '{"value": [1]}'}]
)
def test_arguments_in_string_or_envelope_are_unwrapped(arguments):
    assert run_tool(list[int], json.dumps(arguments)) == [1]


def test_valid_arguments_are_validated_once():
    values = []
    run_tool(Annotated[int, pydantic.AfterValidator(values.append)], '{"value": 1}')
    assert values == [1]
