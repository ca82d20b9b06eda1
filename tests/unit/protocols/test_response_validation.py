"""Tests of client-side checks for JSON schemas, required tool calls, and prompt truncation by old Ollama versions."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from types import NoneType

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sse_chat import ChatResult, ContextLengthError, MalformedError, Router, Workflow, providers
from sse_chat.testing import Reply, Tool

from ...support.calls import TEST_TIMEOUT, capture_result, run_stream
from ...support.network import TcpServer

AGE_SCHEMA = {"type": "object", "properties": {"age": {"type": "integer", "minimum": 0}}, "required": ["age"]}
RESPONSE_FORMAT = {"type": "json_schema", "json_schema": {"name": "person", "schema": AGE_SCHEMA}}
TOOLS = [{"type": "function", "function": {"name": "weather"}}]
LONG_HISTORY = [{"role": role, "content": "word " * 1000} for role in ("user", "assistant", "user")]


@pytest.mark.parametrize("provider_class", [providers.DeepSeek, providers.Anthropic, providers.Ollama])
def test_result_json_from_any_client_type_is_validated_against_schema(serve, provider_class):
    def build_reply(request):
        return Reply('{"age": -1}' if b"wrong" in request.body else '{"age": 1}')

    provider = serve(build_reply).provider(provider_class)
    workflow_with_step_format = Workflow(
        lambda run, request: run.answer(provider, request.messages, response_format=RESPONSE_FORMAT)
    )
    workflow_returning_text = Workflow(lambda run, request: provider.chat(request.messages).content)
    cases = [
        (provider, RESPONSE_FORMAT),
        (Router([provider]), RESPONSE_FORMAT),
        (workflow_with_step_format, None),
        (workflow_returning_text, RESPONSE_FORMAT),
    ]
    for client, response_format in cases:
        assert client.stream("right", response_format=response_format).result(TEST_TIMEOUT).json() == {"age": 1}
        with pytest.raises(MalformedError, match=r"\$\.age breaks minimum: 0") as raised:
            client.chat("wrong", response_format=response_format).json()
        assert raised.value.partial.content == '{"age": -1}'


def test_workflow_with_step_schema_does_not_apply_schema_to_later_output(serve):
    provider = serve('{"age": 1}').provider()

    def write_text_after_step(run, request):
        run.answer(provider, "hi", response_format=RESPONSE_FORMAT)
        run.write("[]")

    assert Workflow(write_text_after_step).chat("hi").json() == []


def matches_schema(value, schema):
    """Return whether `ChatResult.json` accepts `value` for `schema`."""
    result = ChatResult(content=json.dumps(value), schema=schema)
    _, error = capture_result(result.json)
    return error is None


property_names = st.sampled_from("ab")
small_integers = st.integers(0, 3)
json_scalars = st.sampled_from([None, True, False, 0, 1, 2, 3, -1, 1.5, "", "a", "ab", "bbb"])
json_values = st.recursive(
    json_scalars,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(property_names, children),
    max_leaves=4,
)
type_names = st.sampled_from(["object", "array", "string", "number", "integer", "boolean", "null"])
STRATEGY_BY_VALIDATION_KEYWORD = {
    "type": type_names | st.lists(type_names, min_size=1, unique=True),
    "const": json_scalars,
    "enum": st.lists(json_scalars, min_size=1),
    "required": st.lists(property_names, unique=True),
    "multipleOf": st.sampled_from([2, 0.5]),
    "uniqueItems": st.booleans(),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), small_integers),
    **dict.fromkeys(("minLength", "minItems", "minProperties"), small_integers),
    **dict.fromkeys(("maxLength", "maxItems", "maxProperties"), small_integers),
}


def build_schema_strategy(strategy_by_keyword):
    """Return a strategy for schemas that have one or two of the keywords in `strategy_by_keyword`."""
    entries = st.one_of([st.tuples(st.just(keyword), strategy) for keyword, strategy in strategy_by_keyword.items()])
    return st.lists(entries, min_size=1, max_size=2).map(dict)


def build_nested_schema_strategy(subschemas):
    """Return a strategy for schemas that contain schemas from the strategy `subschemas`."""
    subschema_lists = st.lists(subschemas, min_size=1, max_size=2)
    child_schemas = subschemas | st.sampled_from([False, {"$ref": "#"}])
    return build_schema_strategy(
        {
            "properties": st.dictionaries(property_names, child_schemas),
            "additionalProperties": child_schemas,
            "items": child_schemas,
            **dict.fromkeys(("prefixItems", "anyOf", "allOf"), subschema_lists),
        }
    )


schemas = st.recursive(
    build_schema_strategy(STRATEGY_BY_VALIDATION_KEYWORD), build_nested_schema_strategy, max_leaves=3
)


@settings(max_examples=300)
@given(st.lists(json_values, min_size=10, max_size=10), schemas)
def test_schema_validation_with_random_schema_matches_jsonschema_package(values, schema):
    reference_validator = jsonschema.Draft202012Validator(schema)
    mismatches = [value for value in values if matches_schema(value, schema) != reference_validator.is_valid(value)]
    assert mismatches == []


def test_schema_validation_with_vendor_dialect_accepts_only_conforming_values():
    tree_schema = {
        "$defs": {"a/b": {"type": "OBJECT", "nullable": True, "additionalProperties": {"$ref": "#/$defs/a~1b"}}},
        "$ref": "#/$defs/a~1b",
    }
    assert matches_schema({"x": {"y": None}}, tree_schema)
    assert not matches_schema({"x": {"y": 1}}, tree_schema)

    assert matches_schema(0.3, {"multipleOf": 0.1})
    assert matches_schema(123456789.07, {"multipleOf": 0.01})
    assert not matches_schema(0.015, {"multipleOf": 0.01})
    assert matches_schema(2.0, {"type": "integer"})
    assert matches_schema(101, {"type": "INTEGER", "enum": ["101"]})

    nested_id_schema = {"type": "object", "properties": {"a": {"$id": "own", "items": {"$ref": "#"}}}}
    assert matches_schema({"a": [[]]}, nested_id_schema)
    assert matches_schema("é", {"pattern": r"\p{L}"})


def test_schema_validation_with_recursive_schema_terminates():
    # Validation must take linear time: evaluating each branch separately is exponential in the depth of 60.
    nested_value = {}
    for _ in range(60):
        nested_value = {"next": nested_value, "kind": "c"}
    any_of_schema = {"anyOf": [{"properties": {"next": {"$ref": "#"}, "kind": {"const": tag}}} for tag in "abc"]}
    all_of_schema = {"allOf": [{"properties": {"next": {"$ref": "#"}}} for _ in range(2)]}
    assert matches_schema(nested_value, any_of_schema)
    assert matches_schema(nested_value, all_of_schema)

    assert not matches_schema(1, {"$ref": "#"})
    assert not matches_schema(json.loads("[" * 300 + "]" * 300), {"uniqueItems": True})


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_ollama_without_required_tool_call_retries_chat_and_fails_stream(serve, tool_choice):
    server = serve("No need.", Reply(Tool("weather")), "No need.", Reply("No", finish_reason="length"), "Fine.")
    provider = server.provider(providers.Ollama)
    options = {"tools": TOOLS, "tool_choice": tool_choice}
    assert provider.chat("hi", **options).tool_calls[0].name == "weather"
    assert "must call a tool" in server.requests[1].json["messages"][-1]["content"]

    result, error = run_stream(provider, **options)
    assert result.content == "No need."
    assert type(error) is MalformedError

    assert not provider.chat("hi", **options).is_whole
    assert provider.chat("hi", tools=TOOLS, tool_choice="auto").content == "Fine."


@contextmanager
def run_fake_ollama(version, on_version_request, prompt_token_count=14):
    """Run a fake Ollama server, and yield its base URL.

    Args:
        version: The version to report. "busy" sends status 503, "missing" sends 404, and None sends no response.
        on_version_request: Called with the tuple (path, Authorization header) for each version request.
        prompt_token_count: The `prompt_eval_count` of each chat response.
    """

    class OllamaHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_json({"message": {"content": "a"}, "done": True, "prompt_eval_count": prompt_token_count})

        def do_GET(self):
            on_version_request((self.path, self.headers["Authorization"]))
            if version == "busy":
                self.send_error(503)
            elif version == "missing":
                self.send_error(404)
            elif version is None:
                self.rfile.read(1)  # blocks until the client disconnects
            else:
                self.send_json({"version": version})

        def send_json(self, payload):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(payload).encode())

    with TcpServer(lambda sock: OllamaHandler(sock, ("", 0), None)) as server:
        yield f"http://127.0.0.1:{server.port}/under/v1"


@pytest.mark.parametrize(
    ("version", "error_class", "version_request_count"),
    [
        ("0.9.0", ContextLengthError, 2),
        ("0.12.5-rc1", ContextLengthError, 2),
        ("0.12.6", NoneType, 1),
        ("0.0.0", NoneType, 1),
        ("1.0.0", NoneType, 1),
    ],
)
def test_ollama_with_prompt_near_window_size_requests_server_version(version, error_class, version_request_count):
    version_requests = []
    with run_fake_ollama(version, version_requests.append) as url:
        provider = providers.Ollama("m", base_url=url, api_key="key-for-tests")
        provider.chat("hi")
        provider.chat(LONG_HISTORY, extra_body={"options": {"num_ctx": 8192}})
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 200_000}}
        provider.chat([{"role": "user", "content": [image]}, {"role": "assistant", "content": "a"}, LONG_HISTORY[0]])
        assert version_requests == []

        for _ in range(2):
            _, error = capture_result(lambda: provider.chat(LONG_HISTORY))
            assert type(error) is error_class
    assert version_requests == [("/under/api/version", "Bearer key-for-tests")] * version_request_count


def test_ollama_call_during_stalled_version_request_is_cancellable_and_does_not_fail():
    version_requested = threading.Event()
    with run_fake_ollama(None, lambda request: version_requested.set(), prompt_token_count=3010) as url:
        provider = providers.Ollama("m", base_url=url)
        handle = provider.stream_chat(LONG_HISTORY)
        assert version_requested.wait(TEST_TIMEOUT)
        assert handle.cancel()
        assert handle.wait(TEST_TIMEOUT)

        version_requested.clear()
        assert provider.chat(LONG_HISTORY).content == "a"
        assert version_requested.is_set()


def test_ollama_version_request_after_503_is_repeated_with_signature():
    class SigningProvider(providers.Ollama):
        def sign_request(self, http):
            http.headers["Authorization"] = f"{http.method} {len(http.body)} {http.url.rpartition('/')[2]}"

    version_requests = []
    with run_fake_ollama("busy", version_requests.append, prompt_token_count=3010) as url:
        provider = SigningProvider("m", base_url=url)
        assert [provider.chat(LONG_HISTORY).content for _ in range(2)] == ["a", "a"]
    assert version_requests == [("/under/api/version", "GET 0 version")] * 2


@pytest.mark.parametrize(("version", "version_request_count"), [("missing", 1), ("unknown", 1), ("busy", 2)])
@pytest.mark.parametrize(("prompt_token_count", "error_class"), [(2000, ContextLengthError), (3010, NoneType)])
def test_ollama_with_unknown_version_detects_truncation_from_token_count(
    version, version_request_count, prompt_token_count, error_class
):
    version_requests = []
    with run_fake_ollama(version, version_requests.append, prompt_token_count) as url:
        provider = providers.Ollama("m", base_url=url)
        _, chat_error = capture_result(lambda: provider.chat(LONG_HISTORY))
        assert type(chat_error) is error_class
        _, stream_error = capture_result(lambda: provider.stream_chat(LONG_HISTORY).result(TEST_TIMEOUT))
        assert type(stream_error) is error_class
    assert len(version_requests) == version_request_count


def test_fake_server_on_ollama_version_request_consumes_no_scripted_reply(serve):
    server = serve("a", "b")
    provider = server.provider(providers.Ollama)
    assert [provider.chat(LONG_HISTORY).content for _ in range(2)] == ["a", "b"]
    assert len(server.requests) == 2
