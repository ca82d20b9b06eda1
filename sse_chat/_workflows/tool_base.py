"""The interfaces through which `ToolLoop` uses a tool, and a collection of tools."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._concurrency.cancellation import CancellationToken
from .._types.output import Json


class ToolError(Exception):
    """An exception that a tool raises to report a failure to the model.

    `ToolLoop` sends the exception's message to the model as an error result, and continues with the next turn.
    """


class BoundTool(NamedTuple):
    """A tool together with the validated arguments of one call."""

    execute: Callable[[], object]
    """Runs the tool, and returns its result. `get_tool_context()` is available while it runs."""
    requires_approval: Callable[[], bool]
    """Returns whether the call must wait for an approval. May run application code."""


class BaseTool(ABC):
    """A tool that `ToolLoop` can offer to a model and execute.

    Attributes:
        name: The name by which the model calls the tool.
        schema: The tool's entry for the `tools` option, in OpenAI's format.
    """

    name: str
    schema: Json

    @abstractmethod
    def bind_arguments(self, arguments_json: str) -> BoundTool:
        """Validate the JSON text `arguments_json`, without running the tool.

        Args:
            arguments_json: The `arguments` of a `ToolCall`.

        Returns:
            The tool with those arguments.

        Raises:
            ToolError: The arguments are invalid.
        """


class Toolset(ABC):
    """A collection of tools that is known only at run time, such as the tools of a server."""

    @abstractmethod
    def list_tools(self, cancellation: CancellationToken) -> Sequence[BaseTool]:
        """Return the current tools. `ToolLoop` calls this at the start of each call, on the workflow's thread.

        Args:
            cancellation: A token that must end any wait when it is triggered.

        Returns:
            The tools.

        Raises:
            ChatError: The tools are unavailable.
        """
