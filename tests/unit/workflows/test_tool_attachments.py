"""Tests of images and files as tool results."""

import base64
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from sse_chat import BadRequestError, ConfigError, ToolLoop, providers
from sse_chat.testing import Reply, Tool

from ...support import vendor_rules
from ...support.calls import NO_RETRY
from ...support.protocols import PROTOCOL_PROVIDERS

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
PDF = b"%PDF-1.4\n%%EOF"
ZIP = b"PK\x03\x04\x14\0\0\0\x08\0"


def build_url(media_type, content):
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def build_image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


IMAGE_PART = build_image_part(build_url("image/png", PNG))
ZIP_PART = {"type": "file", "file": {"filename": "a.zip", "file_data": build_url("application/zip", ZIP)}}


def build_loop(provider, value):
    def get_data():
        return value

    return ToolLoop(provider, [get_data])


def run_tool(serve, value):
    """Run a ToolLoop whose tool returns `value`, and return the tool message."""
    return build_loop(serve(Reply(Tool("get_data")), "Done.").provider(), value).chat("hi").messages[1]


@pytest.mark.parametrize("provider_class", PROTOCOL_PROVIDERS)
def test_tool_result_with_image_path_is_sent_as_attachment(serve, tmp_path, provider_class):
    path = tmp_path / "chart.png"
    path.write_bytes(PNG)
    server = serve(Reply(Tool("get_data")), "Done.")
    stream = build_loop(server.provider(provider_class), ["Sales:", build_image_part(path)]).stream("hi")
    (output,) = (event.output for event in stream.events() if event.type == "tool_result")
    assert output == "Sales:\n[image (image/png)]"
    assert stream.result().messages[1]["content"] == [{"type": "text", "text": "Sales:"}, IMAGE_PART]
    request = server.requests[1]
    vendor_rules.validate_request_body(provider_class, request.json)
    assert base64.b64encode(PNG) + b'"' in request.body


@pytest.mark.parametrize(
    "value",
    [PNG, bytearray(PNG), IMAGE_PART, (IMAGE_PART, ""), (part for part in [IMAGE_PART])],
    ids=["bytes", "bytearray", "part", "tuple", "generator"],
)
def test_tool_result_with_any_image_form_becomes_image_part(serve, value):
    assert run_tool(serve, value)["content"] == [IMAGE_PART]


def test_tool_result_with_pdf_bytes_and_bare_path_reads_no_file(serve):
    assert run_tool(serve, [Path(__file__), PDF])["content"] == [
        {"type": "text", "text": __file__},
        {"type": "file", "file": {"file_data": build_url("application/pdf", PDF)}},
    ]


@pytest.mark.parametrize(
    "value",
    [
        [],
        [{"type": "text", "text": "a"}],
        [{"type": "file", "name": "a.txt"}],
        {"type": "file", "file": __file__},
        {"type": "file", "file": "https://example.com/a.pdf"},
        {"type": "file", "file": {"file_data": __file__}},
        {"type": "file", "file": {"url": "https://example.com/a.pdf"}},
        build_image_part(__file__),
        IMAGE_PART | {"id": 1},
        {"data": IMAGE_PART},
    ],
)
def test_tool_result_that_resembles_part_stays_json(serve, value):
    assert json.loads(run_tool(serve, value)["content"]) == value


def test_tool_result_with_bare_path_or_text_bytes_stays_string(serve):
    assert run_tool(serve, Path(__file__))["content"] == __file__
    assert run_tool(serve, b"GIF89a is a format")["content"] == "GIF89a is a format"


@pytest.mark.parametrize(
    ("value", "expected_message"),
    [
        (build_image_part(Path(__file__).with_name("missing.png")), "can't read missing.png: No such file"),
        (build_image_part("data:image/png;base64,!"), "not valid base64"),
        (build_image_part("data:image/png;base64,"), "is empty"),
        (build_image_part(build_url("image/png", b"<html>")), "is not image/png"),
        (b"II*\0\xff", "not image/tiff"),
        ([IMAGE_PART] * 1001, "1000 content parts"),
    ],
    ids=["missing_file", "invalid_base64", "empty", "wrong_content", "unportable_image", "too_many_parts"],
)
def test_tool_result_with_invalid_attachment_is_reported_as_error(serve, value, expected_message):
    message = run_tool(serve, value)
    assert message["is_error"]
    assert expected_message in message["content"]


@pytest.mark.parametrize("provider_class", [providers.OpenAI, providers.Anthropic, providers.Bedrock, providers.Ollama])
def test_tool_attachment_unsupported_by_protocol_is_replaced_in_every_turn(serve, provider_class):
    server = serve(Reply(Tool("get_data")), "Done.")
    provider = server.provider(provider_class)
    question = {"role": "user", "content": "hi"}
    messages = build_loop(provider, [ZIP_PART, IMAGE_PART]).chat([question]).messages
    assert messages[1]["content"] == [ZIP_PART, IMAGE_PART]
    provider.chat([question, *messages, question])
    for request in server.requests[1:]:
        assert b"a.zip (application/zip) is omitted" in request.body
        assert base64.b64encode(PNG) in request.body
    with pytest.raises(ConfigError):
        provider.chat([question, *messages, {"role": "user", "content": [ZIP_PART]}])


@pytest.mark.parametrize("provider_class", [providers.OpenAICompatible, providers.OpenAIResponses])
@pytest.mark.parametrize(("rejected_content", "expected_note_count"), [(ZIP, 1), (PDF, 2), (PNG, 3)])
def test_tool_attachment_rejected_by_vendor_is_replaced(serve, provider_class, rejected_content, expected_note_count):
    def build_reply(request):
        return Reply.error(400) if base64.b64encode(rejected_content) in request.body else Reply("Done.")

    server = serve(Reply(Tool("get_data")), build_reply)
    loop = build_loop(server.provider(provider_class, retry=NO_RETRY), [PNG, PDF, ZIP_PART])
    assert loop.chat("hi").content == "Done."
    assert server.requests[-1].body.count(b"is omitted") == expected_note_count


def test_bad_request_unrelated_to_tool_attachment_is_raised_after_one_more_attempt(serve):
    server = serve(Reply(Tool("get_data")), Reply.error(400))
    with pytest.raises(BadRequestError):
        build_loop(server.provider(), PNG).chat("hi")
    assert len(server.requests) == 3


def test_tool_result_whose_json_form_is_invalid_attachment_is_reported_to_model(serve):
    message = run_tool(serve, SimpleNamespace(**build_image_part(build_url("image/png", b"\0\0\0"))))
    assert message["is_error"]
    assert "its content is not image/png" in message["content"]
