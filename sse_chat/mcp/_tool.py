"""One tool of an MCP server, as a `BaseTool`."""

import hashlib
from collections.abc import Callable
from copy import deepcopy
from functools import partial

import httpx2
import orjson
from mcp import Client
from mcp.shared.inbound import mcp_param_headers, x_mcp_header_map
from mcp.types import CallToolResult, Tool

from .._protocols.tool_identifiers import sanitize_tool_name
from .._types.exceptions import ChatError, ProtocolError
from .._types.json_schema.loading import InvalidSchemaError, load_schema
from .._types.json_schema.validation import find_schema_violation
from .._types.output import Json
from .._workflows.tool_base import BaseTool, BoundTool, ToolError
from .._workflows.tool_context import get_tool_context
from ._endpoint import McpEndpoint
from ._errors import is_rejection
from ._operation import McpOperation
from ._results import convert_call_result

type ApprovalPolicy = bool | Callable[[str, Json], bool] | None
"""The type of the `requires_approval` argument of `McpToolset`."""

_NAME_PREFIX_LENGTH = 55  # leaves 9 of 64 characters for "_" and the digest
_NAME_DIGEST_BYTES = 4


class McpTool(BaseTool):
    """The tool that `definition` describes. `endpoint`, `timeout` and `approval_policy` are those of its toolset.

    Raises InvalidSchemaError if the tool's `inputSchema` is invalid, or has a remote reference.
    """

    def __init__(
        self, definition: Tool, endpoint: McpEndpoint, timeout: float, approval_policy: ApprovalPolicy
    ) -> None:
        _, parameters = load_schema(definition.input_schema)
        parameters.setdefault("properties", {})  # OpenAI rejects an object schema without this keyword
        self.name = _build_portable_name(definition.name)
        function_declaration: Json = {"name": self.name}
        if description := definition.description or definition.title:
            function_declaration["description"] = description
        self.schema = {"type": "function", "function": function_declaration | {"parameters": parameters}}
        self._definition = definition
        self._endpoint = endpoint
        self._timeout = timeout
        self._approval_policy = approval_policy

    def bind_arguments(self, arguments_json: str) -> BoundTool:
        """Validate the JSON text `arguments_json` against the tool's `inputSchema`, without contacting the server.

        Raises:
            ToolError: `arguments_json` is not a JSON object, or violates the schema.
        """
        try:
            arguments = orjson.loads(arguments_json.strip() or "{}")
        except orjson.JSONDecodeError:
            arguments = None
        if not isinstance(arguments, dict):
            raise ToolError(f"{self.name} was not run, since its arguments are not a JSON object")
        try:
            violation = find_schema_violation(arguments, self._definition.input_schema)
        except InvalidSchemaError as error:
            raise ToolError(f"{self.name} was not run, since its inputSchema is invalid: {error}") from None
        if violation:
            raise ToolError(f"{self.name} was not run, since its arguments are wrong: {violation}")
        return BoundTool(partial(self._execute_call, arguments), partial(self._is_approval_required, arguments))

    def _is_approval_required(self, arguments: Json) -> bool:
        if self._approval_policy is None:
            annotations = self._definition.annotations
            return not (annotations and annotations.read_only_hint)
        if callable(self._approval_policy):
            return self._approval_policy(self._definition.name, deepcopy(arguments)) is not False
        return self._approval_policy

    def _execute_call(self, arguments: Json) -> str | list[Json]:
        """Call the tool once with `arguments`. Raise a ToolError that states whether a failed call may have run."""
        cancellation = get_tool_context().cancellation
        operation = McpOperation(self._endpoint, self._timeout, partial(self._send_call, arguments))
        try:
            result = operation.wait_for_result(cancellation)
        except ChatError as error:
            if not operation.may_have_sent_request:
                summary = f"{self.name} was not run."
            elif is_rejection(error):
                summary = f"The call of {self.name} was rejected."
            else:
                summary = f"The outcome of {self.name} is unknown: it may or may not have run, and was not retried."
            raise ToolError(f"{summary} {error}") from None
        redactor = self._endpoint.error_redactor if result.is_error else self._endpoint.result_redactor
        return convert_call_result(result, redactor)

    async def _send_call(self, arguments: Json, client: Client, http_client: httpx2.AsyncClient) -> CallToolResult:
        # `Client.call_tool` may resend a call, so use the session. It has not listed the tool, so it cannot add the
        # headers that protocol revision 2026-07-28 requires for `x-mcp-header` parameters.
        if client.session.discover_result:
            http_client.headers.update(mcp_param_headers(x_mcp_header_map(self._definition.input_schema), arguments))
        result = await client.session.call_tool(self._definition.name, arguments, allow_input_required=True)
        if not isinstance(result, CallToolResult):
            raise ProtocolError("The MCP server requested more input, which McpToolset does not support")
        return result


def _build_portable_name(name: str) -> str:
    """Return `name` if every vendor accepts it, or else a valid name that ends with a digest of `name`.

    The digest distinguishes `a.b` from `a/b`. The result does not depend on the server's other tools, so a stored call
    always refers to the same tool.
    """
    portable_name = sanitize_tool_name(name, ())
    if not (portable_name[0].isalpha() or portable_name[0] == "_"):  # Gemini restricts the first character
        portable_name = f"_{portable_name}"
    if portable_name == name:
        return name
    digest = hashlib.sha256(name.encode()).digest()[:_NAME_DIGEST_BYTES]
    return f"{portable_name[:_NAME_PREFIX_LENGTH]}_{digest.hex()}"
