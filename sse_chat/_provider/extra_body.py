"""Merging of a call's `extra_body` option into the request body that a provider has built."""

from collections.abc import Mapping
from typing import Any

from .._framing.lenient_json import serialize_json
from .._types.output import Json

_ATOMIC_OBJECT_KEYS = ("type", "$ref", "properties", "anyOf")
"""Keys that identify a typed value or a JSON Schema, which must be replaced as a unit instead of merged."""


def apply_extra_body(body: Json, extra_body: Mapping[str, Any], *, is_top_level: bool = True) -> None:
    """Add or replace the fields of `extra_body` in `body`, in place. A value of None removes the field.

    A dict without any of `_ATOMIC_OBJECT_KEYS` is merged into the existing dict if `is_top_level` is True, or if
    replacing the existing dict would delete a JSON schema. Any other value replaces the existing value.
    """
    for name, value in extra_body.items():
        existing_value = body.get(name)
        if value is None:
            body.pop(name, None)
        elif (
            _is_settings_group(value)
            and isinstance(existing_value, dict)
            and (is_top_level or _contains_schema(existing_value))
        ):
            apply_extra_body(existing_value, value, is_top_level=False)
        else:
            body[name] = value


def _is_settings_group(value: object) -> bool:
    return isinstance(value, dict) and value.keys().isdisjoint(_ATOMIC_OBJECT_KEYS)


def _contains_schema(value: Json) -> bool:
    """Return whether `value` has a key that ends in "schema", at any depth and in any letter case."""
    return 'schema":' in serialize_json(value).lower()
