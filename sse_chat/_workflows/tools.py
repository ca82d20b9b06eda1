"""`FunctionTool`, which offers a type-annotated Python function to a model."""

import copy
import inspect
import re
from collections.abc import Callable
from functools import partial
from inspect import Parameter

from .._types.exceptions import ConfigError
from .._types.typed_format import describe_validation_errors, require_pydantic
from .._types.validation import check_type
from .approval_rule import build_approval_rule
from .argument_repair import validate_arguments
from .callable_inspection import InspectedCallable
from .tool_base import BaseTool, BoundTool, ToolError
from .tool_declaration import get_adapter_and_declaration

_TOOL_NAME_PATTERN = re.compile("[A-Za-z_][A-Za-z0-9_-]{0,63}")


class FunctionTool(BaseTool):
    """A Python function that a model can call. Requires the extra `sse-chat[pydantic]`.

    Args:
        function: A synchronous callable. Its signature defines the parameters, and its docstring describes them.
            Arguments that a `functools.partial` has bound are hidden from the model.
        name: The name by which the model calls the tool. Default: the name of `function`. A lambda and a callable
            object have none.
        description: The description of the tool. Default: the docstring, without the entries of the parameters.
        requires_approval: Whether a call must be approved before it runs, or a function that decides this from the
            validated arguments, including defaults. That function declares any of the tool's parameters, or
            `**kwargs`, or a single parameter named `arguments` or `args`, which receives a dict. Any result other
            than False requires approval. Default: False.

    Attributes:
        name: The name of the tool.
        schema: The tool's entry for the `tools` option, in OpenAI's format.

    Raises:
        ConfigError: An argument is invalid, or the parameters of `function` have no JSON schema.
    """

    def __init__(
        self,
        function: Callable[..., object],
        name: str | None = None,
        description: str | None = None,
        requires_approval: bool | Callable[..., bool] = False,
    ) -> None:
        require_pydantic("a function as a tool")
        check_type("name", name, (str, type(None)), "a string or None")
        check_type("description", description, (str, type(None)), "a string or None")
        try:
            self._function = InspectedCallable("a tool", function)
        except ValueError as error:
            raise ConfigError(f"cannot inspect the signature of a tool: {error}") from None
        self.name = self._function.get_name() if name is None else name
        _check_tool_name(self.name)
        signature = _build_signature(self._function, self.name)
        self._adapter, declaration = get_adapter_and_declaration(self.name, self._function.get_docstring(), signature)
        self._parameters_schema = declaration["function"]["parameters"]
        self.schema = copy.deepcopy(declaration)
        if description:
            self.schema["function"]["description"] = description
        elif description is not None:  # Bedrock rejects an empty description
            self.schema["function"].pop("description", None)
        self._approval_rule = build_approval_rule(requires_approval, self.name, signature.parameters)

    def bind_arguments(self, arguments_json: str) -> BoundTool:
        """Validate the JSON text `arguments_json`, without running the function or `requires_approval`.

        Args:
            arguments_json: The `arguments` of a `ToolCall`.

        Returns:
            The tool with those arguments.

        Raises:
            ToolError: `arguments_json` does not match the function's signature.
        """
        from pydantic import ValidationError

        try:
            arguments = validate_arguments(self._adapter, self._parameters_schema, arguments_json)
        except ValidationError as error:
            raise ToolError(
                f"{self.name} was not run, since its arguments are wrong: {describe_validation_errors(error)}"
            ) from None
        return BoundTool(self._function.bind_call(arguments), partial(self._approval_rule, arguments))


def _check_tool_name(name: str) -> None:
    if not _TOOL_NAME_PATTERN.fullmatch(name):
        raise ConfigError(
            f"a tool's name must consist of 1 to 64 ASCII letters, digits and underscores, not {name!r:.100}; "
            "set it with FunctionTool(function, name=...)"
        )


def _build_signature(function: InspectedCallable, tool_name: str) -> inspect.Signature:
    """Return a Signature with the unbound parameters of `function`, as keyword-only and with evaluated annotations.

    Raises a ConfigError that names `tool_name` if an annotation cannot be evaluated, or if a parameter is variadic or
    positional-only.
    """
    try:
        type_hints = function.evaluate_annotations()
    except (NameError, AttributeError, SyntaxError, TypeError, ValueError) as error:
        raise ConfigError(f"cannot inspect the signature of the tool {tool_name}: {error}") from None
    if not all(map(function.is_named_parameter, function.parameters)):
        raise ConfigError(f"the tool {tool_name} must not have *args, **kwargs or positional-only parameters")
    keyword_parameters = [
        parameter.replace(kind=Parameter.KEYWORD_ONLY, annotation=type_hints[parameter.name])
        for parameter in function.parameters
    ]
    return inspect.Signature(keyword_parameters)
