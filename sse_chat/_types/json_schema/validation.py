"""Validation of model output with `jsonschema`, limited to `_MAX_CPU_SECONDS` (5 s) of CPU time.

The keywords that `jsonschema` evaluates in exponential or quadratic time are replaced or limited here.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import orjson
lazy import jsonschema
lazy import referencing
lazy from referencing.exceptions import Unresolvable

from ..output import Json
from .loading import InvalidSchemaError, load_schema
from .pattern_search import search_pattern
from .tree import list_subschemas

_MAX_CPU_SECONDS = 5.0
_MAX_KEYWORD_DEPTH = 200  # each level takes three stack frames
_MAX_UNEVALUATED_SIZE = 10_000  # `unevaluatedItems` and `unevaluatedProperties` take quadratic time
_MULTIPLE_RELATIVE_TOLERANCE = 1e-14
_INTEGER_LIMIT = 2**63  # `orjson` serializes only 64-bit integers

type _Errors = Iterable[jsonschema.ValidationError]
type _KeywordFunction = Callable[[Any, Any, Any, Json], _Errors | None]


class _LimitExceededError(Exception):
    """Validation exceeded a limit on CPU time, nesting depth or size."""


class _ValidationState:
    """The nesting depth, `$ref` result cache and CPU deadline of one validation."""

    def __init__(self, *, can_cache_references: bool) -> None:
        self.depth = 0
        self.can_cache_references = can_cache_references
        self.reference_errors: dict[tuple[int, int], jsonschema.ValidationError | None] = {}
        self._cpu_deadline = time.thread_time() + _MAX_CPU_SECONDS
        self._next_check_time = time.monotonic() + _MAX_CPU_SECONDS

    def check_deadline(self) -> None:
        """Raise _LimitExceededError if validation has used `_MAX_CPU_SECONDS` (5) seconds of CPU time."""
        if time.monotonic() < self._next_check_time:  # cheaper than `thread_time`, which is a system call
            return
        remaining_seconds = self._cpu_deadline - time.thread_time()
        if remaining_seconds <= 0:
            raise _LimitExceededError(f"validation exceeded the limit of {_MAX_CPU_SECONDS:g} s of CPU time")
        self._next_check_time = time.monotonic() + remaining_seconds


_current_state: ContextVar[_ValidationState] = ContextVar("sse_chat_schema_validation")


def find_schema_violation(value: Any, schema: Json) -> str | None:
    """Validate `value` against `schema`, and return a description of the first violation, or None if `value` is valid.

    If validation exceeds a limit on CPU time, nesting depth or size, the description states that limit.

    The description is sent to the model. Raises InvalidSchemaError if `schema` is invalid.
    """
    dialect, schema = load_schema(schema)
    subschemas = list_subschemas(schema)
    has_dynamic_scope = any("$dynamicRef" in subschema or "$recursiveRef" in subschema for subschema in subschemas)
    validator_class = _build_validator_class(dialect)
    try:
        with _current_state.set(_ValidationState(can_cache_references=not has_dynamic_scope)):
            _expand_pattern_properties(subschemas, value)
            validator = validator_class(schema, registry=referencing.Registry())
            error = next(validator.iter_errors(value), None)
    except RecursionError, orjson.JSONEncodeError:
        return "the value is nested too deeply to be validated"
    except Unresolvable as reference_error:
        cause = "points into patternProperties; move its target to $defs"
        raise InvalidSchemaError(f"$ref {reference_error.ref!r:.200} {cause}") from None
    except _LimitExceededError as limit_error:
        return str(limit_error)
    return None if error is None else _describe_violation(error)


def _describe_violation(error: jsonschema.ValidationError) -> str:
    path = "".join(f"[{key}]" if isinstance(key, int) else f".{key:.50}" for key in error.path)
    if error.validator is None:
        return f"${path} has a value that the schema does not allow"
    return f"${path} breaks {error.validator}: {orjson.dumps(error.validator_value).decode():.200}"


@cache
def _build_validator_class(dialect: Any) -> Any:
    """Return an extension of the validator class `dialect` that limits the CPU time and depth of every keyword."""
    functions = dialect.VALIDATORS | {
        "$ref": partial(_validate_reference, dialect.VALIDATORS["$ref"]),
        "multipleOf": _validate_multiple,
        "pattern": _validate_pattern,
        "properties": _validate_properties,
        "uniqueItems": _validate_unique_items,
    }
    for keyword in functions.keys() & {"unevaluatedItems", "unevaluatedProperties"}:
        functions[keyword] = partial(_validate_unevaluated, functions[keyword])
    guarded_functions = {keyword: partial(_evaluate_keyword, function) for keyword, function in functions.items()}
    return jsonschema.validators.extend(dialect, guarded_functions)  # type: ignore[no-untyped-call]


def _evaluate_keyword(function: _KeywordFunction, validator: Any, argument: Any, value: Any, schema: Json) -> _Errors:
    """Call `function`, which implements one schema keyword, and return a tuple with its first error, if any.

    `function` receives `validator`, the keyword's value `argument`, the instance `value` and the enclosing `schema`.

    A `value` of None is valid if `schema` sets `nullable`, as in OpenAPI and Gemini. Raises _LimitExceededError if
    validation exceeds `_MAX_CPU_SECONDS` (5) or `_MAX_KEYWORD_DEPTH` (200).
    """
    if value is None and schema.get("nullable") is True:
        return ()
    state = _current_state.get()
    state.check_deadline()
    if state.depth >= _MAX_KEYWORD_DEPTH:
        raise _LimitExceededError(f"validation exceeded the limit of {_MAX_KEYWORD_DEPTH} nested schema keywords")
    state.depth += 1
    error = next(iter(function(validator, argument, value, schema) or ()), None)
    state.depth -= 1
    return () if error is None else (error,)


def _validate_reference(
    function: _KeywordFunction, validator: Any, reference: str, value: Any, schema: Json
) -> _Errors:
    """Validate `value` against the target of the `$ref` URI `reference`, and return at most one error.

    `function` is the `$ref` implementation of `jsonschema`, which resolves `reference` with `validator`.

    The result is cached per `value` and `schema`, because a recursive `anyOf` would otherwise take exponential time.
    """
    state = _current_state.get()
    key = (id(value), id(schema))
    if key not in state.reference_errors or not state.can_cache_references:
        state.reference_errors[key] = next(iter(function(validator, reference, value, schema) or ()), None)
    error = state.reference_errors[key]
    if error is None:
        return ()
    # Return a copy, because `jsonschema` prepends to `path` while an error propagates.
    details: Json = {"path": error.path, "validator": error.validator, "validator_value": error.validator_value}
    return (jsonschema.ValidationError(error.message, **details),)


def _validate_unevaluated(
    function: _KeywordFunction, validator: Any, subschema: Any, value: Any, schema: Json
) -> _Errors | None:
    """Check the size of `value`, and then return the errors that `function` reports for it.

    `function` is the `jsonschema` implementation of an `unevaluated*` keyword. It uses `validator` to validate the
    unevaluated members of `value` against `subschema`.

    Raises _LimitExceededError if `value` has more than `_MAX_UNEVALUATED_SIZE` (10,000) members, and `schema` has the
    keyword for its type: `unevaluatedItems` or `unevaluatedProperties`.
    """
    if isinstance(value, dict | list) and len(value) > _MAX_UNEVALUATED_SIZE:
        keyword = "unevaluatedProperties" if isinstance(value, dict) else "unevaluatedItems"
        if keyword in schema:
            raise _LimitExceededError(f"{len(value)} members exceed the limit of {_MAX_UNEVALUATED_SIZE} for {keyword}")
    return function(validator, subschema, value, schema)


def _validate_multiple(validator: Any, divisor: float, value: Any, schema: Json) -> _Errors:
    """Yield an error if `value` is a number that is not a multiple of `divisor` (the `multipleOf` keyword).

    For a float `divisor`, a rounding error within `_MULTIPLE_RELATIVE_TOLERANCE` is accepted, so that 0.3 is a multiple
    of 0.1. `validator` checks the JSON type of `value`. `schema` is unused.
    """
    if not validator.is_type(value, "number"):
        return
    if isinstance(divisor, int):
        is_multiple = value % divisor == 0
    else:
        is_multiple = abs(math.remainder(value, divisor)) <= abs(value) * _MULTIPLE_RELATIVE_TOLERANCE
    if not is_multiple:
        yield jsonschema.ValidationError("the number is not a multiple of the divisor")


def _validate_pattern(validator: Any, pattern: str, value: Any, schema: Json) -> _Errors:
    if isinstance(value, str) and not search_pattern(pattern, value, _current_state.get().check_deadline):
        yield jsonschema.ValidationError("the string does not match the pattern")


def _validate_properties(validator: Any, properties: Json, value: Any, schema: Json) -> _Errors:
    """Use `validator` to validate each member of `value` against its subschema in `properties`, and yield the errors.

    The loop iterates over `value`, because `_expand_pattern_properties` can make `properties` as large as the response.
    `schema` is unused.
    """
    if isinstance(value, dict):
        for name, member in value.items():
            if name in properties:
                yield from validator.descend(member, properties[name], path=name)


def _validate_unique_items(validator: Any, is_required: bool, value: Any, schema: Json) -> _Errors:
    """Yield an error if `is_required` is true and the list `value` has duplicates (the `uniqueItems` keyword).

    The serialized items are hashed, so the check takes linear time. `validator` and `schema` are unused.
    """
    if is_required and isinstance(value, list):
        distinct_items = {orjson.dumps(_normalize_numbers(item), option=orjson.OPT_SORT_KEYS) for item in value}
        if len(distinct_items) < len(value):
            yield jsonschema.ValidationError("the array has duplicate items")


def _normalize_numbers(value: Any) -> Any:
    """Return a copy of `value` in which equal numbers, such as 1 and 1.0, serialize identically."""
    if isinstance(value, dict):
        return {name: _normalize_numbers(member) for name, member in value.items()}
    if isinstance(value, list):
        return [_normalize_numbers(item) for item in value]
    if isinstance(value, float) and value.is_integer() and abs(value) < _INTEGER_LIMIT:
        return int(value)
    return value


def _expand_pattern_properties(subschemas: list[Json], value: Any) -> None:
    """Replace each `patternProperties` keyword in `subschemas` with equivalent `properties` entries, in place.

    An entry is added for each property name in `value`, at any depth, that matches a pattern.

    Overriding the keyword is insufficient: `additionalProperties` and `unevaluatedProperties` also pass its patterns to
    `re`.
    """
    subschemas = [subschema for subschema in subschemas if isinstance(subschema.get("patternProperties"), dict)]
    names = set(_iter_property_names(value)) if subschemas else set()
    check_deadline = _current_state.get().check_deadline
    for subschema in subschemas:
        for pattern, property_schema in subschema.pop("patternProperties").items():
            matching_names = [name for name in names if search_pattern(pattern, name, check_deadline)]
            subschema["properties"] = dict.fromkeys(matching_names, True) | subschema.get("properties", {})
            subschema.setdefault("allOf", []).append({"properties": dict.fromkeys(matching_names, property_schema)})


def _iter_property_names(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        member = pending.pop()
        if isinstance(member, dict):
            yield from member
            pending += member.values()
        elif isinstance(member, list):
            pending += member
