"""Validation of a tool call's arguments, with repairs for values that a model encoded incorrectly.

A value is repaired only if pydantic has rejected it, and no alternative in the JSON schema accepts it as it is:

- A string that contains JSON of an expected type is decoded.
- A number becomes a string with the same digits.
- A null is removed from an optional field, so that the default applies.
"""

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NoReturn

import orjson

from .._framing.lenient_json import UNPARSEABLE, coerce_dict
from .._types.output import Json

if TYPE_CHECKING:
    from pydantic import TypeAdapter, ValidationError

# The content of a decoded string is validated before it is repaired, so each level of nested strings takes one pass.
_MAX_REPAIR_PASSES = 8
_MAX_ENCODING_LAYERS = 3
_ENVELOPE_KEYS = ("arguments", "parameters")

type _Key = str | int


class _Number:
    """A JSON number as its source text, which preserves its precision and its trailing zeros."""

    def __init__(self, text: str) -> None:
        self.text = text


_SCHEMA_TYPES: dict[type, tuple[str, ...]] = {
    type(None): ("null",),
    bool: ("boolean",),
    _Number: ("integer", "number"),
    str: ("string",),
    list: ("array",),
    dict: ("object",),
}


def validate_arguments(adapter: TypeAdapter[Json], schema: Json, arguments_json: str) -> Json:
    """Validate `arguments_json` with `adapter`, whose JSON schema is `schema`, and return the arguments by name.

    Invalid arguments are repaired and validated again, at most `_MAX_REPAIR_PASSES` (8) times. Raises the last
    ValidationError if they are still invalid.
    """
    from pydantic import ValidationError

    for _ in range(_MAX_REPAIR_PASSES):
        try:
            return adapter.validate_json(arguments_json)
        except ValidationError as error:
            repaired_json = _RepairPass(schema, error).repair_json(arguments_json)
            if repaired_json is None:
                raise
            arguments_json = repaired_json
    return adapter.validate_json(arguments_json)


class _RepairPass:
    """One traversal of the arguments, which repairs the values that `error` reports according to `schema`."""

    def __init__(self, schema: Json, error: ValidationError) -> None:
        self._schema = schema
        self._is_changed = False
        # An error's location mixes keys with the labels of union members, so it cannot be followed as a path. A value
        # is identified by its parameter, its own key and its content instead.
        self._rejected_values = {
            (details["loc"][0], key, _get_fingerprint(details["input"]))
            for details in error.errors(include_url=False, include_context=False)
            if not isinstance(details["input"], list | dict)
            for key in details["loc"]
        }

    def repair_json(self, arguments_json: str) -> str | None:
        """Return `arguments_json` with the repairs applied, or None if no repair applies."""
        original_arguments = _parse_json(arguments_json.strip() or "null")
        arguments = self._unwrap_arguments(original_arguments)
        if not isinstance(arguments, dict):
            return None
        self._is_changed = arguments is not original_arguments
        try:
            arguments = self._repair_object(arguments, [self._schema], None)
            if not self._is_changed:
                return None
            return orjson.dumps(arguments, default=lambda number: orjson.Fragment(number.text)).decode()
        except RecursionError, orjson.JSONEncodeError:  # excessive nesting, or an unpaired surrogate
            return None

    def _unwrap_arguments(self, arguments: Any) -> Any:
        """Return `arguments` without string encoding, or without an envelope such as `{"arguments": {...}}`."""
        if isinstance(arguments, dict) and len(arguments) == 1:
            ((key, content),) = arguments.items()
            if key in _ENVELOPE_KEYS and key not in self._schema["properties"]:
                return _decode_string(content)
        return {} if arguments is None else _decode_string(arguments)

    def _repair_value(self, value: Any, schemas: list[Json], parameter: str, key: _Key) -> Any:
        """Return `value`, the member `key` of a container in `parameter`, repaired to match one of `schemas`."""
        if isinstance(value, dict):
            return self._repair_object(value, _select_object_schemas(schemas, value), parameter)
        if isinstance(value, list):
            array_schemas = [schema for schema in schemas if _accepts_type(schema, value)]
            return [
                self._repair_value(item, self._list_item_schemas(array_schemas, index), parameter, index)
                for index, item in enumerate(value)
            ]
        if not self._is_invalid(value, schemas, parameter, key):
            return value
        replacement = value.text if isinstance(value, _Number) else _decode_string(value)
        if type(replacement) is type(value) or not any(_accepts_type(schema, replacement) for schema in schemas):
            return value
        self._is_changed = True
        return replacement

    def _repair_object(self, fields: Json, object_schemas: list[Json], parameter: str | None) -> Json:
        """Return `fields` repaired to match one of `object_schemas`. `parameter` is None for the root object."""
        repaired_fields = {}
        for key, value in fields.items():
            schemas = self._expand_schemas(_get_field_schema(schema, key) for schema in object_schemas)
            if (
                _is_optional_field(object_schemas, key)
                and self._is_invalid(value, schemas, parameter or key, key)
                and _decode_string(value) is None
                and not any(_accepts_type(schema, None) for schema in schemas)
            ):
                self._is_changed = True
            else:
                repaired_fields[key] = self._repair_value(value, schemas, parameter or key, key)
        return repaired_fields

    def _is_invalid(self, value: Any, schemas: list[Json], parameter: str, key: _Key) -> bool:
        """Return whether `value` is a scalar that pydantic has rejected, and that none of `schemas` accepts."""
        if isinstance(value, list | dict) or (parameter, key, _get_fingerprint(value)) not in self._rejected_values:
            return False
        return not any(_accepts_scalar(schema, value) for schema in schemas)

    def _list_item_schemas(self, array_schemas: list[Json], index: int) -> list[Json]:
        return self._expand_schemas(
            schema["prefixItems"][index] if index < len(schema.get("prefixItems", ())) else schema.get("items", True)
            for schema in array_schemas
        )

    def _expand_schemas(self, schemas: Iterable[Json | bool]) -> list[Json]:
        """Return the distinct alternatives of `schemas`, with references and unions resolved."""
        alternatives: list[Json] = []
        visited_ids = set()
        pending_schemas = list(schemas)
        while pending_schemas:
            schema = pending_schemas.pop()
            if schema is False or id(schema) in visited_ids:
                continue
            visited_ids.add(id(schema))
            if schema is True:
                alternatives.append({})
            elif "$ref" in schema:
                pending_schemas.append(self._schema.get("$defs", {}).get(schema["$ref"].rpartition("/")[2], True))
            elif members := schema.get("anyOf") or schema.get("oneOf"):
                pending_schemas += members
            else:
                alternatives.append(schema)
        return alternatives


def _get_fingerprint(value: object) -> object:
    """Return a hashable key that is equal for a scalar from `_parse_json` and for its copy in a ValidationError."""
    return value if value is None or isinstance(value, str) else _Number


def _accepts_type(schema: Json, value: object) -> bool:
    """Return whether `schema` allows the JSON type of `value`. No schema allows UNPARSEABLE."""
    type_names = _SCHEMA_TYPES.get(type(value), ())
    allowed_names = schema.get("type", type_names)
    return any(name in allowed_names for name in type_names)


def _accepts_scalar(schema: Json, value: object) -> bool:
    """Return whether `schema` accepts `value` as it is. A string is assumed to violate any `format`."""
    if isinstance(value, _Number | bool):
        return _accepts_type(schema, value)
    allowed_values = _get_allowed_values(schema)
    if allowed_values is not None:
        return value in allowed_values
    return _accepts_type(schema, value) and "format" not in schema


def _get_allowed_values(schema: Json) -> list[object] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _select_object_schemas(schemas: list[Json], fields: Json) -> list[Json]:
    """Return the object schemas in `schemas`. Of a union, omit those whose discriminator differs from `fields`."""
    object_schemas = [schema for schema in schemas if _accepts_type(schema, fields)]
    return [schema for schema in object_schemas if _matches_discriminators(schema, fields)] or object_schemas


def _matches_discriminators(schema: Json, fields: Json) -> bool:
    for key, field_schema in schema.get("properties", {}).items():
        allowed_values = _get_allowed_values(coerce_dict(field_schema))
        if allowed_values and isinstance(fields.get(key), str) and fields[key] not in allowed_values:
            return False
    return True


def _get_field_schema(object_schema: Json, key: str) -> Json | bool:
    """Return the schema of the field `key` in `object_schema`, or False if that field is forbidden or ignored."""
    field_schema: Json | bool
    if "properties" in object_schema:
        field_schema = object_schema["properties"].get(key, object_schema.get("additionalProperties", False))
    else:  # a mapping, for which pydantic uses `patternProperties` if the keys are constrained
        pattern_schemas = object_schema.get("patternProperties", {}).values()
        field_schema = next(iter(pattern_schemas), object_schema.get("additionalProperties", True))
    return field_schema if isinstance(field_schema, dict) else bool(field_schema)


def _is_optional_field(object_schemas: list[Json], key: str) -> bool:
    """Return whether one of `object_schemas` declares the field `key`, and none requires it."""
    is_declared = any(key in schema.get("properties", ()) for schema in object_schemas)
    return is_declared and not any(key in schema.get("required", ()) for schema in object_schemas)


def _decode_string(value: Any) -> Any:
    """Parse `value` as JSON while it is a string, at most `_MAX_ENCODING_LAYERS` (3) times. May return UNPARSEABLE."""
    for _ in range(_MAX_ENCODING_LAYERS):
        if isinstance(value, str):
            value = _parse_json(value)
    return value


def _parse_json(text: str) -> Any:
    """Parse `text` with each number as a `_Number`, or return UNPARSEABLE. Unescaped line breaks are accepted."""
    try:
        return _DECODER.decode(text)
    except ValueError, RecursionError:
        return UNPARSEABLE


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


_DECODER = json.JSONDecoder(parse_int=_Number, parse_float=_Number, parse_constant=_reject_constant, strict=False)
