"""The request body builder for the Gemini generateContent protocol."""

from collections import deque

from ..._framing.lenient_json import coerce_dict, coerce_str
from ..._types.attachments import Attachment, attachment_in
from ..._types.output import Json
from ..._types.request import ChatRequest
from ..message_helpers import arguments_of, is_unedited, own_state, parts_of, text_of, without_unset
from ..schemas import schema_of
from ..turns import merge_adjacent_turns

PLACEHOLDER_THOUGHT_SIGNATURE = "skip_thought_signature_validator"
"""The `thoughtSignature` value that Google documents for a tool call that the model did not generate.

The API requires a signature on the first tool call of each turn.
"""

_TOOL_CHOICE_MODES = {"auto": "AUTO", "none": "NONE", "required": "ANY"}
_THINKING_EFFORT_OVERRIDES = {"xhigh": "HIGH", "max": "HIGH"}
_DYNAMIC_THINKING_BUDGET = -1
_TEXT_MEDIA_TYPES = ("text/plain", "text/csv", "text/html", "text/markdown")


def build_gemini_body(request: ChatRequest, state_owner: str) -> Json:
    """Return the generateContent request body for `request`. Only state stored by `state_owner` is replayed."""
    system_parts: list[Json] = []
    for message in request.messages:
        if message["role"] in ("system", "developer"):
            system_parts += _convert_content(message)
    expects_json = request.response_format is not None and request.response_format["type"] != "text"
    generation_config = without_unset(
        temperature=request.temperature,
        topP=request.top_p,
        topK=request.top_k,
        maxOutputTokens=request.max_tokens,
        stopSequences=list(request.stop) if request.stop else None,
        responseMimeType="application/json" if expects_json else None,
        responseJsonSchema=schema_of(request.response_format),
        thinkingConfig=_convert_thinking(request.thinking),
    )
    return without_unset(
        contents=_convert_messages(request, state_owner),
        systemInstruction={"parts": system_parts} if system_parts else None,
        generationConfig=generation_config or None,
        tools=_convert_tools(request) or None,
        toolConfig=_convert_tool_choice(request.tool_choice) if request.tools else None,
    )


def _convert_messages(request: ChatRequest, state_owner: str) -> list[Json]:
    """Convert `request.messages`, except system messages, to turns. Only state stored by `state_owner` is replayed."""
    converted_messages: list[tuple[str, list[Json]]] = []
    # In a normalized history, the results directly follow their calls, in the same order.
    calls_without_result: deque[Json] = deque()
    for message in request.messages:
        role = message["role"]
        if role == "assistant":
            parts = _convert_assistant_message(message, state_owner)
            calls_without_result = deque(part["functionCall"] for part in parts if "functionCall" in part)
        elif role == "tool":
            parts = _convert_tool_result(message, calls_without_result.popleft())
        elif role == "user":
            parts = _convert_content(message)
        else:
            parts = []
        converted_messages.append((role, parts))
    turns: list[Json] = []
    for role, parts in merge_adjacent_turns(converted_messages, request.messages[-1]["role"]):
        result_parts = [part for part in parts if "functionResponse" in part]
        other_parts = [part for part in parts if "functionResponse" not in part]
        turns.append({"role": "model" if role == "assistant" else role, "parts": result_parts + other_parts})
    return turns


def _convert_content(message: Json) -> list[Json]:
    """Return the content parts of `message`, without blank text parts."""
    return [_convert_part(part) for part in parts_of(message) if part["type"] != "text" or part["text"].strip()]


def _convert_part(part: Json) -> Json:
    if part["type"] == "text":
        return {"text": part["text"]}
    attachment = attachment_in(part)
    if attachment is None:
        return {name: value for name, value in part.items() if name not in ("type", "cache_control")}
    return _convert_attachment(attachment)


def _convert_attachment(attachment: Attachment) -> Json:
    media_type = attachment.media_type
    if not media_type:
        media_type = "image/jpeg" if attachment.is_image else "application/pdf"
    if attachment.is_text and media_type not in _TEXT_MEDIA_TYPES:
        media_type = "text/plain"
    if attachment.data:
        return {"inlineData": {"mimeType": media_type, "data": attachment.data}}
    return {"fileData": {"mimeType": media_type, "fileUri": attachment.url or attachment.file_id}}


def _convert_assistant_message(message: Json, state_owner: str) -> list[Json]:
    """Convert the assistant `message` to Gemini parts.

    If `message` is unedited and has provider state from `state_owner`, the stored parts are used. Otherwise, the parts
    are built from its content and tool calls.
    """
    state = own_state(message, state_owner, parts=list)
    stored_parts: list[Json] = state.get("parts", [])
    if stored_parts and _matches_stored_state(message, stored_parts, state.get("call_ids", [])):
        parts = [part for part in stored_parts if part != {"text": ""}]
        has_output = any(not part.get("thought") and part.get("text") != "" for part in parts)
        if not has_output:
            return []
    else:
        parts = _convert_content(message)
        parts += [_convert_tool_call(tool_call) for tool_call in message.get("tool_calls") or ()]
    call_parts = [part for part in parts if "functionCall" in part]
    if call_parts:
        call_parts[0].setdefault("thoughtSignature", PLACEHOLDER_THOUGHT_SIGNATURE)
    return parts


def _matches_stored_state(message: Json, stored_parts: list[Json], stored_ids: list[object]) -> bool:
    """Return whether the text and tool calls of `message` match `stored_parts`, and its call ids equal `stored_ids`."""
    stored_text = "".join(coerce_str(part.get("text")) for part in stored_parts if not part.get("thought"))
    functions = [coerce_dict(part["functionCall"]) for part in stored_parts if "functionCall" in part]
    stored_calls = [(function.get("name"), function.get("args") or {}) for function in functions]
    return is_unedited(message, stored_text, stored_ids, stored_calls)


def _convert_tool_call(tool_call: Json) -> Json:
    return {"functionCall": {"name": tool_call["function"]["name"], "args": arguments_of(tool_call)}}


def _convert_tool_result(message: Json, function_call: Json) -> list[Json]:
    """Return the `functionResponse` part for `function_call`, followed by the non-text parts of `message`."""
    result_field = "error" if message.get("is_error") else "output"
    function_response = without_unset(
        id=function_call.get("id"), name=function_call.get("name"), response={result_field: text_of(message)}
    )
    non_text_parts = [_convert_part(part) for part in parts_of(message) if part["type"] != "text"]
    return [{"functionResponse": function_response}, *non_text_parts]


def _convert_tools(request: ChatRequest) -> list[Json]:
    """Convert `request.tools` to one `functionDeclarations` entry, followed by one entry for each built-in tool."""
    function_declarations = []
    built_in_tools = []
    for tool in request.tools or ():
        if tool["type"] == "function":
            function_declarations.append(_convert_function_tool(tool))
        else:
            built_in_tools.append(_convert_built_in_tool(tool))
    if not function_declarations:
        return built_in_tools
    return [{"functionDeclarations": function_declarations}, *built_in_tools]


def _convert_function_tool(tool: Json) -> Json:
    function = tool["function"]
    return without_unset(
        name=function.get("name"),
        description=function.get("description"),
        parametersJsonSchema=function.get("parameters") or None,
    )


def _convert_built_in_tool(tool: Json) -> Json:
    """Convert the built-in `tool`, such as `{"type": "googleSearch"}`, to `{tool_type: settings}`.

    The settings are top-level fields of `tool`, or are nested under its type.
    """
    tool_type = tool["type"]
    settings = {name: value for name, value in tool.items() if name != "type"}
    return {tool_type: coerce_dict(settings.get(tool_type, settings))}


def _convert_tool_choice(tool_choice: str | Json | None) -> Json | None:
    if isinstance(tool_choice, dict):
        return {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": [tool_choice["function"]["name"]]}}
    if not tool_choice:
        return None
    return {"functionCallingConfig": {"mode": _TOOL_CHOICE_MODES[tool_choice]}}


def _convert_thinking(thinking: bool | str | None) -> Json | None:
    if thinking is None:
        return None
    if not thinking:
        return {"thinkingBudget": 0}
    if thinking is True or thinking == "default":
        return {"includeThoughts": True, "thinkingBudget": _DYNAMIC_THINKING_BUDGET}
    return {"includeThoughts": True, "thinkingLevel": _THINKING_EFFORT_OVERRIDES.get(thinking, thinking.upper())}
