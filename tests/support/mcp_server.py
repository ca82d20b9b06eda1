"""An MCP server on the official SDK. Usage: `python -m tests.support.mcp_server PORT ERA [CERTIFICATE_PATH]`.

If ERA is "handshake", the server rejects the stateless protocol, as an older server does. The query parameter `fault`
selects a failure. `GET /events` returns the events that the server has recorded.
"""

import base64
import json
import os
import sys
from urllib.parse import parse_qsl

import anyio
import uvicorn
from mcp import MCPError, types
from mcp.server.lowlevel import Server
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response, StreamingResponse

PNG_BASE64 = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(16)).decode()
UNPORTABLE_NAMES = ["files.read", "files/read", "x" * 100, "x" * 101, "3d"]
_PAGE_SIZE = 5
_NUMBER_SCHEMA = {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]}
_REGION_SCHEMA = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
_REMOTE_SCHEMA = {"type": "object", "properties": {"value": {"$ref": "http://127.0.0.1:1/schema.json"}}}
_TOOLS = [
    types.Tool(
        name="double",
        description="Double a number.",
        input_schema=_NUMBER_SCHEMA,
        annotations=types.ToolAnnotations(read_only_hint=True),
    ),
    types.Tool(name="locate", input_schema=_REGION_SCHEMA),
    types.Tool(name="remote_schema", input_schema=_REMOTE_SCHEMA),
    *(
        types.Tool(name=name, input_schema={"type": "object"})
        for name in ("return_result", "block", "exit", "reject", "request_input", "echo_headers", *UNPORTABLE_NAMES)
    ),
]
_events = []


async def list_tools(context, params):
    _events.append("list")
    if context.request.query_params.get("fault") == "endless_pages":
        return types.ListToolsResult(tools=[], next_cursor="0")
    start = int(params.cursor) if params and params.cursor else 0
    end = start + _PAGE_SIZE
    return types.ListToolsResult(tools=_TOOLS[start:end], next_cursor=str(end) if end < len(_TOOLS) else None)


async def call_tool(context, params):
    _events.append(f"call {params.name}")
    text = f"{params.name} {json.dumps(params.arguments)}"
    match params.name:
        case "double":
            text = str(2 * params.arguments["number"])
        case "return_result":
            return types.CallToolResult.model_validate(params.arguments)
        case "block":
            try:
                await anyio.sleep_forever()
            finally:
                _events.append("cancelled")
        case "exit":
            os._exit(1)
        case "reject":
            raise MCPError(types.INVALID_PARAMS, f"no access for {context.request.url} {context.request.headers}")
        case "request_input":
            return types.InputRequiredResult(request_state="state")
        case "echo_headers":
            text = f"{context.request.headers.get('x-user')} {context.request.headers.get('authorization')}"
    return types.CallToolResult(content=[types.TextContent(text=text)])


def select_response(request, message, era):
    """Return the response that replaces the SDK's response to `request`, whose body is `message`, or None."""
    fault, _, argument = request.query_params.get("fault", "").partition(":")
    is_call = message.get("method") == "tools/call"
    if request.url.path == "/events":
        return JSONResponse(_events)
    if request.url.path == "/redirect":
        return RedirectResponse(dict(parse_qsl(request.url.query))["location"], 307)
    if fault == "status" or (fault == "call_status" and is_call):
        return Response(status_code=int(argument))
    if fault == "call_body" and is_call:
        return Response(argument, media_type="application/json")
    if fault == "oversized":
        return StreamingResponse((b" " * 2**20 for _ in range(65)), media_type="application/json")
    if era == "handshake" and message.get("method") == "server/discover":
        return Response(status_code=400)
    return None


def create_app(era):
    sdk_app = Server("test", on_list_tools=list_tools, on_call_tool=call_tool).streamable_http_app()

    async def handle_request(scope, receive, send):
        if scope["type"] != "http":
            return await sdk_app(scope, receive, send)
        request = Request(scope, receive)
        body = await request.body()
        message = json.loads(body or "{}")
        if request.url.path != "/events":
            _events.append(message.get("method", request.method))
        if response := select_response(request, message, era):
            return await response(scope, receive, send)
        pending_messages = [{"type": "http.request", "body": body}]

        async def replay_body():
            return pending_messages.pop() if pending_messages else await receive()

        return await sdk_app(scope | {"path": "/mcp"}, replay_body, send)

    return handle_request


if __name__ == "__main__":
    port, era, *certificate_paths = sys.argv[1:]
    certificate_path = next(iter(certificate_paths), None)
    uvicorn.run(create_app(era), host="127.0.0.1", port=int(port), log_level="warning", ssl_certfile=certificate_path)
