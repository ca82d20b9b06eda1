"""Conversion of a tool's return value to content parts or JSON data, with a hook for third-party types."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from enum import Enum
from itertools import chain
from types import GeneratorType, SimpleNamespace
from typing import Any, NamedTuple
lazy from decimal import Decimal

lazy import pydantic_core

from .._framing.lenient_json import replace_unpaired_surrogates, serialize_json
from .._types.exceptions import ConfigError
from .._types.output import Json
from .optional_types import is_named_instance
from .result_parts import build_part, describe_part, is_attachment, is_content_item

type ValueConverter = Callable[[Any], object | None]

_MAX_VALUE_COUNT = 500_000
_MAX_CHARACTER_COUNT = 32_000_000
_MAX_DEPTH = 100
_MAX_PART_COUNT = 1000
_JSON_INTEGER_RANGE = range(-(2**63), 2**64)
_NUMPY_TIME_KINDS = ("m", "M")  # `dtype.kind` of timedelta64 and of datetime64

_value_converters: list[ValueConverter] = []


class ToolResultError(Exception):
    """The error raised if a tool's result is not JSON-serializable, has an invalid attachment, or exceeds a limit.

    The message is logged and sent to the model, so it contains no part of the value except a file name.
    """


class ToolContent(NamedTuple):
    """A tool result that contains images or files."""

    parts: list[Json]
    """The normalized and validated content parts of the tool message."""
    text: str
    """The text parts and a label for each attachment, without base64 data, for `ToolOutput`."""


def register_value_converter(converter: ValueConverter) -> None:
    """Register `converter` for third-party values in tool results.

    `converter(value)` returns None if it does not support `value`. Otherwise it returns a replacement, which is
    converted recursively: for example a dict for a record, or an iterator for a collection. Converters are called in
    registration order, for each value that is not a JSON type, an enum, a mapping, bytes or a Pydantic model.
    """
    _value_converters.append(converter)


def convert_tool_result(value: object) -> Any:
    """Return `value` as a `ToolContent` if `find_tool_content` recognizes it, and otherwise as JSON data.

    Raises ToolResultError if `value` is not JSON-serializable, has an invalid attachment, or exceeds
    `_MAX_VALUE_COUNT`, `_MAX_CHARACTER_COUNT` or `_MAX_DEPTH`. Raises TypeError if `value` is a coroutine.

    Generators and queries are evaluated here. Their exceptions propagate as if the tool had raised them.
    """
    if inspect.iscoroutine(value):
        value.close()
        raise TypeError("the tool returned a coroutine, which is never awaited; a decorated tool must not be async")
    if type(value) is str:
        return value
    if isinstance(value, GeneratorType | map):
        value = _collect_content_items(value)
    if content := find_tool_content(value):
        return content
    data = _ResultConverter().convert_value(value, 0)
    return find_tool_content(data) or data  # a dataclass or a Pydantic model may have the form of a part


def find_tool_content(value: object) -> ToolContent | None:
    """Return `value` as a `ToolContent` if it is an attachment, or a list of attachments and text. Else return None.

    A `ToolContent` is returned unchanged. Paths inside parts are read here. Raises ToolResultError if an attachment is
    invalid, or if `value` exceeds `_MAX_PART_COUNT` (1,000) or, including base64 data, `_MAX_CHARACTER_COUNT`.
    """
    if isinstance(value, ToolContent):
        return value
    items = value if isinstance(value, list | tuple) else [value]
    if not (all(map(is_content_item, items)) and any(map(is_attachment, items))):
        return None
    if len(items) > _MAX_PART_COUNT:
        raise ToolResultError(f"it exceeds the limit of {_MAX_PART_COUNT} content parts")
    parts = []
    character_count = 0
    for item in items:
        try:
            part = build_part(item)
        except ConfigError as error:
            raise ToolResultError(f"it has an invalid attachment: {error}") from None
        character_count += len(serialize_json(part))
        _check_character_count(character_count)
        if part.get("text") != "":
            parts.append(part)
    return ToolContent(parts, "\n".join(map(describe_part, parts)))


def _collect_content_items(iterator: Iterator[object]) -> Iterable[object]:
    """Return the items of `iterator` as a list if they may be content parts, and otherwise as an iterator."""
    items = []
    character_count = 0
    for item in iterator:
        items.append(item)
        if len(items) > _MAX_PART_COUNT or not is_content_item(item):
            return chain(items, iterator)
        character_count += len(item) if isinstance(item, str | bytes) else len(str(item))
        _check_character_count(character_count)
    return items


class _ResultConverter:
    """A recursive converter for one tool result.

    Enforces `_MAX_VALUE_COUNT` (500,000), `_MAX_CHARACTER_COUNT` (32,000,000) and `_MAX_DEPTH` (100).
    """

    def __init__(self) -> None:
        self._value_count = 0
        self._character_count = 0

    def convert_value(self, value: Any, depth: int) -> Any:
        self._value_count += 1
        _check_value_count(self._value_count)
        if depth > _MAX_DEPTH:
            raise ToolResultError(f"it is circular, or nested more than {_MAX_DEPTH} levels deep")
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, Enum):
            return self.convert_value(value.value, depth + 1)
        if isinstance(value, str):
            return self._convert_string(value)
        if isinstance(value, int):
            return int(value) if int(value) in _JSON_INTEGER_RANGE else self._convert_string(str(Decimal(value)))
        if isinstance(value, float):
            return str(Decimal(value)) if math.isinf(value) else float(value)
        if isinstance(value, Mapping):
            return self._convert_mapping(value, depth)
        if type(value) in (list, tuple):
            return self._convert_items(value, depth)
        return self._convert_object(value, depth)

    def _convert_string(self, text: str) -> str:
        self._character_count += len(text)
        _check_character_count(self._character_count)
        return replace_unpaired_surrogates(str.__str__(text))

    def _convert_items(self, items: Iterable[Any], depth: int) -> list[Any]:
        return [self.convert_value(item, depth + 1) for item in items]

    def _convert_mapping(self, mapping: Mapping[Any, Any], depth: int) -> Json:
        json_object: Json = {}
        for key, value in mapping.items():
            converted_key = self.convert_value(key, depth + 1)
            json_key = converted_key if isinstance(converted_key, str) else serialize_json(converted_key)
            if json_key in json_object:
                raise ToolResultError("two keys of one mapping have the same JSON form")
            json_object[json_key] = self.convert_value(value, depth + 1)
        return json_object

    def _convert_object(self, value: Any, depth: int) -> Any:
        replacement: Any
        if isinstance(value, bytes | bytearray | memoryview):
            replacement = _decode_bytes(bytes(value))
        elif hasattr(type(value), "__pydantic_serializer__"):  # the model's serializers may exclude or mask fields
            replacement = self._serialize_with_pydantic(value, depth)
        elif (replacement := _apply_value_converters(value)) is not None:
            if isinstance(replacement, Iterator):  # a collection counts as one value and one level, as a list does
                return self._convert_items(replacement, depth)
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            replacement = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        elif isinstance(value, SimpleNamespace):
            replacement = vars(value)
        elif is_named_instance(value, "numpy.ndarray", "numpy.generic"):
            replacement = _convert_numpy_value(value)
        elif isinstance(value, Sequence | Set | ValuesView | Iterator):
            # Other iterables are excluded: a pandas DataFrame, for example, yields only its column names.
            return self._convert_items(value, depth)
        else:
            replacement = _serialize_scalar(value)
        return self.convert_value(replacement, depth + 1)

    def _serialize_with_pydantic(self, model: object, depth: int) -> Any:
        try:
            return pydantic_core.to_jsonable_python(model, fallback=lambda value: self.convert_value(value, depth + 1))
        except ValueError, TypeError:
            raise ToolResultError(f"pydantic cannot serialize the {type(model).__name__} in it") from None


def _apply_value_converters(value: object) -> object | None:
    """Return the replacement from the first registered converter that supports `value`, or None."""
    for converter in _value_converters:
        replacement = converter(value)
        if replacement is not None:
            return replacement
    return None


def _check_value_count(value_count: int) -> None:
    if value_count > _MAX_VALUE_COUNT:
        raise ToolResultError(f"it exceeds the limit of {_MAX_VALUE_COUNT} values")


def _check_character_count(character_count: int) -> None:
    if character_count > _MAX_CHARACTER_COUNT:
        raise ToolResultError(f"it exceeds the limit of {_MAX_CHARACTER_COUNT} characters")


def _convert_numpy_value(value: Any) -> Any:
    _check_value_count(value.size)
    if value.dtype.kind in _NUMPY_TIME_KINDS:
        value = value.astype(str)  # `tolist` may otherwise return a date as an integer
    return value.tolist()


def _decode_bytes(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise ToolResultError("it contains bytes that are not UTF-8") from None


def _serialize_scalar(value: object) -> Any:
    """Return `value`, such as a date, a Decimal, a UUID or a path, as JSON data.

    Raises ToolResultError if pydantic cannot serialize `value`.
    """
    try:
        return pydantic_core.to_jsonable_python(value)
    except ValueError, TypeError:
        raise ToolResultError(f"the type {type(value).__name__} has no JSON form") from None
