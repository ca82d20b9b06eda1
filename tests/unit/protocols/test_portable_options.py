"""Tests of the translation of vendor-independent options and content parts to the format of each vendor."""

import json

import pydantic
import pytest

from sse_chat import ConfigError, providers
from sse_chat._provider.registry import load_vendors

from ...support import vendor_rules
from ...support.protocols import build_message, capture_request
from ...support.sample_tool_call import CALL_MESSAGE, TOOL_CALL, TOOLS, USER_MESSAGE

PDF_DATA_URL = "data:application/pdf;base64,JVBERg=="
PNG_DATA_URL = "data:image/png;base64,UE5H"
CACHE_CONTROL_FIELDS = {"cache_control": {"type": "ephemeral"}}


class Stop(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=40)
    nights: int = pydantic.Field(1, ge=1)


class Trip(pydantic.BaseModel):
    stops: list[Stop]
    note: str | None = None


class RecursiveModel(pydantic.BaseModel):
    children: list[RecursiveModel] = []
    stop: Stop = pydantic.Field(description="Where")


class NonRecursiveModel(pydantic.BaseModel):
    stop: Stop = pydantic.Field(description="Where")


class MappingModel(pydantic.BaseModel):
    counts: dict[str, int]


def build_schema_format(model=Trip, **extra_fields):
    return {"type": "json_schema", "json_schema": {"schema": model.model_json_schema(), **extra_fields}}


def get_object_schemas(schema):
    return [schema, *schema["$defs"].values()]


@pytest.mark.parametrize("provider_class", load_vendors().values())
def test_provider_with_response_format_and_no_prompt_instructions_sends_valid_request(serve, provider_class):
    object_request = capture_request(serve, provider_class, system="Be brief.", response_format={"type": "json_object"})
    schema_request = capture_request(serve, provider_class, response_format=build_schema_format())
    vendor_rules.validate_request_body(provider_class, object_request.json)
    vendor_rules.validate_request_body(provider_class, schema_request.json)
    assert b"json" in object_request.body.lower()
    assert b"nights" in schema_request.body


def test_claude_with_json_schema_forbids_additional_properties_and_moves_bounds_to_description(serve):
    anthropic_body = capture_request(serve, providers.Anthropic, response_format=build_schema_format()).json
    bedrock_body = capture_request(serve, providers.Bedrock, response_format=build_schema_format()).json
    schema = anthropic_body["output_config"]["format"]["schema"]
    assert json.loads(bedrock_body["outputConfig"]["textFormat"]["structure"]["jsonSchema"]["schema"]) == schema
    assert [object_schema["additionalProperties"] for object_schema in get_object_schemas(schema)] == [False, False]
    nights_schema = schema["$defs"]["Stop"]["properties"]["nights"]
    assert "minimum" not in nights_schema
    assert nights_schema["description"] == "(minimum: 1)"


def test_openai_with_strict_schema_requires_all_properties_and_forbids_additional_properties(serve):
    body = capture_request(serve, providers.OpenAI, response_format=build_schema_format(strict=True)).json
    for object_schema in get_object_schemas(body["response_format"]["json_schema"]["schema"]):
        assert object_schema["additionalProperties"] is False
        assert object_schema["required"] == list(object_schema["properties"])


@pytest.mark.parametrize(
    ("provider_class", "model"), [(providers.OpenAI, RecursiveModel), (providers.Anthropic, NonRecursiveModel)]
)
def test_strict_schema_with_described_reference_wraps_reference_in_any_of(serve, provider_class, model):
    body = capture_request(serve, provider_class, response_format=build_schema_format(model, strict=True)).json
    declaration = body.get("response_format", {}).get("json_schema") or body["output_config"]["format"]
    schema = declaration["schema"]
    assert (schema["type"], schema["additionalProperties"]) == ("object", False)
    assert schema["properties"]["stop"] == {"anyOf": [{"$ref": "#/$defs/Stop"}], "description": "Where"}


@pytest.mark.parametrize("provider_class", [providers.Anthropic, providers.Bedrock])
def test_claude_with_unenforceable_schema_sends_schema_in_system_prompt(serve, provider_class):
    body = capture_request(serve, provider_class, response_format=build_schema_format(MappingModel)).json
    assert "counts" in str(body["system"])
    assert not {"output_config", "outputConfig"} & body.keys()


def test_extra_body_with_nested_override_preserves_schema(serve):
    options = {"response_format": build_schema_format(), "extra_body": {"text": {"format": {"name": "mine"}}}}
    declaration = capture_request(serve, providers.OpenAIResponses, **options).json["text"]["format"]
    assert (declaration["name"], declaration["schema"]) == ("mine", Trip.model_json_schema())


def test_cache_control_after_system_message_merge_applies_only_to_original_block(serve):
    history = [
        build_message("system", "Rules", **CACHE_CONTROL_FIELDS),
        build_message("system", "The time"),
        USER_MESSAGE,
    ]
    blocks = capture_request(serve, providers.Anthropic, history, system="First").json["system"]
    assert [block["text"] for block in blocks if "cache_control" in block] == ["Rules"]
    assert len(blocks) == 3


def test_provider_with_mixed_attachments_converts_supported_types_and_rejects_others(serve, tmp_path):
    path = tmp_path / "a.json"
    path.write_text("[1]")
    parts = [path, *({"type": "image_url", "image_url": url} for url in (PDF_DATA_URL, "data:image/jpg;base64,AAAA"))]
    request = capture_request(serve, providers.Anthropic, [build_message("user", parts)])
    vendor_rules.validate_request_body(providers.Anthropic, request.json)

    remote_file_part = {"type": "file", "file": "https://example.com/a.pdf"}
    with pytest.raises(ConfigError, match="OpenAIResponses"):
        capture_request(serve, providers.OpenAI, [build_message("user", [remote_file_part])])


def test_provider_without_schema_support_sends_schema_in_prompt_with_json_mode(serve):
    body = capture_request(serve, providers.DeepSeek, response_format=build_schema_format()).json
    assert body["response_format"] == {"type": "json_object"}
    assert "nights" in body["messages"][0]["content"]


@pytest.mark.parametrize(
    ("provider_class", "parent_key"),
    [
        (providers.Anthropic, "output_config"),
        (providers.OpenAIResponses, "text"),
        (providers.GeminiNative, "generationConfig"),
        (providers.Bedrock, "outputConfig"),
    ],
)
def test_extra_body_with_sibling_field_preserves_schema(serve, provider_class, parent_key):
    options = {"response_format": build_schema_format(), "extra_body": {parent_key: {"mine": 1}}}
    merged_object = capture_request(serve, provider_class, **options).json[parent_key]
    assert merged_object["mine"] == 1
    assert "nights" in str(merged_object)


def test_extra_body_object_with_type_field_replaces_generated_object(serve):
    thinking_config = {"type": "enabled", "budget_tokens": 2000}
    request = capture_request(serve, providers.Anthropic, thinking=True, extra_body={"thinking": thinking_config})
    assert request.json["thinking"] == thinking_config


@pytest.mark.parametrize(
    ("provider_class", "expected_part"),
    [
        (providers.OpenAI, {"type": "file", "file": {"filename": "a.pdf", "file_data": PDF_DATA_URL}}),
        (providers.Mistral, {"type": "document_url", "document_url": PDF_DATA_URL}),
        (providers.OpenAIResponses, {"type": "input_file", "filename": "a.pdf", "file_data": PDF_DATA_URL}),
        (
            providers.Anthropic,
            {
                "type": "document",
                "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERg=="},
                "title": "a.pdf",
            },
        ),
        (providers.GeminiNative, {"inlineData": {"mimeType": "application/pdf", "data": "JVBERg=="}}),
        (providers.Bedrock, {"document": {"format": "pdf", "name": "a (1)", "source": {"bytes": "JVBERg=="}}}),
    ],
)
def test_provider_with_pdf_from_any_source_sends_vendor_format(serve, tmp_path, provider_class, expected_part):
    path = tmp_path / "a.pdf"
    path.write_bytes(b"%PDF")
    for part in (
        path,
        {"type": "file", "file": path},
        {"type": "file", "file": {"filename": "a.pdf", "file_data": PDF_DATA_URL}},
    ):
        history = [build_message("user", [{"type": "text", "text": "Read"}, part])]
        request = capture_request(serve, provider_class, history)
        vendor_rules.validate_request_body(provider_class, request.json)
        assert json.dumps(expected_part) in json.dumps(request.json)


def test_provider_with_local_attachment_path_reads_file_only_for_path_object(serve, tmp_path):
    path = tmp_path / "a.PNG"
    path.write_bytes(b"PNG")
    for part in (path, {"type": "image_url", "image_url": {"url": path}}):
        sent_parts = capture_request(serve, prompt=[build_message("user", [part])]).json["messages"][0]["content"]
        assert sent_parts == [{"type": "image_url", "image_url": {"url": PNG_DATA_URL}}]
    for invalid_url in (str(path), path.as_uri(), "UE5H"):
        for part in (
            {"type": "image_url", "image_url": {"url": invalid_url}},
            {"type": "file", "file": {"file_data": invalid_url}},
        ):
            with pytest.raises(ConfigError, match="never opened"):
                capture_request(serve, prompt=[build_message("user", [part])])
    with pytest.raises(ConfigError, match=r"absent\.png: No such file"):
        capture_request(serve, prompt=[build_message("user", [tmp_path / "absent.png"])])


@pytest.mark.parametrize("provider_class", load_vendors().values())
def test_provider_with_image_in_tool_result_sends_image_once(serve, provider_class):
    image_part = {"type": "image_url", "image_url": {"url": PNG_DATA_URL}}
    result_message = build_message("tool", [image_part], tool_call_id=TOOL_CALL["id"])
    request = capture_request(serve, provider_class, [USER_MESSAGE, CALL_MESSAGE, result_message], tools=TOOLS)
    vendor_rules.validate_request_body(provider_class, request.json)
    assert request.body.count(b"UE5H") == 1


@pytest.mark.parametrize(
    ("provider_class", "cache_marker", "expected_count"),
    [
        (providers.Anthropic, b"cache_control", 3),
        (providers.OpenRouter, b"cache_control", 3),
        (providers.Bedrock, b"cachePoint", 3),
        (providers.OpenAI, b"cache", 0),
        (providers.OpenAIResponses, b"cache", 0),
        (providers.GeminiNative, b"cache", 0),
    ],
)
def test_request_with_cache_control_includes_cache_markers_only_if_vendor_supports_them(
    serve, provider_class, cache_marker, expected_count
):
    history = [
        build_message("system", "Rules", **CACHE_CONTROL_FIELDS),
        build_message("user", [{"type": "text", "text": "a", **CACHE_CONTROL_FIELDS}]),
    ]
    request = capture_request(serve, provider_class, history, tools=[TOOLS[0] | CACHE_CONTROL_FIELDS])
    vendor_rules.validate_request_body(provider_class, request.json)
    assert request.body.count(cache_marker) == expected_count
