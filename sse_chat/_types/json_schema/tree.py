"""Traversal of a JSON schema."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from ..output import Json

DEFINITION_KEYWORDS = ("$defs", "definitions")
_MAP_KEYWORDS = (*DEFINITION_KEYWORDS, "properties", "patternProperties", "dependentSchemas", "dependencies")
_DATA_KEYWORDS = ("const", "enum", "default", "example", "examples", "dependentRequired", "discriminator")


def iter_child_schemas(schema: Json, *, include_definitions: bool = True) -> Iterator[Json]:
    """Yield the direct subschemas of `schema`.

    Subschemas in `DEFINITION_KEYWORDS` are omitted if `include_definitions` is False.

    The values of unknown keywords are included, because a `$ref` may point into one.
    """
    for keyword, value in schema.items():
        if keyword in _DATA_KEYWORDS or (keyword in DEFINITION_KEYWORDS and not include_definitions):
            continue
        if keyword in _MAP_KEYWORDS and isinstance(value, dict):
            children = list(value.values())
        else:
            children = value if isinstance(value, list) else [value]
        yield from (child for child in children if isinstance(child, dict))


def list_subschemas(schema: Json, *, include_definitions: bool = True) -> list[Json]:
    """Return `schema` and all its subschemas in breadth-first order, without following references.

    Subschemas in `DEFINITION_KEYWORDS` are omitted if `include_definitions` is False.
    """
    subschemas = [schema]
    for subschema in subschemas:
        subschemas.extend(iter_child_schemas(subschema, include_definitions=include_definitions))
    return subschemas


def resolve_reference(schema: Json, root: Json) -> Json | None:
    """Return the target of `schema["$ref"]`, or None unless it is a JSON pointer to an object in `root`."""
    document, *segments = unquote(str(schema.get("$ref"))).split("/")
    target: Any = root if document == "#" else None
    for segment in segments:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        key = segment.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else None
