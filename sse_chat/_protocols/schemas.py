"""Conversion of JSON schemas for the vendors that enforce them, and prompt instructions for those that do not."""

import re
from graphlib import CycleError, TopologicalSorter
from typing import Any

import orjson

from .._framing.lenient_json import coerce_dict
from .._types.json_schema.tree import list_subschemas, resolve_reference
from .._types.messages import copy_json
from .._types.output import Json
from .._types.typed_format import TypedFormat, inline_root_reference

JSON_INSTRUCTION = "Reply with one JSON object and nothing else."

_DEFINITION_KEYWORDS = ("$defs", "definitions")
_SCHEMA_MAP_KEYWORDS = ("properties", *_DEFINITION_KEYWORDS)
_SUBSCHEMA_KEYWORDS = ("items", "prefixItems", "anyOf", "allOf", "oneOf", "additionalProperties")
_CONSTRAINT_KEYWORDS = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength"),
    *("minItems", "maxItems", "uniqueItems", "minProperties", "maxProperties"),
)
_CLAUDE_UNSUPPORTED_SCHEMA_PATTERN = re.compile(rb'"additionalProperties":(true|\{)|"prefixItems":\[')
_CLAUDE_SUPPORTED_CONSTRAINTS = (("minItems", 0), ("minItems", 1))
_CLAUDE_SUPPORTED_FORMATS = (
    *("date-time", "time", "date", "duration"),
    *("email", "hostname", "uri", "ipv4", "ipv6", "uuid"),
)


def schema_of(response_format: Json | None) -> Json | None:
    """Return the JSON schema in `response_format`.

    Args:
        response_format: The value of `ChatRequest.response_format`.

    Returns:
        The schema (not a copy), or None if `response_format` is None or its type is not "json_schema".
    """
    if response_format is None or response_format["type"] != "json_schema":
        return None
    schema: Json = response_format["json_schema"]["schema"]
    return schema


def get_validation_schema(response_format: Json | None) -> Json | None:
    """Return the JSON schema in `response_format` for validating a response, or None if there is no schema.

    Also returns None if `response_format` is a `TypedFormat`, which validates with its class instead.
    """
    return None if isinstance(response_format, TypedFormat) else schema_of(response_format)


def build_schema_instruction(schema: Json) -> str:
    """Return the prompt text that requests JSON matching `schema`, for a vendor that does not enforce the schema."""
    return f"{JSON_INSTRUCTION} It must fit this JSON schema: {orjson.dumps(schema).decode()}"


def build_claude_schema(schema: Json | None) -> Json | None:
    """Convert `schema` to the subset of JSON Schema that Claude enforces.

    Each object schema is assigned `additionalProperties: false`, and unsupported constraints move to `description`.

    Args:
        schema: A JSON schema, which is not modified. None or an empty schema is returned unchanged.

    Returns:
        The converted schema, or None if Claude cannot enforce it: it has an object with arbitrary keys, a tuple, or a
        circular reference.
    """
    if not schema:
        return schema
    if _has_reference_cycle(schema):
        return None
    closed_schema: Json = build_closed_schema(inline_root_reference(schema), describe_constraints=True)
    if _CLAUDE_UNSUPPORTED_SCHEMA_PATTERN.search(orjson.dumps(closed_schema)):
        return None
    return closed_schema


def build_claude_json_instruction(response_format: Json | None) -> str:
    """Return the system prompt text that requests `response_format`, if Claude cannot enforce that format.

    Claude has no JSON mode without a schema, and enforces only the schemas that `build_claude_schema` can convert.

    Args:
        response_format: The value of `ChatRequest.response_format`.

    Returns:
        The instruction, or "" if the request needs none.
    """
    schema = schema_of(response_format)
    if schema is not None and build_claude_schema(schema) is None:
        return build_schema_instruction(schema)
    return JSON_INSTRUCTION if response_format == {"type": "json_object"} else ""


def build_claude_tool_schema(function: Json) -> tuple[Json, bool]:
    """Convert `function["parameters"]` to a tool input schema for Claude.

    Args:
        function: The `function` object of a tool declaration, which is not modified.

    Returns:
        A (schema, is_strict) tuple. `is_strict` is True if `function` sets `strict` and Claude can enforce the schema.
    """
    parameters = coerce_dict(function.get("parameters")) or {"properties": {}}
    schema = {"type": "object", **inline_root_reference(parameters)}
    strict_schema = build_claude_schema(schema) if function.get("strict") else None
    if strict_schema is None:
        return schema, False
    return strict_schema, True


def build_closed_schema(schema: Any, *, require_all: bool = False, describe_constraints: bool = False) -> Any:
    """Return a copy of `schema` with `additionalProperties: false` on each object schema that has `properties`.

    Args:
        schema: A schema, a list of schemas, or a boolean schema.
        require_all: Make every property required and remove defaults, for OpenAI's strict mode.
        describe_constraints: Move the constraints that Claude cannot enforce into descriptions.
    """
    options = {"require_all": require_all, "describe_constraints": describe_constraints}
    if isinstance(schema, list):
        return [build_closed_schema(subschema, **options) for subschema in schema]
    if not isinstance(schema, dict):
        return schema

    closed_schema = dict(schema)
    for keyword in schema.keys() & _SUBSCHEMA_KEYWORDS:
        closed_schema[keyword] = build_closed_schema(schema[keyword], **options)
    for keyword in schema.keys() & _SCHEMA_MAP_KEYWORDS:
        if isinstance(schema[keyword], dict):
            closed_schema[keyword] = {
                name: build_closed_schema(subschema, **options) for name, subschema in schema[keyword].items()
            }
    if "oneOf" in closed_schema and "anyOf" not in closed_schema:
        closed_schema["anyOf"] = closed_schema.pop("oneOf")
        closed_schema.pop("discriminator", None)
    if isinstance(closed_schema.get("properties"), dict) or closed_schema == {"type": "object"}:
        closed_schema["additionalProperties"] = False
        if require_all:
            closed_schema["required"] = list(closed_schema.get("properties", ()))
    if require_all:
        closed_schema.pop("default", None)
    if "$ref" in closed_schema and (require_all or describe_constraints):
        return _remove_reference_siblings(closed_schema)
    if describe_constraints:
        _move_constraints_to_description(closed_schema)
    return closed_schema


def _remove_reference_siblings(schema: Json) -> Json:
    """Return `schema` without the sibling keywords of its `$ref`, which OpenAI and Claude both reject.

    Definitions are preserved, and a description is moved to an enclosing `anyOf` schema.
    """
    reference = {keyword: value for keyword, value in schema.items() if keyword in ("$ref", *_DEFINITION_KEYWORDS)}
    if "description" in schema:
        return {"anyOf": [reference], "description": schema["description"]}
    return reference


def _move_constraints_to_description(schema: Json) -> None:
    """Remove the constraints that Claude cannot enforce from `schema`, and append them to its description."""
    keywords = [
        keyword
        for keyword in _CONSTRAINT_KEYWORDS
        if keyword in schema and (keyword, schema[keyword]) not in _CLAUDE_SUPPORTED_CONSTRAINTS
    ]
    if "format" in schema and schema["format"] not in _CLAUDE_SUPPORTED_FORMATS:
        keywords.append("format")
    if not keywords:
        return
    constraints = []
    for keyword in keywords:
        value = schema.pop(keyword)
        constraints.append(f"{keyword}: {orjson.dumps(value).decode()}")
    schema["description"] = f"{schema.get('description', '')} ({', '.join(constraints)})".lstrip()


def build_strict_schema(declaration: Json, schema_field: str) -> Json:
    """Return `declaration` with its schema adapted to OpenAI's strict mode, if `declaration["strict"]` is true.

    `schema_field` is the key of the schema in `declaration`. Only a generated schema, which is recognized by its
    `title`, is adapted. A handwritten schema is sent unchanged.
    """
    if not declaration.get("strict"):
        return declaration
    schema = inline_root_reference(coerce_dict(declaration.get(schema_field)))
    if "title" not in schema:
        return declaration
    return {**declaration, schema_field: build_closed_schema(schema, require_all=True)}


def remove_reference_conflicts(schema: Json) -> Json:
    """Return a copy of `schema` in which no annotation is both on a `$ref` and on its target.

    The `description` of each target is appended to the `description` of each subschema that refers to it. If that
    subschema is a branch of an `anyOf` schema with a `description`, the text is appended there instead.
    """
    root: Json = copy_json("the schema", schema)
    subschemas = list_subschemas(root)
    described_parents = {
        id(branch): subschema
        for subschema in subschemas
        if "description" in subschema and isinstance(subschema.get("anyOf"), list)
        for branch in subschema["anyOf"]
    }
    references = _list_references(subschemas, root)
    descriptions = {id(target): target.get("description") for _, target in references}
    for _, target in references:
        target.pop("description", None)
        target.pop("title", None)
    for source, target in references:
        for keyword in source.keys() & target.keys() - {"$ref", "description"}:
            if keyword in ("default", "examples") or source[keyword] == target[keyword]:
                del source[keyword]
        description = descriptions[id(target)]
        if description:
            described_schema = described_parents.get(id(source), source)
            described_schema["description"] = f"{described_schema.get('description', '')}\n{description}".lstrip()
    return root


def _list_references(subschemas: list[Json], root: Json) -> list[tuple[Json, Json]]:
    """Return a (source, target) pair for each of `subschemas` whose `$ref` resolves within `root`."""
    references = []
    for source in subschemas:
        if target := resolve_reference(source, root):
            references.append((source, target))
    return references


def _has_reference_cycle(root: Json) -> bool:
    targets = {id(target): target for _, target in _list_references(list_subschemas(root), root)}
    reference_graph = {}
    for target_id, target in targets.items():
        sources = list_subschemas(target, include_definitions=False)
        reference_graph[target_id] = [id(resolve_reference(source, root)) for source in sources]
    try:
        TopologicalSorter(reference_graph).prepare()
    except CycleError:
        return True
    return False
