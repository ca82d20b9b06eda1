"""Tests of `ChatResult.json()` with every schema keyword, invalid schemas, and output that is expensive to validate."""

import json
import re
import select
import socket
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sse_chat import ChatResult, ConfigError, MalformedError
from sse_chat._types.json_schema import validation as schema_validation
from sse_chat._types.json_schema.pattern_search import search_pattern

DRAFT_7_URI = "http://json-schema.org/draft-07/schema#"
EXPONENTIAL_PATTERN = "^(x+x+)+y$"


def validate_value(value, schema):
    return ChatResult(json.dumps(value), schema=schema).json()


@pytest.mark.parametrize(
    ("schema", "valid_value", "invalid_value"),
    [
        ({"pattern": r"^\d{4}$"}, "2030", "2030\n"),
        ({"pattern": r"^[\p{Lu}_]\P{N}+$"}, "Éa", "É1"),
        ({"pattern": r"(?i)^(?<quote>['x])a\k<quote>$"}, "'A'", "'ax"),
        ({"oneOf": [{"type": "integer"}, {"minimum": 2}]}, 1, 3),
        ({"if": {"minimum": 10}, "then": {"multipleOf": 5}, "else": {"not": {"const": 3}}}, 15, 3),
        ({"dependentSchemas": {"a": {"required": ["b"]}}}, {"b": 1}, {"a": 1}),
        ({"contains": {"const": 1}, "maxContains": 1}, [1, 2], [1, 1]),
        ({"patternProperties": {"^a": {"type": "null"}}}, {"b": 1}, {"ab": 1}),
        ({"patternProperties": {"^a": {}}, "additionalProperties": False}, {"ab": 1}, {"b": 1}),
        ({"allOf": [{"patternProperties": {"^a": {}}}], "unevaluatedProperties": False}, {"ab": 1}, {"b": 1}),
        ({"prefixItems": [{}], "unevaluatedItems": False}, [1], [1, 2]),
        ({"uniqueItems": True}, [1, True, {"a": 1}], [{"a": 1, "b": 2}, {"b": 2, "a": 1.0}]),
        ({"$ref": "#/definitions/a", "minimum": 1, "definitions": {"a": {"type": "integer"}}}, 1, 0),
        ({"$schema": DRAFT_7_URI, "dependencies": {"a": ["b"]}}, {"b": 1}, {"a": 1}),
        ({"items": [{"type": "string"}]}, ["a", 1], [1]),
        ({"minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"type": "ARRAY", "minItems": "1", "items": {"type": "STRING", "enum": ["a"], "nullable": True}}, [None], []),
        ({"$ref": "#/components/schemas/a", "components": {"schemas": {"a": {"type": "STRING"}}}}, "a", 1),
        ({"properties": {"type": {"const": {"type": "A"}}}}, {"type": {"type": "A"}}, {"type": {"type": "a"}}),
    ],
)
def test_result_json_with_schema_keyword_rejects_only_invalid_value(schema, valid_value, invalid_value):
    assert validate_value(valid_value, schema) == valid_value
    with pytest.raises(MalformedError, match="doesn't fit its schema"):
        validate_value(invalid_value, schema)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "text"},
        {"required": True},
        {"items": [1]},
        {"pattern": "(a"},
        {"pattern": r"\p{Han}"},
        {"patternProperties": {"[": {}}},
        {"properties": {"unused": {"$ref": "#/$defs/missing"}}},
        {"$ref": DRAFT_7_URI},
        {"$id": 1},
    ],
)
def test_result_json_with_invalid_schema_raises_config_error(schema):
    with pytest.raises(ConfigError, match="schema in response_format is invalid"):
        validate_value({}, schema)


def test_result_json_with_reference_into_pattern_properties_raises_config_error():
    with pytest.raises(ConfigError, match="move its target"):
        validate_value([1], {"patternProperties": {"a": {}}, "items": {"$ref": "#/patternProperties/a"}})


def test_result_json_with_remote_reference_opens_no_connection():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        for schema in ({"$ref": url}, {"$dynamicRef": url}, {"$id": url, "items": {"$ref": "other.json"}}):
            with pytest.raises(ConfigError, match="never fetched"):
                validate_value([1], schema)
        assert select.select([listener], [], [], 0)[0] == []


@pytest.mark.parametrize(
    "schema",
    [
        {"propertyNames": {"pattern": EXPONENTIAL_PATTERN}},
        {"additionalProperties": False, "patternProperties": {EXPONENTIAL_PATTERN: {}}},
        {"unevaluatedProperties": False, "patternProperties": {EXPONENTIAL_PATTERN: {}}},
        {"$schema": DRAFT_7_URI, "pattern": EXPONENTIAL_PATTERN, "propertyNames": {"$ref": "#"}},
    ],
)
def test_result_json_with_backtracking_pattern_finishes_within_cpu_limit(schema):
    with pytest.raises(MalformedError, match="breaks"):
        validate_value({"x" * 2000: 1}, schema)


def test_result_json_with_unique_items_on_large_array_finishes_within_cpu_limit():
    assert validate_value([{"id": index} for index in range(30_000)], {"uniqueItems": True})


def test_result_json_on_exceeding_validation_limit_raises_malformed_error(monkeypatch):
    with pytest.raises(MalformedError, match="200 nested schema keywords"):
        validate_value(json.loads("[" * 250 + "]" * 250), {"items": {"$ref": "#"}})
    with pytest.raises(MalformedError, match="10000 for unevaluatedItems"):
        validate_value([1] * 10_001, {"items": {}, "unevaluatedItems": False})
    monkeypatch.setattr(schema_validation, "_MAX_CPU_SECONDS", 0.05)
    with pytest.raises(MalformedError, match="CPU time"):
        validate_value("a" * 50_000, {"pattern": "(?=.*b)"})


def test_result_json_without_schema_does_not_import_jsonschema():
    code = "import sys, sse_chat; sse_chat.ChatResult('1').json(); sys.exit('jsonschema' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def extend_patterns(patterns):
    """Return a strategy that combines two regular expressions drawn from the strategy `patterns`."""
    templates = ["{}{}", "{}|{}", "({})*{}", "(?:{})+?{}", "({}){{1,2}}{}", "({})?{}", "(?={}){}", "(?!{}){}"]
    return st.builds(str.format, st.sampled_from(templates), patterns, patterns)


PATTERN_ATOMS = ["a", "b", ".", "[^a]", r"\w", "^", "$", r"\b", "(?<=a)", "(?<!ab)", "a{2}", "b{2,}", "a{0}", ""]


@settings(max_examples=300)
@given(
    st.recursive(st.sampled_from(PATTERN_ATOMS), extend_patterns, max_leaves=6), st.lists(st.text("ab ", max_size=6))
)
def test_search_pattern_with_random_pattern_returns_same_result_as_re_search(pattern, texts):
    for text in texts:
        assert search_pattern(pattern, text, lambda: None) == bool(re.search(pattern, text))


@pytest.mark.parametrize("pattern", [EXPONENTIAL_PATTERN, "x*x*y", "(x|xx)*y", "(x*)*y"])
def test_search_pattern_with_backtracking_pattern_has_linear_step_count(pattern):
    def count_steps(length):
        steps = []
        search_pattern(pattern, "x" * length, lambda: steps.append(None))
        return len(steps)

    assert count_steps(1000) < 11 * count_steps(100)


@pytest.mark.parametrize(
    "template", ["```json\n{}", "```\n{}\n", "```JSON\n{}\n``", "````json\n{}\n````", "```json{}```"]
)
def test_result_json_with_nonstandard_code_fence_parses_content(template):
    assert ChatResult(template.format('{"code": "```"}')).json() == {"code": "```"}
