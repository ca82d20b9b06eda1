"""Normalization of the schema of a `response_format` to standard JSON Schema, and validation of that schema."""

import re
from functools import lru_cache
from typing import Any

import orjson
lazy import jsonschema
lazy import referencing.jsonschema
lazy from referencing.exceptions import Unresolvable

from ..output import Json
from .pattern_parser import parse_pattern
from .tree import iter_child_schemas, list_subschemas

_COUNT_KEYWORDS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")
_INTEGER = re.compile("-?[0-9]{1,18}")


class InvalidSchemaError(ValueError):
    """The schema is invalid, or has a reference to another document."""


def load_schema(schema: Json) -> tuple[Any, Json]:
    """Return the `jsonschema` validator class for `schema`, and a normalized copy of `schema`.

    Raises InvalidSchemaError if `schema` is invalid, is nested too deeply, or has a remote reference.
    """
    try:
        dialect, normalized = _load_serialized_schema(orjson.dumps(schema))
    except RecursionError, orjson.JSONEncodeError:
        raise InvalidSchemaError("the schema is nested too deeply") from None
    return dialect, orjson.loads(normalized)


@lru_cache(maxsize=256)
def _load_serialized_schema(serialized: bytes) -> tuple[Any, bytes]:
    schema = orjson.loads(serialized)
    dialect = _select_dialect(schema)
    for subschema in list_subschemas(schema):
        subschema.pop("$schema", None)  # `jsonschema` would switch to its stock validator class for this subschema
        _normalize_gemini_keywords(subschema)
        if dialect is not jsonschema.Draft4Validator:
            _normalize_exclusive_bounds(subschema)
        _check_patterns(subschema)
    _check_against_metaschema(schema, dialect)
    _check_references(schema, dialect)
    return dialect, orjson.dumps(schema)


def _select_dialect(schema: Json) -> Any:
    """Return the validator class for `schema["$schema"]`. Raise InvalidSchemaError if it specifies draft 3.

    The default is draft 2020-12, or 2019-09 if any `items` keyword in `schema` is a list.
    """
    has_tuple_items = any(isinstance(subschema.get("items"), list) for subschema in list_subschemas(schema))
    default = jsonschema.Draft201909Validator if has_tuple_items else jsonschema.Draft202012Validator
    dialect = jsonschema.validators.validator_for({"$schema": str(schema.get("$schema"))}, default)
    if dialect is jsonschema.Draft3Validator:
        raise InvalidSchemaError("$schema must be draft 4 or later")
    return dialect


def _normalize_gemini_keywords(schema: Json) -> None:
    """Convert Gemini's notation in `schema` to standard JSON Schema, in place.

    Gemini uses upper-case type names, and strings for counts and for the members of an integer enum.
    """
    if schema.get("type") == "TYPE_UNSPECIFIED":
        del schema["type"]
    type_names = schema.get("type")
    if isinstance(type_names, str):
        type_names = [type_names]
    if isinstance(type_names, list):
        type_names = [str(name).lower() for name in type_names]
        schema["type"] = type_names[0] if len(type_names) == 1 else type_names
        members = schema.get("enum")
        if "integer" in type_names and isinstance(members, list):
            members += [int(member) for member in members if _is_integer_string(member) and int(member) not in members]
    for keyword in _COUNT_KEYWORDS:
        if _is_integer_string(schema.get(keyword)):
            schema[keyword] = int(schema[keyword])


def _is_integer_string(value: object) -> bool:
    return isinstance(value, str) and _INTEGER.fullmatch(value) is not None


def _normalize_exclusive_bounds(schema: Json) -> None:
    """Convert OpenAPI 3.0's boolean `exclusiveMinimum` and `exclusiveMaximum` in `schema` to numbers, in place."""
    for exclusive_keyword, inclusive_keyword in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive_keyword), bool):
            is_exclusive = schema.pop(exclusive_keyword)
            if is_exclusive and inclusive_keyword in schema:
                schema[exclusive_keyword] = schema.pop(inclusive_keyword)


def _check_patterns(schema: Json) -> None:
    """Raise InvalidSchemaError if `schema` has an invalid or unsupported regular expression."""
    patterns = [schema["pattern"]] if isinstance(schema.get("pattern"), str) else []
    if isinstance(schema.get("patternProperties"), dict):
        patterns += schema["patternProperties"]
    for pattern in patterns:
        try:
            parse_pattern(pattern)
        except re.PatternError as error:
            raise InvalidSchemaError(f"pattern {pattern!r:.200}: {error.msg}") from None


def _check_against_metaschema(schema: Any, dialect: Any) -> None:
    try:
        dialect.check_schema(schema, format_checker=None)  # the format checker would compile patterns with `re`
    except jsonschema.SchemaError as error:
        raise InvalidSchemaError(f"{error.json_path:.200}: {error.message:.200}") from None


def _check_references(root: Json, dialect: Any) -> None:
    """Raise InvalidSchemaError unless every `$ref` and `$dynamicRef` in the schema `root` resolves to a valid schema.

    Each target is validated against the metaschema of the validator class `dialect`.

    The registry contains only `root`, and cannot retrieve other documents.
    """
    specification = referencing.jsonschema.specification_with(dialect.ID_OF(dialect.META_SCHEMA))
    root_resolver = referencing.Registry[Any]().resolver_with_root(specification.create_resource(root))
    pending = [(root, root_resolver)]
    checked_ids = {id(root)}
    while pending:
        schema, resolver = pending.pop()
        for keyword in ("$ref", "$dynamicRef"):
            reference = schema.get(keyword)
            if not isinstance(reference, str):
                continue
            try:
                target = resolver.lookup(reference).contents
            except Unresolvable, ValueError, TypeError:
                cause = "does not point into the schema, and remote references are never fetched"
                raise InvalidSchemaError(f"{keyword} {reference!r:.200} {cause}") from None
            if id(target) not in checked_ids:  # the metaschema skips targets below unknown keywords
                checked_ids.add(id(target))
                _check_against_metaschema(target, dialect)
        for child in iter_child_schemas(schema):
            has_id = isinstance(child.get("$id", child.get("id")), str)
            child_resolver = resolver.in_subresource(specification.create_resource(child)) if has_id else resolver
            pending.append((child, child_resolver))
