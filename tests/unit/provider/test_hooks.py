"""Tests of `ChatProvider` hooks, custom protocols and provider registration, in direct and routed calls."""

import inspect
import json
import struct
import subprocess
import sys
import textwrap
from dataclasses import replace
from typing import Protocol

import pytest

from sse_chat import ChatError, ChatProvider, ChatRequest, ConfigError, Router, Timeouts, providers
from sse_chat.protocol import ByteFraming, Decoder, EventFraming
from sse_chat.providers import OpenAICompatible
from sse_chat.testing import Raw, Reply, Stall

from ...support.calls import FAST_RETRY, NO_RETRY, build_raw_reply, capture_result, run_stream

TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
LENGTH_PREFIX = struct.Struct(">I")

parametrize_call_method = pytest.mark.parametrize(
    "call_provider",
    [
        lambda provider: provider.chat("my secret"),
        lambda provider: provider.stream("my secret").result(),
        lambda provider: Router([provider]).chat("my secret"),
        lambda provider: Router([provider]).stream_chat("my secret").result(),
    ],
    ids=["chat", "stream", "routed chat", "routed stream"],
)


@parametrize_call_method
def test_provider_with_retry_runs_prepare_request_once_and_sign_request_per_attempt(serve, call_provider):
    prepared_prompts = []
    signed_requests = []

    class GatewayProvider(OpenAICompatible):
        def prepare_request(self, request):
            prepared_prompts.append(request.messages[0]["content"])
            return replace(request, messages=[{"role": "user", "content": "scrubbed"}])

        def sign_request(self, http):
            signed_requests.append((http.method, http.url, http.body))
            http.headers["x-try"] = str(len(signed_requests))
            del http.headers["AUTHORIZATION"]

    server = serve(Reply.error(500), "a")
    assert call_provider(server.provider(GatewayProvider, retry=FAST_RETRY)).content == "a"
    assert prepared_prompts == ["my secret"]
    assert signed_requests == [("POST", f"{server.url}/chat/completions", request.body) for request in server.requests]
    assert [request.headers["x-try"] for request in server.requests] == ["1", "2"]
    for request in server.requests:
        assert "authorization" not in request.headers
        assert b"secret" not in request.body


@parametrize_call_method
@pytest.mark.parametrize(
    "prepare_request",
    [lambda self, request: None, lambda self, request: 1 / 0],
    ids=["returns None", "raises exception"],
)
def test_provider_after_prepare_request_failure_sends_no_request(serve, call_provider, prepare_request):
    server = serve()
    provider_class = type("FailingProvider", (OpenAICompatible,), {"prepare_request": prepare_request})
    with pytest.raises((ChatError, ZeroDivisionError)):
        call_provider(server.provider(provider_class))
    assert server.requests == []


@parametrize_call_method
def test_provider_with_timeouts_set_by_prepare_request_enforces_timeouts(serve, call_provider):
    class ShortTimeoutProvider(OpenAICompatible):
        def prepare_request(self, request):
            return replace(request, timeouts=Timeouts(first_token=0.05))

    provider = serve(Reply(Stall())).provider(ShortTimeoutProvider)
    _, error = capture_result(lambda: call_provider(provider))
    assert "first_token" in str(error)


def test_sign_request_with_crlf_in_header_raises_config_error(serve):
    class MultilineHeaderProvider(OpenAICompatible):
        def sign_request(self, http):
            http.headers["X"] = "a\r\nY: b"

    with pytest.raises(ConfigError, match="one line"):
        serve().provider(MultilineHeaderProvider).chat("hi")


def test_router_after_request_mutation_in_hooks_sends_original_request_to_fallback(serve):
    class MutatingProvider(OpenAICompatible):
        supports_format_with_tools = True

        def prepare_request(self, request):
            request.messages[0]["content"] = "changed"
            request.headers["X-Mine"] = "changed"
            return request

        def customize_request_body(self, body, request):
            body["tools"][0]["function"]["name"] = "changed"
            body["response_format"]["type"] = "changed"
            request.extra_body["nested"]["a"] = "changed"

    primary_server = serve(Reply.error(500))
    fallback_server = serve("{}")
    request = ChatRequest(
        "hi",
        headers={"X-Mine": "mine"},
        tools=[TOOL],
        response_format={"type": "json_object"},
        extra_body={"nested": {"a": 1}},
    )
    Router([primary_server.provider(MutatingProvider), fallback_server.provider()]).do_chat(request)
    assert primary_server.requests[0].body.count(b"changed") == 4
    assert b"changed" not in fallback_server.requests[0].body
    assert fallback_server.requests[0].headers["x-mine"] == "mine"
    assert request.tools == (TOOL,)


@pytest.mark.parametrize("method_name", ["chat", "stream", "stream_chat", "do_chat", "do_stream_chat"])
def test_router_with_overridden_call_method_raises_config_error(serve, method_name):
    # A router does not call these methods, so it would silently bypass an override.
    patched_provider = serve().provider()
    setattr(patched_provider, method_name, lambda: None)
    overriding_class = type("OverridingProvider", (OpenAICompatible,), {method_name: lambda self: None})
    for provider in (patched_provider, serve().provider(overriding_class)):
        with pytest.raises(ConfigError, match=f"{method_name}.*prepare_request"):
            Router([provider])


def test_chat_with_per_call_headers_overrides_default_headers_case_insensitively(serve):
    server = serve("a")
    provider = server.provider(headers={"X-A": "provider", "X-B": "provider", "user-agent": None})
    provider.chat("hi", headers={"x-a": "call", "x-b": None, "ACCEPT-ENCODING": None})
    provider.chat("hi")
    overridden_headers, default_headers = (request.headers for request in server.requests)
    assert overridden_headers["x-a"] == "call"
    assert {"x-b", "user-agent", "accept-encoding"} & overridden_headers.keys() == set()
    assert default_headers["x-a"] == "provider"
    assert default_headers["x-b"] == "provider"


def test_multi_host_router_with_per_call_authorization_header_raises_config_error(serve):
    server = serve("a")
    router = Router([server.provider(), server.provider(base_url=server.url.replace("127.0.0.1", "localhost"))])
    assert router.chat("hi", headers={"X-Trace": "1", "Idempotency-Key": "mine"}).content == "a"
    with pytest.raises(ConfigError, match="another host"):
        router.chat("hi", headers={"Authorization": "Bearer mine"})


def test_subclass_with_typing_protocol_base_preserves_constructor_signature(serve):
    class HasName(Protocol):
        name: str

    class CustomAzureProvider(providers.AzureOpenAI, HasName):
        pass

    assert serve("a").provider(CustomAzureProvider).chat("hi").content == "a"
    assert "api_version" in inspect.signature(CustomAzureProvider).parameters


def test_router_after_repairable_error_sends_repaired_request_before_failover(serve):
    primary_server = serve(Reply.error(400, "Encrypted content is not supported"), "a")
    router = Router([primary_server.provider(providers.OpenAIResponses), serve("b").provider()])
    assert router.chat("hi").content == "a"


def test_idempotency_key_across_router_attempts_is_unique_per_request_body(serve):
    server = serve(Reply.error(500), Reply.error(500), "a")
    Router([server.provider(model=model, retry=FAST_RETRY) for model in "ab"]).chat("hi")
    key_body_pairs = {(request.headers["idempotency-key"], request.body) for request in server.requests}
    assert len(server.requests) == 3
    assert len(key_body_pairs) == 2
    assert len({key for key, _ in key_body_pairs}) == 2


@pytest.mark.parametrize(("custom_key", "expected_keys"), [("mine", ["mine"]), (None, [])])
def test_provider_with_custom_idempotency_key_omits_generated_key(serve, custom_key, expected_keys):
    keys_per_request = []

    class RecordingProvider(OpenAICompatible):
        def sign_request(self, http):
            keys = [value for name, value in http.headers.items() if name.lower() == "idempotency-key"]
            keys_per_request.append(keys)

    server = serve("a")
    headers = {"idempotency-KEY": custom_key}
    server.provider(RecordingProvider, headers=headers).chat("hi")
    server.provider(RecordingProvider).chat("hi", headers=headers)
    assert keys_per_request == [expected_keys] * 2
    assert server.requests[0].headers.get("idempotency-key") == custom_key


class WordEventDecoder(Decoder):
    """A decoder for a protocol in which a `word` event contains text and an `end` event completes the response."""

    def decode(self, payload):
        self.answer.add_content(payload["data"] if payload["event"] == "word" else "")
        if payload["event"] == "end":
            self.answer.finish("stop")


class LengthPrefixedFraming(ByteFraming):
    """A framing in which each frame is a 4-byte big-endian length followed by a JSON payload, which may be empty."""

    def frame_size(self, start):
        if len(start) < LENGTH_PREFIX.size:
            return None
        (payload_size,) = LENGTH_PREFIX.unpack_from(start)
        return LENGTH_PREFIX.size + payload_size

    def parse(self, frame):
        payload = frame[LENGTH_PREFIX.size :]
        return json.loads(payload) if payload else None


def encode_frame(payload):
    return LENGTH_PREFIX.pack(len(payload)) + payload


def create_provider_class(**overrides):
    """Return a minimal `ChatProvider` subclass with the attributes in `overrides`, omitting None values."""
    defaults = {
        "path": "/say",
        "decoder": WordEventDecoder,
        "build_request_body": lambda self, request, stream: {"stream": True},
    }
    attributes = {name: value for name, value in (defaults | overrides).items() if value is not None}
    return type("CustomProvider", (ChatProvider,), attributes)


WORD_FRAME = encode_frame(b'{"event":"word","data":"a\\n"}')
END_FRAME = encode_frame(b'{"event":"end"}')


@pytest.mark.parametrize(
    ("framing_class", "body", "expected_content", "expected_error_summary"),
    [
        pytest.param(
            EventFraming,
            b"event: word\ndata: a\ndata:\n\n: hi\n\nevent: end\ndata:\n\n",
            "a\n",
            None,
            id="complete events",
        ),
        pytest.param(
            EventFraming, b"event: word\ndata: a\n\nevent: end\ndata:\n", "a", "TruncatedError", id="unterminated event"
        ),
        pytest.param(
            LengthPrefixedFraming,
            WORD_FRAME + encode_frame(b'{"event":"word","data":5}') + WORD_FRAME + END_FRAME,
            "a\na\n",
            "MalformedError",
            id="non-string content",
        ),
        pytest.param(
            LengthPrefixedFraming,
            encode_frame(b'{"event":"word","data":"\\ud83d"}')
            + encode_frame(b'{"event":"word","data":"\\ude00"}')
            + END_FRAME,
            "😀",
            None,
            id="split surrogate pair",
        ),
        pytest.param(
            LengthPrefixedFraming,
            WORD_FRAME + encode_frame(b"") + WORD_FRAME + END_FRAME,
            "a\na\n",
            None,
            id="empty frame",
        ),
        pytest.param(LengthPrefixedFraming, WORD_FRAME + END_FRAME[:-1], "a\n", "TruncatedError", id="truncated frame"),
        pytest.param(
            LengthPrefixedFraming,
            WORD_FRAME + encode_frame(b"{") + encode_frame(b"{}") + WORD_FRAME + END_FRAME,
            "a\na\n",
            "MalformedError",
            id="invalid payloads",
        ),
        pytest.param(LengthPrefixedFraming, WORD_FRAME + b"<html>", "a\n", "ProtocolError", id="oversized frame"),
    ],
)
@pytest.mark.parametrize("is_bytewise", [False, True], ids=["unsplit", "bytewise"])
def test_provider_with_custom_framing_decodes_valid_frames_and_reports_invalid_frames(
    serve, framing_class, body, expected_content, expected_error_summary, is_bytewise
):
    chunks = [Raw(bytes([byte])) for byte in body] if is_bytewise else [body]
    provider = serve(build_raw_reply(*chunks)).provider(create_provider_class(framing=framing_class), retry=NO_RETRY)
    result, error = run_stream(provider)
    error_summary = error.summary if error else None
    assert result.content == expected_content
    assert error_summary == expected_error_summary


def test_provider_with_stream_url_hook_applies_it_only_to_streaming_requests(serve):
    server = serve(build_raw_reply(b'{"event":"end"}\n'))
    provider = server.provider(create_provider_class(stream_url=lambda self, url: url._replace(query="alt=sse")))
    provider.chat("hi")
    run_stream(provider)
    assert [request.path for request in server.requests] == ["/v1/say", "/v1/say?alt=sse"]


@pytest.mark.parametrize(
    ("overrides", "error_pattern"),
    [
        ({"path": None}, "path"),
        ({"decoder": None}, "decoder"),
        ({"decoder": Decoder}, "methods: decode"),
        ({"framing": ByteFraming}, "frame_size, parse"),
        ({"build_request_body": None}, "build_request_body"),
    ],
)
def test_provider_subclass_without_required_member_raises_config_error_or_type_error(serve, overrides, error_pattern):
    with pytest.raises((ConfigError, TypeError), match=error_pattern):
        serve().provider(create_provider_class(**overrides))


def test_provider_class_after_register_is_resolved_by_name(serve, tmp_path):
    @providers.register
    class AcmeCloud(OpenAICompatible):
        name = "acme"

    server = serve("a")
    config_path = tmp_path / "r.toml"
    config_path.write_text(f'[providers.p]\nmodel = "Acme-Cloud/m"\nbase_url = "{server.url}"')
    assert type(providers.create("ACME/m", base_url=server.url)) is AcmeCloud
    assert Router.from_toml(config_path).chat("hi").content == "a"

    duplicate_name_class = type("DuplicateNameProvider", (providers.Ollama,), {})
    with pytest.raises(ConfigError, match="already registered by Ollama"):
        providers.register(duplicate_name_class)
    provider_instance = server.provider()
    with pytest.raises(ConfigError, match="subclass"):
        providers.register(provider_instance)


def test_cli_with_import_option_registers_custom_provider(serve, tmp_path):
    module_source = """
        from sse_chat import providers

        @providers.register
        class AcmeProvider(providers.VLLM):
            name = "acme"
    """
    (tmp_path / "acme_plugin.py").write_text(textwrap.dedent(module_source))
    command = [sys.executable, "-P", "-m", "sse_chat", "ask", "--import", "acme_plugin", "-m", "acme/m", "hi"]
    command += ["--base-url", serve("a").url]
    assert subprocess.check_output(command, cwd=tmp_path, stdin=subprocess.DEVNULL).strip() == b"a"
