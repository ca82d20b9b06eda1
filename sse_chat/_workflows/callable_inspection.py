"""Inspection of a callable through the partials, bound methods and decorators that wrap it."""

import inspect
import typing
from annotationlib import Format
from collections.abc import Callable, Iterator
from functools import Placeholder, partial
from inspect import Parameter
from itertools import takewhile
from types import SimpleNamespace
from typing import Any

from .._types.output import Json
from .function_errors import check_plain_function

_KEYWORD_KINDS = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_POSITIONAL_KINDS = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class InspectedCallable:
    """A synchronous callable, with the parameters that its wrappers leave unbound.

    A bound argument, such as a user id, belongs to the application. The model must not be able to override it.

    Attributes:
        parameters: The parameters of the innermost function that no partial or method has bound.
        bound_names: The names of the parameters and keyword arguments that are bound.
    """

    def __init__(self, description: str, function: Callable[..., object]) -> None:
        """Inspect `function`.

        Raises a ConfigError whose subject is `description` if `function` is not a plain function. Raises ValueError if
        it has no signature, or if the bound arguments do not match its signature.
        """
        self._function = function
        self._wrapper_chain = list(_iter_wrapper_chain(function))
        for wrapper in self._wrapper_chain:
            check_plain_function(description, wrapper)
            if hasattr(wrapper, "__wrapped__"):
                break  # a synchronous decorator may wrap an async function
        # FORWARDREF, because a bound parameter may be annotated with a name that is imported only under TYPE_CHECKING.
        signature = inspect.signature(self._wrapper_chain[-1], annotation_format=Format.FORWARDREF)
        self.parameters = list(signature.parameters.values())
        self.bound_names: set[str] = set()
        # The leading parameters that a `Placeholder` reserves. Their arguments must be passed by position.
        self._placeholder_names: list[str] = []
        for wrapper in reversed(self._wrapper_chain):
            if isinstance(wrapper, partial):
                self._bind_arguments(wrapper.args, set(wrapper.keywords))
            elif inspect.ismethod(wrapper):
                self._bind_arguments((wrapper.__self__,), set())

    def get_name(self) -> str:
        """Return the outermost `__name__`, or "" for a callable object that has none."""
        name = next((wrapper.__name__ for wrapper in self._wrapper_chain if hasattr(wrapper, "__name__")), "")
        return "" if name == "__call__" else name

    def get_docstring(self) -> str:
        """Return the outermost docstring, ignoring the one that a partial inherits from its class.

        For a callable object, the docstring of `__call__` takes precedence over that of the class.
        """
        wrappers = [
            wrapper for wrapper in self._wrapper_chain if not isinstance(wrapper, partial) or "__doc__" in vars(wrapper)
        ]
        if len(wrappers) > 1 and _is_callable_object(wrappers[0]) and wrappers[1].__doc__:
            return inspect.getdoc(wrappers[1]) or ""
        return inspect.getdoc(wrappers[0]) or ""

    def evaluate_annotations(self) -> dict[str, Any]:
        """Return the annotation of each of `parameters` by name, evaluated in the innermost function's namespace."""
        annotations = {
            parameter.name: Any if parameter.annotation is Parameter.empty else parameter.annotation
            for parameter in self.parameters
        }
        function = self._wrapper_chain[-1]
        namespace = getattr(function, "__globals__", None) or vars(inspect.getmodule(function) or typing)
        return typing.get_type_hints(SimpleNamespace(__annotations__=annotations), namespace, include_extras=True)

    def is_named_parameter(self, parameter: Parameter) -> bool:
        """Return whether `bind_call` can pass an argument to `parameter`."""
        return parameter.kind in _KEYWORD_KINDS or parameter.name in self._placeholder_names

    def bind_call(self, arguments: Json) -> Callable[[], object]:
        """Return a function that calls the callable with `arguments`, whose keys are parameter names."""
        keyword_arguments = dict(arguments)
        positional_arguments = [keyword_arguments.pop(name) for name in self._placeholder_names]
        return partial(self._function, *positional_arguments, **keyword_arguments)

    def _bind_arguments(self, arguments: tuple[object, ...], keywords: set[str]) -> None:
        """Remove the parameters that one wrapper binds with the positional `arguments` and the names in `keywords`."""
        positional_parameters = list(takewhile(lambda parameter: parameter.kind in _POSITIONAL_KINDS, self.parameters))
        for parameter, argument in zip(positional_parameters, arguments, strict=False):
            if argument is not Placeholder:
                self.bound_names.add(parameter.name)
            elif parameter.name not in self._placeholder_names:
                self._placeholder_names.append(parameter.name)
        if extra_arguments := arguments[len(positional_parameters) :]:
            variadic_names = [
                parameter.name for parameter in self.parameters if parameter.kind is Parameter.VAR_POSITIONAL
            ]
            if not variadic_names or any(argument is Placeholder for argument in extra_arguments):
                raise ValueError("it is bound to more positional arguments than it has parameters")
            self.bound_names.update(variadic_names)
        if not keywords.isdisjoint(self._placeholder_names):
            raise ValueError("a parameter has both a Placeholder and a keyword argument")
        self.bound_names |= keywords
        self.parameters = [parameter for parameter in self.parameters if parameter.name not in self.bound_names]
        self._placeholder_names = [name for name in self._placeholder_names if name not in self.bound_names]


def _iter_wrapper_chain(function: Any) -> Iterator[Any]:
    """Yield `function`, and then each callable that it wraps as a partial, a method, a decorator or an object."""
    yield function
    if isinstance(function, partial):
        yield from _iter_wrapper_chain(function.func)
    elif inspect.ismethod(function):
        yield from _iter_wrapper_chain(function.__func__)
    elif _is_callable_object(function):
        yield from _iter_wrapper_chain(function.__call__)
    elif hasattr(function, "__wrapped__") and not hasattr(function, "__signature__"):
        yield from _iter_wrapper_chain(function.__wrapped__)


def _is_callable_object(function: Any) -> bool:
    """Return whether `function` is an instance whose signature is that of a `__call__` method written in Python."""
    if isinstance(function, type) or hasattr(function, "__wrapped__") or hasattr(function, "__signature__"):
        return False
    return callable(function) and inspect.isfunction(type(function).__call__)
