"""Selection of OpenAI's strict mode for a `response_format` that is a class, if that mode supports its schema."""

import re

from .._types.json_schema.tree import iter_child_schemas, list_subschemas, resolve_reference
from .._types.output import Json
from .._types.request import ChatRequest, replace_fields_without_validation
from .._types.typed_format import TypedFormat

_TYPE_KEYWORDS = frozenset({"type", "$ref", "anyOf", "oneOf"})
_SUPPORTED_KEYWORDS = _TYPE_KEYWORDS | {
    *("$defs", "title", "description", "default", "examples", "enum", "const", "discriminator"),
    *("properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
    *("pattern", "format", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_SUPPORTED_FORMATS = (None, "date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_UNSUPPORTED_PATTERN_SYNTAX = re.compile(r"\(\?(?!:)|\\[1-9pP]")
_MAX_PROPERTY_COUNT = 5000
_MAX_ENUM_MEMBER_COUNT = 250  # above this, OpenAI also limits the total length of the members
_MAX_OBJECT_DEPTH = 10


def enable_strict_format(request: ChatRequest) -> ChatRequest:
    """Return a copy of `request` with `strict: true` in its `response_format`.

    Returns `request` unchanged if `response_format` is not a `TypedFormat`, or if OpenAI's strict mode does not support
    its schema.
    """
    response_format = request.response_format
    if not isinstance(response_format, TypedFormat):
        return request
    if not _supports_strict_mode(response_format["json_schema"]["schema"]):
        return request
    declaration = response_format["json_schema"] | {"strict": True}
    return replace_fields_without_validation(request, response_format={**response_format, "json_schema": declaration})


def _supports_strict_mode(root: Json) -> bool:
    subschemas = list_subschemas(root)
    return (
        "title" in root
        and all(map(_is_supported_subschema, subschemas))
        and sum(len(schema.get("properties", ())) for schema in subschemas) <= _MAX_PROPERTY_COUNT
        and sum(len(schema.get("enum", ())) for schema in subschemas) <= _MAX_ENUM_MEMBER_COUNT
        and _measure_object_depth(root, root, {}) <= _MAX_OBJECT_DEPTH
    )


def _is_supported_subschema(schema: Json) -> bool:
    if schema.keys() - _SUPPORTED_KEYWORDS or not schema.keys() & _TYPE_KEYWORDS:
        return False
    if schema.get("format") not in _SUPPORTED_FORMATS or _UNSUPPORTED_PATTERN_SYNTAX.search(schema.get("pattern", "")):
        return False
    if schema.get("type") == "array":
        return "items" in schema
    if schema.get("type") != "object":
        return True
    if "properties" not in schema or schema.get("additionalProperties", False) is not False:
        return False
    required_names = schema.get("required", ())
    return all(
        name in required_names or _has_empty_value(property_schema)
        for name, property_schema in schema["properties"].items()
    )


def _has_empty_value(schema: Json) -> bool:
    """Return whether `schema`, the schema of one property, has a `default`, has the type "array", or accepts null.

    Strict mode makes every property required. For an optional property that meets none of these conditions, the model
    would have to generate a value even if none applies.
    """
    return "default" in schema or schema.get("type") == "array" or {"type": "null"} in schema.get("anyOf", ())


def _measure_object_depth(schema: Json, root: Json, depth_cache: dict[int, int]) -> int:
    """Return the maximum nesting depth of objects in `schema`, following references into `root`.

    `depth_cache` maps the `id` of each visited subschema to its depth, and stops the recursion at a circular reference.
    """
    if id(schema) not in depth_cache:
        depth_cache[id(schema)] = 0
        target = resolve_reference(schema, root)
        children = [target] if target else iter_child_schemas(schema, include_definitions=False)
        child_depth = max((_measure_object_depth(child, root, depth_cache) for child in children), default=0)
        depth_cache[id(schema)] = child_depth + 1 if "properties" in schema else child_depth
    return depth_cache[id(schema)]
