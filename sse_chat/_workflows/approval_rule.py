"""The `requires_approval` argument of a `FunctionTool`."""

import inspect
from collections.abc import Callable, Collection
from inspect import Parameter

from .._concurrency.log import log
from .._types.exceptions import ConfigError
from .._types.output import Json
from .callable_inspection import InspectedCallable

_ARGUMENT_DICT_NAMES = ("arguments", "args")

type ApprovalRule = Callable[[Json], bool]
"""A function that returns whether a call with the given validated arguments requires approval."""


def build_approval_rule(requires_approval: object, tool_name: str, parameter_names: Collection[str]) -> ApprovalRule:
    """Convert `requires_approval`, a bool or a predicate, to a rule for the tool `tool_name`.

    Raises ConfigError if `requires_approval` is neither, is async, or has a parameter that is not in `parameter_names`.
    """
    if isinstance(requires_approval, bool):
        return lambda arguments: requires_approval
    description = f"requires_approval of the tool {tool_name}"
    if not callable(requires_approval):
        raise ConfigError(f"{description} must be a bool or a function, not {type(requires_approval).__name__}")
    call_predicate = _adapt_predicate(requires_approval, description, parameter_names)

    def evaluate_rule(arguments: Json) -> bool:
        result = call_predicate(arguments)
        if isinstance(result, bool):
            return result
        if inspect.iscoroutine(result):
            result.close()
        log.warning("%s returned %s instead of a bool, so approval is required", description, type(result).__name__)
        return True

    return evaluate_rule


def _adapt_predicate(
    predicate: Callable[..., object], description: str, parameter_names: Collection[str]
) -> Callable[[Json], object]:
    """Return a function that takes the dict of a call's arguments, and passes `predicate` those that it declares."""
    try:
        inspected = InspectedCallable(description, predicate)
    except ValueError as error:
        raise ConfigError(f"cannot inspect the signature of {description}: {error}") from None

    match inspected.parameters:
        case [Parameter(name=name, kind=kind)] if name in _ARGUMENT_DICT_NAMES and name not in parameter_names:
            if kind is Parameter.KEYWORD_ONLY:
                return lambda arguments: predicate(**{name: dict(arguments)})
            if kind in (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD):
                return lambda arguments: predicate(dict(arguments))

    passed_names: set[str] = set()
    for parameter in inspected.parameters:
        if parameter.kind is Parameter.VAR_KEYWORD:
            passed_names |= set(parameter_names) - inspected.bound_names
        elif parameter.name in parameter_names and inspected.is_named_parameter(parameter):
            passed_names.add(parameter.name)
        else:
            raise ConfigError(
                f"{description} cannot receive its parameter {parameter.name!r}; declare any of the tool's parameters "
                f"({', '.join(parameter_names) or 'none'}) as keyword parameters, **kwargs, or only `arguments`"
            )
    return lambda arguments: inspected.bind_call(
        {name: arguments[name] for name in arguments if name in passed_names}
    )()
