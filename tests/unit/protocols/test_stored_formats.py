"""Tests of backward compatibility with the messages and router configurations of each release.

Those releases wrote the files in stored/. Never edit the files.
"""

import json
import re
from pathlib import Path

import pytest

from sse_chat import Router, providers

from ...support import vendor_rules
from ...support.calls import TEST_TIMEOUT
from ...support.protocols import capture_request

STORED_DIRECTORY = Path(__file__).with_name("stored")
RELEASES = ("0.1.0", "0.2.0", "0.3.0")
STORED_RECORDS = [
    {"release": release, **json.loads(line)}
    for release in RELEASES
    for line in (STORED_DIRECTORY / f"messages-{release}.jsonl").read_text().splitlines()
]
ORIGINAL_URL = "http://127.0.0.1:9/v1"
"""The `base_url` of the provider that produced the stored messages.

Signed reasoning is sent only to this URL, so the tests use FakeServer as an HTTP proxy for it.
"""
TOOLS = [{"type": "function", "function": {"name": "weather"}}]
USER_MESSAGE = {"role": "user", "content": "Weather?"}

parametrize_stored_records = pytest.mark.parametrize(
    "record", STORED_RECORDS, ids=lambda record: f"{record['provider']}-{record['release']}"
)


@parametrize_stored_records
def test_original_provider_with_stored_message_sends_recorded_request(serve, record):
    history = [USER_MESSAGE, record["message"], {"role": "tool", "tool_call_id": "abcdefghi", "content": "wet"}]
    server = serve("a")
    proxies = {"http": f"http://127.0.0.1:{server.port}"}
    provider_class = getattr(providers, record["provider"])
    with provider_class("m", api_key="k", base_url=ORIGINAL_URL, proxies=proxies) as provider:
        provider.stream_chat(history, tools=TOOLS).result(TEST_TIMEOUT)
    body = server.requests[0].json
    expected = record["sent"]
    if (record["provider"], record["release"]) == ("Ollama", "0.1.0"):
        # Releases after 0.1.0 use the native Ollama protocol, so the recorded request no longer applies.
        call = {"id": "abcdefghi", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
        expected = [{"role": "assistant", "content": "Checking", "thinking": "private thought", "tool_calls": [call]}]
    sent_messages = body.get("messages") or body.get("contents") or body["input"]
    assert sent_messages[1:-1] == expected


@parametrize_stored_records
@pytest.mark.parametrize(
    "provider_class", [providers.Anthropic, providers.Mistral, providers.GeminiNative, providers.Bedrock]
)
def test_other_provider_with_stored_message_and_no_tool_result_sends_valid_request(serve, record, provider_class):
    request = capture_request(serve, provider_class, [USER_MESSAGE, record["message"], USER_MESSAGE], tools=TOOLS)
    vendor_rules.validate_request_body(provider_class, request.json)
    assert b"Checking" in request.body
    assert b"Oslo" in request.body


@pytest.mark.parametrize("release", RELEASES)
def test_router_with_config_from_earlier_release_selects_same_providers(serve, tmp_path, monkeypatch, release):
    server = serve("a")
    monkeypatch.setenv("DASHSCOPE_API_KEY", "sk-example")
    config_text = (STORED_DIRECTORY / f"router-{release}.toml").read_text()
    config_text = re.sub(r"http://localhost:11434(/v1)?", server.url, config_text)
    config_text = config_text.replace("max_concurrency", f'base_url = "{server.url}"\nmax_concurrency')
    config_path = tmp_path / "router.toml"
    config_path.write_text(config_text)
    router = Router.from_toml(config_path)
    assert [router.chat("hi", thinking=thinking).provider for thinking in (None, True)] == ["qwen", "local"]
    assert [request.path for request in server.requests] == ["/v1/chat/completions", "/api/chat"]
