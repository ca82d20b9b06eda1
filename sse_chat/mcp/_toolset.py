"""`McpToolset`, which lists the tools of an MCP server."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence

import httpx2
from mcp import Client
from mcp.types import Tool

from .._concurrency.cancellation import CancellationToken
from .._concurrency.log import log
from .._types.exceptions import ConfigError, ProtocolError
from .._types.json_schema.loading import InvalidSchemaError
from .._types.secrets import clear_traceback_locals
from .._types.validation import check_number, check_type, describe_unknown_name
from .._workflows.function_errors import check_plain_function
from .._workflows.tool_base import BaseTool, Toolset
from ._endpoint import McpEndpoint
from ._operation import McpOperation
from ._tool import ApprovalPolicy, McpTool

_TOOL_LIST_TTL = 30.0
"""Seconds for which a toolset reuses its list of tools."""
_MAX_PAGE_COUNT = 100
_MAX_MESSAGE_LENGTH = 2000


class McpToolset(Toolset):
    """The tools of a Model Context Protocol server, as an item of the `tools` of a `ToolLoop`.

    Construction does no I/O. A toolset is thread-safe, holds no thread or connection between requests, and need not be
    closed.

    Args:
        url: The server's Streamable HTTP endpoint. A user name and password in it are sent as Basic authentication.
        headers: Headers for each request, such as `Authorization`.
        allowed_tools: An allowlist of tool names, as the MCP server spells them. The model cannot see or call other
            tools. Default: all tools.
        requires_approval: Whether a tool call must wait for an approval: a bool, or a function that receives the tool's
            original name and the validated arguments. Default: True unless the server marks the tool as read-only.
        timeout: The maximum seconds for one tool call, or for listing the tools, including the connection. Default: 60.

    Raises:
        ConfigError: An argument is invalid.
    """

    @clear_traceback_locals
    def __init__(
        self,
        url: str,
        headers: Mapping[str, str | None] | None = None,
        allowed_tools: Iterable[str] | None = None,
        *,
        requires_approval: ApprovalPolicy = None,
        timeout: float = 60.0,
    ) -> None:
        check_number("timeout", timeout, allow_zero=False)
        if callable(requires_approval):
            check_plain_function("requires_approval", requires_approval)
        elif requires_approval is not None:
            check_type("requires_approval", requires_approval, bool, "None, a bool or a function")
        self._endpoint = McpEndpoint(url, {} if headers is None else headers)
        self._allowed_names = None if allowed_tools is None else _validate_tool_names(allowed_tools)
        self._approval_policy = requires_approval
        self._timeout = timeout
        # One attribute, so that threads need no lock. Concurrent calls may each list the tools.
        self._expiry_and_tools: tuple[float, Sequence[BaseTool]] = (-math.inf, ())

    def __repr__(self) -> str:
        return f"<McpToolset {self._endpoint.origin}>"

    def list_tools(self, cancellation: CancellationToken) -> Sequence[BaseTool]:
        """Return the server's allowed tools. The list is requested again if it is more than 30 s old.

        Args:
            cancellation: A token that aborts the request.

        Returns:
            The tools, except any whose `inputSchema` is invalid.

        Raises:
            ConfigError: The server has no valid tool for a name in `allowed_tools`.
            ChatError: The request failed, timed out or was cancelled.
        """
        expires_at, tools = self._expiry_and_tools
        if time.monotonic() >= expires_at:
            operation = McpOperation(self._endpoint, self._timeout, self._fetch_definitions)
            tools = self._build_tools(operation.wait_for_result(cancellation))
            self._expiry_and_tools = (time.monotonic() + _TOOL_LIST_TTL, tools)
        return tools

    async def _fetch_definitions(self, client: Client, http_client: httpx2.AsyncClient) -> dict[str, Tool]:
        """Use `client` to request up to `_MAX_PAGE_COUNT` (100) pages of tools, and return the tools by name."""
        definitions: dict[str, Tool] = {}
        cursor = None
        for _ in range(_MAX_PAGE_COUNT):
            page = await client.list_tools(cursor=cursor)
            definitions |= {definition.name: definition for definition in page.tools}
            cursor = page.next_cursor
            if not cursor:
                return definitions
        raise ProtocolError(f"The MCP server at {self._endpoint.origin} has more than {_MAX_PAGE_COUNT} pages of tools")

    def _build_tools(self, definitions: dict[str, Tool]) -> Sequence[BaseTool]:
        tools = []
        for name in definitions if self._allowed_names is None else self._allowed_names:
            if name not in definitions:
                problem = describe_unknown_name("tool", name, definitions)
                raise ConfigError(f"allowed_tools does not match {self._describe_problem(problem)}")
            try:
                tools.append(McpTool(definitions[name], self._endpoint, self._timeout, self._approval_policy))
                continue
            except InvalidSchemaError as error:
                description = self._describe_problem(f"the inputSchema of {name!r} is invalid: {error}")
            if self._allowed_names is not None:
                raise ConfigError(f"allowed_tools has an unusable tool of {description}")
            log.warning("Omitting a tool of %s", description)
        return tuple(tools)

    def _describe_problem(self, problem: str) -> str:
        """Return the server's origin, followed by a redacted excerpt of `problem`, which may quote the server."""
        excerpt = self._endpoint.result_redactor.format_excerpt(problem, _MAX_MESSAGE_LENGTH)
        return f"the MCP server at {self._endpoint.origin}: {excerpt}"


def _validate_tool_names(allowed_tools: Iterable[str]) -> list[str]:
    """Return the distinct names in `allowed_tools`, sorted so that the order of a set cannot defeat a prompt cache."""
    if isinstance(allowed_tools, str) or not isinstance(allowed_tools, Iterable):
        raise ConfigError(f"allowed_tools must be a list of tool names, not {type(allowed_tools).__name__}")
    names = list(allowed_tools)
    for name in names:
        check_type("each item of allowed_tools", name, str, "a string")
    return sorted(set(names))
