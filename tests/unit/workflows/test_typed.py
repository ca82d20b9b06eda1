"""Tests of typed output with a class as `response_format`, and of partial JSON values from `partials()`."""

import json
import sys
import threading
from dataclasses import dataclass
from itertools import pairwise
from typing import NotRequired, TypedDict

import pydantic
import pydantic_core
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sse_chat
from sse_chat import ChatResult, ConfigError, MalformedError, Router, Workflow, providers
from sse_chat._executor.partial_json import PartialJson
from sse_chat.testing import Cut, Reply, Stall

from ...support import vendor_rules
from ...support.calls import NO_RETRY, RecordingCallback, capture_result, run_stream
from ...support.protocols import HISTORY_PROVIDERS


class PersonModel(pydantic.BaseModel):
    age: int = pydantic.Field(ge=0)
    friends: list[PersonModel] = []


@dataclass
class PersonDataclass:
    age: int


class PetDict(TypedDict):
    name: str


class PersonDict(TypedDict):
    age: int
    pets: NotRequired[list[PetDict]]


@pytest.mark.parametrize("provider_class", [*HISTORY_PROVIDERS, providers.DeepSeek])
@pytest.mark.parametrize("output_class", [PersonModel, PersonDataclass, PersonDict])
def test_typed_output_on_every_protocol_is_parsed_into_class(serve, provider_class, output_class):
    server = serve(Reply("```json\n", '{"age": 7}', "\n```"))
    provider = server.provider(provider_class)
    expected = output_class(age=7)
    assert provider.chat("hi", response_format=output_class).parsed == expected
    streamed_result, _ = run_stream(provider, response_format=output_class)
    assert streamed_result.parsed == expected
    request = server.requests[0]
    vendor_rules.validate_request_body(provider_class, request.json)
    assert b'age\\"' in request.body or b'"age"' in request.body


def test_chat_with_invalid_output_retries_with_validation_error(serve):
    prepared_requests = []

    class RecordingProvider(providers.OpenAICompatible):
        def prepare_request(self, request):
            prepared_requests.append(request)
            return request

    server = serve('{"age": -1}', "Sure!", '{"age": 7}')
    result = server.provider(RecordingProvider).chat("hi", response_format=PersonModel)
    assert result.parsed.age == 7
    assert len(result.stats.attempts) == 3
    assert len(prepared_requests) == 1
    contents = [message["content"] for message in server.requests[2].json["messages"]]
    _, invalid_output, validation_error, _, syntax_error = contents
    assert invalid_output == '{"age": -1}'
    assert "age: Input should be greater than or equal to 0" in validation_error
    assert "JSON" in syntax_error


def test_router_with_persistently_invalid_output_raises_malformed_error_without_opening_breaker(serve):
    router = Router([serve("{}").provider(name="first"), serve("{}").provider(retry=NO_RETRY)])
    for _ in range(4):
        result, error = capture_result(lambda: router.chat("hi", response_format=PersonDataclass))
        assert type(error) is MalformedError
        assert error.attempts == 4
        assert result.content == "{}"
        assert result.parsed is None
    assert router.health()["first"].failures == 0


def test_stream_with_invalid_output_retries_only_if_consumer_accepts_restart(serve):
    def build_provider():
        return serve("{}", '{"age": 7}').provider()

    _, error = run_stream(build_provider(), response_format=PersonDataclass)
    assert type(error) is MalformedError
    result, _ = run_stream(build_provider(), RecordingCallback(restart=True), response_format=PersonDataclass)
    assert result.parsed


@pytest.mark.parametrize(
    ("finish_reason", "error_class"),
    [("length", sse_chat.TruncatedError), ("content_filter", sse_chat.ModerationError)],
)
def test_typed_output_with_incomplete_finish_reason_is_not_retried(serve, finish_reason, error_class):
    provider = serve(Reply('{"age": 7}', finish_reason=finish_reason)).provider()
    _, error = capture_result(lambda: provider.chat("hi", response_format=PersonDataclass))
    assert type(error) is error_class
    assert error.attempts == 1


def test_chat_with_unusable_response_format_raises_config_error(serve, monkeypatch):
    provider = serve().provider()
    for response_format, error_pattern in (
        (int, "Pydantic model"),
        (threading.Thread, "can't be described"),
        (PersonDataclass(1), "must be a class"),
    ):
        with pytest.raises(ConfigError, match=error_pattern):
            provider.chat("hi", response_format=response_format)
    monkeypatch.setitem(sys.modules, "pydantic", None)
    with pytest.raises(ConfigError, match=r"sse-chat\[pydantic\]"):
        provider.chat("hi", response_format=PersonDataclass)


def test_workflow_with_response_format_validates_last_turn(serve):
    def build_nested_workflow(provider):
        def write_prefix_then_stream_response(run, request):
            # A workflow function may return a tuple of values that it has already emitted.
            return run.write("Well."), run.answer(provider, request)

        inner_workflow = Workflow(write_prefix_then_stream_response)
        return Workflow(lambda run, request: run.answer(inner_workflow, request))

    retrying_workflow = build_nested_workflow(serve("{}", '{"age": 7}').provider())
    assert retrying_workflow.chat("hi", response_format=PersonDataclass).parsed == PersonDataclass(7)
    streaming_workflow = build_nested_workflow(serve('{"age": 7}').provider())
    assert list(streaming_workflow.stream("hi").partials()) == [{"age": 7}]

    result = Workflow(lambda run, request: '{"age": 7}').chat("hi", response_format=PersonDataclass)
    assert result.parsed == PersonDataclass(7)
    _, error = run_stream(Workflow(lambda run, request: "{}"), response_format=PersonDataclass)
    assert type(error) is MalformedError


def test_partials_with_fragmented_json_yields_each_intermediate_value(serve):
    server = serve(Reply("```json\n", '{"na', 'me": "O', 'slo", "n": 1', ".", '5, "in": [tr', "ue]}", "\n```"))
    assert list(server.provider().stream("hi").partials()) == [
        {},
        {"name": "O"},
        {"name": "Oslo", "n": 1},
        {"name": "Oslo", "n": 1.5, "in": []},
        {"name": "Oslo", "n": 1.5, "in": [True]},
    ]


@pytest.mark.parametrize(
    ("reply", "error_class"),
    [
        pytest.param(Reply('{"a": "b', Cut()), sse_chat.TruncatedError, id="connection_closed"),
        pytest.param(Reply('{"a": "b'), MalformedError, id="finish_reason_stop"),
        pytest.param(Reply('{"a": "b', finish_reason="length"), sse_chat.TruncatedError, id="finish_reason_length"),
    ],
)
def test_partials_with_incomplete_json_raises_truncated_error_or_malformed_error(serve, reply, error_class):
    partial_values = serve(reply).provider().stream("hi").partials()
    assert next(partial_values) == {"a": "b"}
    with pytest.raises(error_class):
        next(partial_values)


def test_partials_during_stall_parses_pending_deltas_until_cancelled(serve):
    stream = serve(Reply('{"a": "' + "x" * 50_000, "y", Stall())).provider().stream("hi")
    partial_values = stream.partials()
    assert next(value for value in partial_values if value["a"].endswith("y"))
    assert stream.cancel()
    assert list(partial_values) == []


def test_partial_json_with_many_deltas_bounds_parsed_length_per_delta(monkeypatch):
    original_from_json = pydantic_core.from_json
    parsed_lengths = []

    def record_length_and_parse(text, **options):
        parsed_lengths.append(len(text))
        return original_from_json(text, **options)

    monkeypatch.setattr(pydantic_core, "from_json", record_length_and_parse)
    parser = PartialJson()
    for delta in ["[", *["12,"] * 20_000]:
        if parser.add_delta(delta):
            list(parser.parse_value())
    assert len(parsed_lengths) > 100
    assert sum(parsed_lengths) <= 2048 * 20_001


JSON_SCALARS = (
    st.none()
    | st.booleans()
    | st.integers(-999, 999)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=4)
)
JSON_VALUES = st.recursive(
    JSON_SCALARS,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.text(max_size=2), children, max_size=3),
)


@given(st.dictionaries(st.text(max_size=3), JSON_VALUES, max_size=4), st.booleans())
def test_partial_json_with_arbitrary_document_retains_keys_and_ends_with_complete_value(document, ensure_ascii):
    parser = PartialJson()
    partial_values = []
    for character in json.dumps(document, ensure_ascii=ensure_ascii):
        if parser.add_delta(character):
            partial_values.extend(parser.parse_value())
    partial_values.extend(parser.parse_final_result(ChatResult(json.dumps(document))))
    assert partial_values[-1] == document
    assert all(previous.keys() <= current.keys() for previous, current in pairwise(partial_values))
