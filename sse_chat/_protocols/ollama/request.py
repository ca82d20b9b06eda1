"""The request body builder for the Ollama /api/chat protocol."""

from ..._framing.lenient_json import coerce_dict
from ..._types.attachments import attachment_in
from ..._types.exceptions import ConfigError
from ..._types.output import Json
from ..._types.request import ChatRequest
from ..message_helpers import arguments_of, own_state, parts_of, without_unset
from ..schemas import schema_of

_OPTION_FIELDS = ("seed", "frequency_penalty", "presence_penalty", "repeat_penalty", "min_p", "num_ctx")
"""The `extra_body` fields that are copied into `options`. Unlike other servers, Ollama ignores them at top level."""
_THINKING_EFFORT_OVERRIDES: dict[str, bool | str] = {"minimal": "low", "xhigh": "high", "max": "high", "default": True}


def build_ollama_body(
    request: ChatRequest,
    model: str,
    stream: bool,
    *,
    state_owner: str,
    num_ctx: int | None,
    keep_alive: float | str | None,
) -> Json:
    """Return the /api/chat request body for `request`.

    `model`, `stream` and `keep_alive` become top-level fields, and `num_ctx` becomes a field of `options`. None values
    are omitted. Only state stored by `state_owner` is replayed.
    """
    options = without_unset(
        num_ctx=num_ctx,
        num_predict=request.max_tokens,
        temperature=request.temperature,
        top_p=request.top_p,
        top_k=request.top_k,
        stop=list(request.stop) if request.stop else None,
    )
    options |= {name: value for name, value in (request.extra_body or {}).items() if name in _OPTION_FIELDS}
    return without_unset(
        model=model,
        messages=_convert_messages(request, state_owner),
        stream=stream,
        # By default, Ollama discards the oldest tokens when the context window is full. These two fields make it reject
        # an oversized prompt, and end a response that reaches the limit.
        truncate=False,
        shift=False,
        options=options or None,
        keep_alive=keep_alive,
        think=_convert_thinking(request.thinking),
        tools=select_tools(request) or None,
        format=_convert_response_format(request.response_format),
    )


def select_tools(request: ChatRequest) -> list[Json]:
    """Return the converted tools that `request.tool_choice` allows. Ollama has no `tool_choice` parameter."""
    tool_choice = request.tool_choice
    if tool_choice == "none":
        return []
    tools = [_convert_tool(tool) for tool in request.tools or ()]
    if isinstance(tool_choice, dict):
        return [tool for tool in tools if (tool["function"] or {}).get("name") == tool_choice["function"]["name"]]
    return tools


def _convert_messages(request: ChatRequest, state_owner: str) -> list[Json]:
    """Convert `request.messages`, and drop the assistant messages that have neither text nor tool calls.

    Only state stored by `state_owner` is replayed.
    """
    converted_messages: list[Json] = []
    tool_names_by_call_id: dict[str, str] = {}
    for message in request.messages:
        role = message["role"]
        tool_calls = message.get("tool_calls") or ()
        for tool_call in tool_calls:
            tool_names_by_call_id[tool_call["id"]] = tool_call["function"]["name"]
        converted_message = _convert_message(message, state_owner)
        if role == "tool":
            converted_message["tool_call_id"] = message["tool_call_id"]
            converted_message["tool_name"] = tool_names_by_call_id[message["tool_call_id"]]
        if role != "assistant" or tool_calls or converted_message["content"].strip():
            converted_messages.append(converted_message)
    return converted_messages


def _convert_message(message: Json, state_owner: str) -> Json:
    parts = parts_of(message)
    return without_unset(
        role="system" if message["role"] == "developer" else message["role"],
        content="\n\n".join(part["text"] for part in parts if part["type"] == "text"),
        images=[_convert_image_part(part) for part in parts if part["type"] != "text"] or None,
        thinking=own_state(message, state_owner, thinking=str).get("thinking"),
        tool_calls=[_convert_tool_call(tool_call) for tool_call in message.get("tool_calls") or ()] or None,
    )


def _convert_image_part(part: Json) -> str:
    """Return the base64 data of the image in `part`. Raises ConfigError if `part` is not an inline image."""
    attachment = attachment_in(part)
    if not (attachment and attachment.is_image and attachment.data):
        raise ConfigError("ollama accepts only text and images, and an image only as a Path or a data: URL")
    return attachment.data


def _convert_tool_call(tool_call: Json) -> Json:
    function = {"name": tool_call["function"]["name"], "arguments": arguments_of(tool_call)}
    return {"id": tool_call["id"], "function": function}


def _convert_tool(tool: Json) -> Json:
    function = tool.get("function")
    if function:
        # A Jinja chat template requires an object schema, even for a tool without parameters.
        parameters = {"type": "object", "properties": {}} | coerce_dict(function.get("parameters"))
        function = function | {"parameters": parameters}
    return {"type": tool["type"], "function": function}


def _convert_response_format(response_format: Json | None) -> str | Json | None:
    if response_format == {"type": "json_object"}:
        return "json"
    return schema_of(response_format)


def _convert_thinking(thinking: bool | str | None) -> bool | str | None:
    if not isinstance(thinking, str):
        return thinking
    return _THINKING_EFFORT_OVERRIDES.get(thinking, thinking)
