"""Tests of the conversion of schemas to the subset of JSON Schema that each vendor supports."""

import json
from enum import Enum
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import pydantic
import pytest

from sse_chat import ToolLoop, providers


class Color(Enum):
    """A paint color."""

    RED = "red"


class Directory(pydantic.BaseModel):
    documents: list[Document] = []


class Document(pydantic.BaseModel):
    parent: Directory | None = None


class Cat(pydantic.BaseModel):
    species: Literal["cat"]


class Dog(pydantic.BaseModel):
    species: Literal["dog"]


class OptionalCount(TypedDict):
    count: NotRequired[int]


@pytest.mark.parametrize("provider_class", [providers.OpenAI, providers.AzureOpenAI, providers.OpenAIResponses])
@pytest.mark.parametrize(
    ("field_type", "is_strict"),
    [
        (Color, True),
        (Directory, True),
        (Annotated[Cat | Dog, pydantic.Field(discriminator="species")], True),
        *((field_type, False) for field_type in (dict[str, int], set[int], tuple[int, str], Any, OptionalCount)),
    ],
)
def test_openai_with_typed_response_format_enables_strict_mode_only_for_supported_schema(
    serve, provider_class, field_type, is_strict
):
    model = pydantic.create_model("Output", value=(field_type | None, None))
    server = serve("{}")
    assert server.provider(provider_class).chat("hi", response_format=model).parsed == model()
    body = server.requests[0].json
    declaration = body["text"]["format"] if "text" in body else body["response_format"]["json_schema"]
    assert declaration.get("strict", False) is is_strict
    if is_strict:
        assert declaration["schema"]["required"] == ["value"]
        assert declaration["schema"]["additionalProperties"] is False
        assert "discriminator" not in str(declaration)


@pytest.mark.parametrize("provider_class", [providers.Anthropic, providers.Bedrock])
@pytest.mark.parametrize(
    "schema", [Directory.model_json_schema(), {"type": "object", "properties": {"documents": {"$ref": "#"}}}]
)
def test_claude_with_recursive_schema_disables_schema_enforcement(serve, provider_class, schema):
    server = serve("{}")
    tool = {"type": "function", "function": {"name": "save", "parameters": schema, "strict": True}}
    response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    server.provider(provider_class, "claude").chat("hi", response_format=response_format, tools=[tool])
    request = server.requests[0]
    assert "documents" in str(request.json["system"])
    assert not {"output_config", "outputConfig"} & request.json.keys()
    assert b'"strict":true' not in request.body


def test_moonshot_with_described_reference_moves_description_to_property(serve):
    def paint_wall(color: Color, trim: Color | None = None):
        """Paint a wall.

        Args:
            color: The main color.
            trim: The trim color.
        """

    server = serve()
    for provider_class in (providers.Moonshot, providers.OpenAI):
        ToolLoop(server.provider(provider_class), [paint_wall]).chat("hi")
    schemas = [request.json["tools"][0]["function"]["parameters"] for request in server.requests]
    moonshot_schema, openai_schema = schemas
    assert moonshot_schema["$defs"]["Color"] == {"type": "string", "enum": ["red"]}
    assert moonshot_schema["properties"]["color"]["description"] == "The main color.\nA paint color."
    assert moonshot_schema["properties"]["trim"]["description"] == "The trim color.\nA paint color."
    assert "description" not in json.dumps(moonshot_schema["properties"]["trim"]["anyOf"])
    assert openai_schema["$defs"]["Color"]["description"] == "A paint color."


@pytest.mark.parametrize("fields", [{}, {"parameters": None}, {"parameters": {}}, {"parameters": {"properties": {}}}])
def test_ollama_with_parameterless_tool_sends_empty_object_schema(serve, fields):
    server = serve()
    server.provider(providers.Ollama).chat("hi", tools=[{"type": "function", "function": {"name": "ping", **fields}}])
    assert server.requests[0].json["tools"][0]["function"]["parameters"] == {"type": "object", "properties": {}}
