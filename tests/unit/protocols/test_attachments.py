"""Tests of attachment conversion for each protocol, and of the ConfigError for an unsupported attachment."""

import base64
import json
from urllib.parse import quote

import pytest

from sse_chat import ChatRequest, ConfigError, providers
from sse_chat.wsgi import from_ui_messages

from ...support import vendor_rules
from ...support.protocols import PROTOCOL_PROVIDERS, capture_request

CSV_TEXT = "city;total\r\nZürich;12 €\r\n"
PNG_CONTENT = b"\x89PNG\r\n\x1a\n\x00\xfb\xff\xfe"
ZIP_CONTENT = b"PK\x03\x04\x14\x00\x00\x00\xff"
EXCEL_TYPE = "application/vnd.ms-excel"


def encode_base64(content):
    return base64.b64encode(content).decode()


def build_data_url(media_type, content):
    return f"data:{media_type};base64,{encode_base64(content)}"


def build_upload_history(url, media_type="", filename="totals.csv"):
    part = {"type": "file", "mediaType": media_type, "filename": filename, "url": url}
    return from_ui_messages([{"role": "user", "parts": [part]}])


def send_history(serve, provider_class, history):
    body = capture_request(serve, provider_class, history).json
    vendor_rules.validate_request_body(provider_class, body)
    return body


def extract_file_text(provider_class, body):
    """Return the text of the first attachment in the request `body`.

    Assert that the attachment has the format that `provider_class` uses for text files.
    """
    match provider_class:
        case providers.Anthropic:
            source = body["messages"][0]["content"][0]["source"]
            assert source["type"] == "text"
            return source["data"]
        case providers.Bedrock:
            document = body["messages"][0]["content"][0]["document"]
            assert document["format"] in ("txt", "csv")
            return base64.b64decode(document["source"]["bytes"]).decode()
        case providers.GeminiNative:
            inline_data = body["contents"][0]["parts"][0]["inlineData"]
            assert inline_data["mimeType"] in ("text/plain", "text/csv")
            return base64.b64decode(inline_data["data"]).decode()
    content = body.get("input", body.get("messages"))[0]["content"]
    text = content if isinstance(content, str) else content[0]["text"]
    return text.partition(">\n")[2].removesuffix("\n</file>\n")


TEXT_URLS = {
    "declared as Excel": build_data_url(EXCEL_TYPE, CSV_TEXT.encode()),
    "generic type": build_data_url("application/octet-stream", CSV_TEXT.encode()),
    "no type": build_data_url("", CSV_TEXT.encode()),
    "declared as video": build_data_url("video/mp2t", CSV_TEXT.encode()),
    "declared as JSON": build_data_url("application/json", CSV_TEXT.encode()),
    "declared as SVG": build_data_url("image/svg+xml", CSV_TEXT.encode()),
    "UTF-8 with BOM": build_data_url("text/csv", CSV_TEXT.encode("utf-8-sig")),
    "UTF-16 with BOM": build_data_url(EXCEL_TYPE, CSV_TEXT.encode("utf-16")),
    "declared charset": build_data_url('text/csv; charset="Windows-1252"', CSV_TEXT.encode("cp1252")),
    "percent-encoded": "DATA:text/plain;charset=utf-8," + quote(CSV_TEXT),
    "not encoded": "data:," + CSV_TEXT.replace("\r\n", "%0D%0A"),
}


@pytest.mark.parametrize("provider_class", [*PROTOCOL_PROVIDERS, providers.Mistral, providers.Gemini])
@pytest.mark.parametrize("url_type", TEXT_URLS)
def test_provider_with_text_upload_of_any_declared_type_sends_text(serve, provider_class, url_type):
    body = send_history(serve, provider_class, build_upload_history(TEXT_URLS[url_type]))
    assert extract_file_text(provider_class, body) == CSV_TEXT


@pytest.mark.parametrize("provider_class", PROTOCOL_PROVIDERS)
@pytest.mark.parametrize("filename", ["totals.CSV", "totals.log", "totals.toml", "README"])
def test_provider_with_text_file_of_any_suffix_sends_text(serve, tmp_path, provider_class, filename):
    path = tmp_path / filename
    path.write_bytes(CSV_TEXT.encode("utf-16"))
    body = send_history(serve, provider_class, [{"role": "user", "content": [path]}])
    assert extract_file_text(provider_class, body) == CSV_TEXT


@pytest.mark.parametrize("provider_class", PROTOCOL_PROVIDERS)
def test_provider_with_text_file_in_system_message_sends_text(serve, provider_class):
    part = {"type": "file", "file": {"filename": "policy.md", "file_data": "data:,No%20refunds"}}
    history = [{"role": "system", "content": [part]}, {"role": "user", "content": "Hello"}]
    assert "<file name='policy.md'>\\nNo refunds" in json.dumps(send_history(serve, provider_class, history))


PNG_URLS = {
    "declared as JPEG": build_data_url("image/jpeg", PNG_CONTENT),
    "declared as PDF": build_data_url("application/pdf", PNG_CONTENT),
    "generic type": build_data_url("application/octet-stream", PNG_CONTENT),
    "line breaks": "data:image/png;base64," + "\r\n".join(encode_base64(PNG_CONTENT)),
    "URL-safe alphabet": "data:image/png;base64," + base64.urlsafe_b64encode(PNG_CONTENT).decode(),
    "percent-encoded base64": "data:image/png;base64," + quote(encode_base64(PNG_CONTENT), safe=""),
    "percent-encoded": "data:image/png," + quote(PNG_CONTENT),
}


@pytest.mark.parametrize("provider_class", PROTOCOL_PROVIDERS)
def test_provider_with_image_of_any_declared_type_sends_detected_type(serve, tmp_path, provider_class):
    expected_body = send_history(
        serve, provider_class, build_upload_history(build_data_url("image/png", PNG_CONTENT), "image")
    )
    assert encode_base64(PNG_CONTENT) in json.dumps(expected_body)
    for url in PNG_URLS.values():
        assert send_history(serve, provider_class, build_upload_history(url, filename="photo.jpg")) == expected_body
    path = tmp_path / "photo.jpg"
    path.write_bytes(PNG_CONTENT)
    assert send_history(serve, provider_class, [{"role": "user", "content": [path]}]) == expected_body


def test_provider_with_pdf_declared_as_image_sends_file_part(serve):
    url = build_data_url("image/png", b"%PDF-1.7\n\n").rstrip("=")
    body = send_history(serve, providers.OpenAI, build_upload_history(url, "image/png"))
    expected_file = {"filename": "document.pdf", "file_data": build_data_url("application/pdf", b"%PDF-1.7\n\n")}
    assert body["messages"][0]["content"] == [{"type": "file", "file": expected_file}]


@pytest.mark.parametrize(
    ("media_type", "url_path", "expected_type"),
    [
        ("video/webm", "17", "video/webm"),
        ("Image/PNG; q=1", "download.php", "image/png"),
        ("image", "17", "image/jpeg"),
        ("image/*", "17.webp?size=2", "image/webp"),
        ("audio", "17", "audio/mpeg"),
        ("application/octet-stream", "17.pdf#page=2", "application/pdf"),
    ],
)
def test_gemini_with_remote_file_sends_resolved_media_type(serve, media_type, url_path, expected_type):
    history = build_upload_history(f"https://example.com/{url_path}", media_type, filename=None)
    body = send_history(serve, providers.GeminiNative, json.loads(json.dumps(history)))
    assert body["contents"][0]["parts"][0]["fileData"]["mimeType"] == expected_type


@pytest.mark.parametrize("provider_class", [providers.OpenAI, providers.OpenAIResponses, providers.Anthropic])
def test_provider_with_remote_file_of_top_level_image_type_sends_image(serve, provider_class):
    body_text = json.dumps(send_history(serve, provider_class, build_upload_history("https://example.com/17", "image")))
    assert "image" in body_text
    assert "media_type" not in body_text


def test_bedrock_with_s3_url_uses_declared_media_type(serve):
    part = {"type": "file", "file": {"file_data": "s3://bucket/17", "media_type": "image/png"}}
    body = send_history(serve, providers.Bedrock, [{"role": "user", "content": [part]}])
    assert body["messages"][0]["content"][0]["image"]["format"] == "png"


@pytest.mark.parametrize(
    ("url", "expected_message"),
    [
        ("data:text/csv;base64", "needs a comma"),
        ("data:image/png;base64,b'AAAA'", "not valid base64"),
        (build_data_url(EXCEL_TYPE, CSV_TEXT.encode("cp1252")), "totals.csv is not UTF-8"),
        (build_data_url("text/csv;charset=cp9999", b"\xff"), "totals.csv is not UTF-8"),
        (build_data_url("text/csv", ZIP_CONTENT), "totals.csv is not UTF-8"),
    ],
)
def test_chat_request_with_undecodable_data_url_raises_config_error(url, expected_message):
    with pytest.raises(ConfigError, match=rf"messages\[0\]: .*{expected_message}"):
        build_upload_history(url)
    with pytest.raises(ConfigError, match=rf"messages\[0\]: .*{expected_message}"):
        ChatRequest(
            [{"role": "user", "content": [{"type": "file", "file": {"filename": "totals.csv", "file_data": url}}]}]
        )


@pytest.mark.parametrize("provider_class", PROTOCOL_PROVIDERS)
def test_provider_with_empty_attachment_raises_config_error(serve, provider_class):
    with pytest.raises(ConfigError, match=r"totals\.csv is empty"):
        capture_request(serve, provider_class, build_upload_history("data:text/csv;base64,"))


@pytest.mark.parametrize("provider_class", [providers.OpenAI, providers.Anthropic])
def test_provider_with_unsupported_spreadsheet_raises_config_error(serve, provider_class):
    with pytest.raises(ConfigError, match=r"does not accept totals\.xls \(application/vnd\.ms-excel\)"):
        capture_request(
            serve, provider_class, build_upload_history(build_data_url(EXCEL_TYPE, ZIP_CONTENT), filename="totals.xls")
        )


def test_bedrock_with_generic_media_type_sends_spreadsheet_as_xls_document(serve):
    history = build_upload_history(build_data_url("application/octet-stream", ZIP_CONTENT), filename="totals.xls")
    document = send_history(serve, providers.Bedrock, history)["messages"][0]["content"][0]["document"]
    assert document["format"] == "xls"
    assert document["source"]["bytes"] == encode_base64(ZIP_CONTENT)
