"""Handling of requests with both tools and a JSON `response_format`, for vendors that cannot apply the two together.

Such a vendor rejects the request, or constrains the whole generation to the format so that no tool can be called.
While the model may call tools, the format is requested by an instruction in the system message. If the final response
violates the format, the request is repeated with `response_format` and without `tools`.
"""

from .._types.exceptions import ConfigError, MalformedError
from .._types.output import Json
from .._types.request import ChatRequest, replace_fields_without_validation
from .._types.results import ChatResult
from .schemas import JSON_INSTRUCTION, build_schema_instruction, schema_of


def has_format_conflict(request: ChatRequest) -> bool:
    """Return whether `request` has `tools`, a JSON `response_format`, and a `tool_choice` of None or "auto".

    The model then chooses between tool calls and a final response.
    """
    return _has_tools_and_format(request) and request.tool_choice in (None, "auto")


def separate_format_from_tools(request: ChatRequest) -> ChatRequest:
    """Return `request` with at most one of `tools` and a JSON `response_format`.

    If `request` has both, `tools` is removed when `tool_choice` is "none". Otherwise, `response_format` is replaced
    with a system instruction.
    """
    if not _has_tools_and_format(request):
        return request
    if request.tool_choice == "none":
        return replace_fields_without_validation(request, tools=None, tool_choice=None)
    schema = schema_of(request.response_format)
    format_instruction = JSON_INSTRUCTION if schema is None else build_schema_instruction(schema)
    instruction = f"First call any tools that you need. This applies only to your final answer: {format_instruction}"
    messages = add_system_instruction(list(request.messages), instruction)
    return replace_fields_without_validation(request, messages=tuple(messages), response_format=None)


def check_unenforced_format(result: ChatResult) -> None:
    """Validate `result` against its response format, if `result` is complete and has no tool calls.

    Raises MalformedError with `is_format_violation=True` if `result.json()` rejects the content.
    """
    if result.tool_calls or result.parsed is not None or not result.is_whole:
        return
    try:
        result.json()
    except MalformedError as error:
        error.is_format_violation = True
        raise
    except ConfigError:
        return  # an invalid schema is reported when the application calls `json()`


def add_system_instruction(messages: list[Json], instruction: str) -> list[Json]:
    """Return a copy of `messages` with `instruction` appended to the leading system or developer message.

    If there is no such message, a system message that contains `instruction` is prepended.
    """
    first_message, *later_messages = messages
    if first_message["role"] not in ("system", "developer"):
        return [{"role": "system", "content": instruction}, *messages]
    content = first_message["content"]
    if isinstance(content, str):
        content = f"{content}\n\n{instruction}"
    else:
        content = [*content, {"type": "text", "text": instruction}]
    return [first_message | {"content": content}, *later_messages]


def _has_tools_and_format(request: ChatRequest) -> bool:
    return bool(request.tools) and request.response_format is not None and request.response_format["type"] != "text"
