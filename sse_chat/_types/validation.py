"""Argument validation. Each `check_*` function raises a ConfigError that names the argument and its valid values."""

import math
from collections.abc import Collection
lazy import difflib

from .exceptions import ConfigError

_NUMBER_LIMIT = 1e300  # excludes infinity, and integers that are too large to convert to a float
_INTEGER_LIMIT = 2**63


def check_number(name: str, value: object, *, maximum: float = math.inf, allow_zero: bool = True) -> None:
    """Raise ConfigError unless `value`, the value of the argument `name`, is a finite number from 0 to `maximum`.

    A bool is rejected, and 0 is rejected if `allow_zero` is False.
    """
    if isinstance(value, int | float) and not isinstance(value, bool):
        is_in_range = 0 <= value <= maximum and value < _NUMBER_LIMIT
        if is_in_range and (allow_zero or value != 0):
            return
    if maximum < math.inf:
        valid_range = f"from 0 to {maximum:g}"
    elif allow_zero:
        valid_range = "of 0 or more"
    else:
        valid_range = "above 0"
    raise ConfigError(f"{name} must be a finite number {valid_range}, not {value!r:.40}")


def check_count(name: str, value: object, *, minimum: int = 1) -> None:
    """Raise ConfigError unless `value`, the value of the argument `name`, is a 64-bit integer of at least `minimum`.

    A bool is rejected.
    """
    if not isinstance(value, int) or isinstance(value, bool) or not minimum <= value < _INTEGER_LIMIT:
        raise ConfigError(f"{name} must be an integer of {minimum} or more, not {value!r:.40}")


def check_type(name: str, value: object, expected_type: type | tuple[type, ...], description: str) -> None:
    """Raise ConfigError unless `value` is an instance of `expected_type`.

    The message states that `name` must be `description`. It includes only the type of `value`, because `value` may be a
    credential.
    """
    if not isinstance(value, expected_type):
        raise ConfigError(f"{name} must be {description}, not {type(value).__name__}")


def is_method_overridden(instance: object, base: type, method_name: str) -> bool:
    """Return whether `instance` has a different implementation of `method_name` than the class `base`."""
    bound_method = getattr(instance, method_name)
    return getattr(bound_method, "__func__", None) is not getattr(base, method_name)


def describe_unknown_name(category: str, name: object, known_names: Collection[str]) -> str:
    """Return an error message for an unknown `name`, which lists `known_names` and suggests the closest match.

    `category` is the noun for the name, such as "option". For an unknown tool, the message is sent to the model.
    """
    close_matches = difflib.get_close_matches(str(name).lower(), known_names, n=1)
    suggestion = f" (did you mean {close_matches[0]!r}?)" if close_matches else ""
    return f"unknown {category} {name!r:.60}{suggestion}; choose from: {', '.join(known_names)}"
