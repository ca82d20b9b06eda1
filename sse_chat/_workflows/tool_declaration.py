"""Conversion of a signature and a docstring to a tool declaration and an argument validator."""

import inspect
import re
from functools import lru_cache
from inspect import Parameter
from typing import Any

from .._types.output import Json
from .._types.typed_format import build_adapter_and_schema

# Matches the docstring entry of the parameter `{name}`, including its indented continuation lines.
_PARAMETER_ENTRY_TEMPLATE = (
    r"^(?P<indent> *)"
    r"(?::param (?:\S+ )?{name}"  # Sphinx style, with an optional type
    r"|(?<= ){name}(?: \(.*?\))?)"  # Google style, with an optional type
    r":\s+(?P<description>.+(?:\n(?P=indent) +\S.*)*)\n?"
)
_EMPTY_PARAMETER_SECTION_PATTERN = re.compile(r"^(Args|Arguments|Parameters):\n*(?=\Z|^\S)", re.MULTILINE)
_RESULT_SECTION_PATTERN = re.compile(r"^(Returns|Raises|Yields):|\Z", re.MULTILINE)
_CACHEABLE_DEFAULT_TYPES = (type(None), bool, int, float, str)
_DECLARATION_CACHE_SIZE = 1024


def get_adapter_and_declaration(tool_name: str, docstring: str, signature: inspect.Signature) -> tuple[Any, Json]:
    """Return a TypeAdapter for `signature`, and a declaration built from `tool_name` and `docstring`.

    Both may be shared with other tools, so the caller must not modify them.
    """
    defaults = [
        parameter.default for parameter in signature.parameters.values() if parameter.default is not Parameter.empty
    ]
    # The cache compares defaults by equality. Equal objects, such as two instances of one database row, are not
    # interchangeable, so only primitive defaults may be cached.
    if all(type(default) in _CACHEABLE_DEFAULT_TYPES for default in defaults) and _is_hashable(signature):
        return _get_cached_adapter_and_declaration(tool_name, docstring, signature, *defaults)
    return _build_adapter_and_declaration(tool_name, docstring, signature)


def _is_hashable(signature: inspect.Signature) -> bool:
    try:
        hash(signature)
    except TypeError:  # the metadata of an `Annotated` type may be unhashable
        return False
    return True


@lru_cache(_DECLARATION_CACHE_SIZE, typed=True)
def _get_cached_adapter_and_declaration(
    tool_name: str, docstring: str, signature: inspect.Signature, *defaults: object
) -> tuple[Any, Json]:
    """Call `_build_adapter_and_declaration` with `tool_name`, `docstring` and `signature`, and cache the result.

    The cache key omits the function object, because tools are often closures that are created for each request.
    `defaults` is used only in the cache key: with `typed=True`, it distinguishes equal values such as 1, 1.0 and True.
    """
    return _build_adapter_and_declaration(tool_name, docstring, signature)


def _build_adapter_and_declaration(tool_name: str, docstring: str, signature: inspect.Signature) -> tuple[Any, Json]:
    """Return a TypeAdapter for `signature`, and a declaration built from `tool_name` and `docstring`.

    The pydantic TypeAdapter validates JSON arguments into a dict.
    """

    def collect_arguments(**arguments: object) -> Json:
        return arguments

    collect_arguments.__annotations__ = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    collect_arguments.__signature__ = signature  # type: ignore[attr-defined]
    adapter, schema = build_adapter_and_schema(collect_arguments, f"the parameters of the tool {tool_name}")

    # Move the description of each parameter from the docstring into the schema.
    for parameter_name, parameter_schema in schema["properties"].items():
        parameter_schema.pop("title", None)
        if entry := _find_parameter_entry(docstring, parameter_name):
            parameter_schema.setdefault("description", " ".join(entry["description"].split()))
            docstring = docstring[: entry.start()] + docstring[entry.end() :]

    function_declaration: Json = {"name": tool_name}
    description = _EMPTY_PARAMETER_SECTION_PATTERN.sub("", docstring).strip()
    if description:
        function_declaration["description"] = description
    function_declaration["parameters"] = schema
    return adapter, {"type": "function", "function": function_declaration}


def _find_parameter_entry(docstring: str, parameter_name: str) -> re.Match[str] | None:
    """Return the `re.Match` for the entry in `docstring` that describes `parameter_name`, or None if there is none.

    Only the text before the first `Returns:`, `Raises:` or `Yields:` section is searched.
    """
    searched_text = _RESULT_SECTION_PATTERN.split(docstring)[0]
    pattern = _PARAMETER_ENTRY_TEMPLATE.format(name=re.escape(parameter_name))
    return re.search(pattern, searched_text, re.MULTILINE)
