"""The base class of the providers that use the Chat Completions protocol."""

import re
from collections.abc import Sequence
from typing import ClassVar, override

from .._protocols.completions.decoder import CompletionsDecoder
from .._protocols.completions.request import add_json_instruction, build_completions_message, build_completions_options
from .._protocols.message_helpers import own_state, text_of
from .._protocols.schemas import remove_reference_conflicts, schema_of
from .._provider.provider import ChatProvider
from .._types.output import STATE_KEY, Json
from .._types.request import ChatRequest

_STATE_FIELD_TYPES: dict[str, type] = {"thinking": str, "thinking_field": str, "tool_extras": dict}


class OpenAIStyleProvider(ChatProvider):
    """The base class for a vendor that implements the Chat Completions protocol.

    A subclass sets `name`, `default_base_url` and `api_key_env`, which have no defaults here, and overrides the class
    attributes and hooks in which the vendor differs. One instance serves many threads, so a hook must not store
    per-call state on `self`. The hooks of this class run while a request body is built, on the calling thread or a
    worker, and should not block.

    Args:
        model: The model name.
        **arguments: The options in `ProviderArguments`, which all providers accept.

    Attributes:
        max_tokens_field: The name of the request field for `max_tokens`. Default: "max_tokens".
        sends_stream_options: Whether a streaming request sets `stream_options.include_usage`. Default: True.
        has_developer_role: Whether the vendor accepts the "developer" role. If False (the default), such messages are
            sent as system messages.
        thinking_replay_field: The field of an assistant message in which the vendor accepts its earlier reasoning. If
            None (the default), the reasoning text is not sent.
        tool_call_id_pattern: The pattern that a tool call id must match. Other ids, such as those from another vendor,
            are replaced. If None (the default), every id is sent unchanged.
        message_fields: The optional fields of a message or a tool call that the vendor accepts. Other optional fields
            are omitted. Default: only "name".
        takes_schemas: Whether the vendor enforces a JSON schema in `response_format`. If False, the schema is sent in
            the system message, and the vendor's JSON mode is used. Default: True.
        allows_reference_conflicts: Whether a schema may have a keyword, such as `description`, both beside a `$ref` and
            in its target. Default: True.

    Raises:
        ConfigError: An argument is invalid, or no base URL or required API key is found.
    """

    path = "/chat/completions"
    decoder = CompletionsDecoder
    max_tokens_field: ClassVar[str] = "max_tokens"
    sends_stream_options: ClassVar[bool] = True
    has_developer_role: ClassVar[bool] = False
    thinking_replay_field: ClassVar[str | None] = None
    tool_call_id_pattern: ClassVar[re.Pattern[str] | None] = None
    message_fields: ClassVar[frozenset[str]] = frozenset({"name"})
    takes_schemas: ClassVar[bool] = True
    allows_reference_conflicts: ClassVar[bool] = True

    @property
    @override
    def state_scope(self) -> str:
        """An empty scope, because the stored reasoning is plain text that is valid on any server."""
        return ""

    @override
    def build_request_body(self, request: ChatRequest, stream: bool) -> Json:
        """Build the Chat Completions request body for `request`.

        Args:
            request: The request, with a normalized history.
            stream: Whether to request a streaming response.

        Returns:
            The body, before `customize_request_body` and `extra_body` are applied.

        Raises:
            ConfigError: A message has invalid provider state, or an attachment that the vendor does not accept.
        """
        history = _drop_trailing_empty_response(request.messages)
        messages = [self._convert_message(message, request) for message in history]
        add_json_instruction(messages, request.response_format, takes_schemas=self.takes_schemas)
        accepts_cache_control = "cache_control" in self.message_fields
        options = build_completions_options(
            request,
            self.max_tokens_field,
            takes_schemas=self.takes_schemas,
            accepts_cache_control=accepts_cache_control,
        )
        if not self.allows_reference_conflicts:
            _remove_schema_conflicts(options)
        body = {"model": self.model, "messages": messages, **options}
        if request.thinking is not None:
            thinking = True if request.thinking == "default" else request.thinking
            body |= self.thinking_fields(thinking)
        if stream:
            body["stream"] = True
            if self.sends_stream_options:
                body["stream_options"] = {"include_usage": True}
        return body

    def thinking_fields(self, thinking: bool | str) -> Json:
        """Return the request fields for the `thinking` option. This hook is not called if the option is None.

        Args:
            thinking: True, False, or an effort level such as "high". The level "default" is passed as True.

        Returns:
            The fields to add to the body. By default, `reasoning_effort`, with "medium" for True and "none" for False.
        """
        if thinking is True:
            return {"reasoning_effort": "medium"}
        return {"reasoning_effort": thinking or "none"}

    def restore_state(self, message: Json, state: Json, request: ChatRequest) -> None:
        """Copy the reasoning and signatures that the vendor requires from `state` to `message`.

        Args:
            message: The assistant message in the request body, which this hook modifies in place.
            state: The provider state of the message. Empty if it has none, or if another vendor produced it.
            request: The request that is being built.
        """
        if self.thinking_replay_field and "thinking" in state:
            message[self.thinking_replay_field] = state["thinking"]
        if "reasoning_details" in state:
            message["reasoning_details"] = state["reasoning_details"]
        for call in message.get("tool_calls") or ():
            if extra_content := state.get("tool_extras", {}).get(call["id"]):
                call["extra_content"] = extra_content

    def file_part(self, address: str, part: Json) -> Json:
        """Convert `part`, a content part of type "file", to the vendor's format.

        Args:
            address: The URL or `data:` URL of the file.
            part: The content part in the Chat Completions format.

        Returns:
            The part to send. By default, `part` unchanged.
        """
        return part

    def _convert_message(self, message: Json, request: ChatRequest) -> Json:
        """Return a copy of `message` in the vendor's format.

        File parts are converted with `file_part`. For an assistant message, `restore_state` is called with `request`.
        """
        vendor_message = build_completions_message(message, self.tool_call_id_pattern, self.message_fields)
        content = vendor_message.get("content")
        if isinstance(content, list):
            for index, part in enumerate(content):
                if part["type"] == "file" and "file_data" in part["file"]:
                    content[index] = self.file_part(part["file"]["file_data"], part)
        if vendor_message["role"] == "assistant":
            state = own_state(message, self.state_owner, **_STATE_FIELD_TYPES) if STATE_KEY in message else {}
            self.restore_state(vendor_message, state, request)
        elif vendor_message["role"] == "developer" and not self.has_developer_role:
            vendor_message["role"] = "system"
        return vendor_message


def _remove_schema_conflicts(options: Json) -> None:
    """Apply `remove_reference_conflicts` to the tool schemas and the response format schema in `options`.

    The objects that contain the schemas belong to the request, so they are replaced instead of modified.
    """
    for tool in options.get("tools", ()):
        parameters = tool.get("function", {}).get("parameters")
        if isinstance(parameters, dict):
            tool["function"] = tool["function"] | {"parameters": remove_reference_conflicts(parameters)}
    if schema := schema_of(options.get("response_format")):
        response_format = options["response_format"]
        declaration = response_format["json_schema"] | {"schema": remove_reference_conflicts(schema)}
        options["response_format"] = response_format | {"json_schema": declaration}


def _drop_trailing_empty_response(messages: Sequence[Json]) -> Sequence[Json]:
    """Return `messages` without a final assistant message that has only reasoning, which a model cannot continue."""
    last_message = messages[-1]
    if len(messages) == 1 or last_message["role"] != "assistant":
        return messages
    if last_message.get("tool_calls") or text_of(last_message).strip():
        return messages
    return messages[:-1]
