"""Assembly of Chat Completions tool calls from their fragments.

Vendors omit the `index` or the `id`, reuse them, or increment them with each fragment, so no single field reliably
identifies the call that a fragment belongs to.
"""

from functools import partial

from ..._framing.chunk_template import PlainDelta
from ..._framing.lenient_json import coerce_str, serialize_json
from ..._types.output import Json
from ..answer import Answer
from ..tool_calls import PendingCall

_MAX_TOOL_NAME_LENGTH = 1024
"""The maximum length, in characters, of a tool name that a fragment may extend. This bounds the concatenation cost."""


class ToolCallAssembler:
    """The assembler for the tool calls of one response."""

    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self._calls_by_index: dict[object, PendingCall] = {}
        self._calls_by_id: dict[str, PendingCall] = {}
        # Set if the latest fragment had a name and no `arguments` field, so the next one can continue that name.
        self._call_with_partial_name: PendingCall | None = None

    def read_fragment(self, fragment: Json, *, is_complete_call: bool = False) -> PlainDelta | None:
        """Add `fragment`, one entry of `tool_calls`, to the call that it continues, or start a new call.

        If `is_complete_call` is True, `fragment` always starts a new call. Returns a `PlainDelta` if `fragment` only
        appends text to the arguments of a call, and otherwise None.
        """
        answer = self._answer
        function = fragment.get("function") or {}
        index = fragment.get("index")
        arguments = function.get("arguments")
        call_id = coerce_str(fragment.get("id"))
        name = coerce_str(function.get("name"))
        extra_content = fragment.get("extra_content")
        if not function and fragment.get("custom"):
            answer.record_malformed_payload(
                "a custom tool call requires the OpenAIResponses provider", serialize_json(fragment["custom"])
            )

        tool_call = None if is_complete_call else self._find_continued_call(index, call_id, name, arguments)
        if tool_call is None:
            tool_call = answer.add_call(call_id, name)
        elif name and name != tool_call.name:
            self._append_name_fragment(tool_call, name)
        if not tool_call.id:
            tool_call.id = answer.track_state_size(call_id)
        if index not in self._calls_by_index:
            answer.track_state_size(index)
        self._calls_by_index[index] = tool_call
        self._calls_by_id[tool_call.id] = tool_call
        self._call_with_partial_name = tool_call if name and arguments is None else None

        is_duplicate = call_id and tool_call.has_complete_arguments() and arguments == tool_call.arguments
        if arguments not in (None, "") and not is_duplicate:
            answer.add_arguments(tool_call, arguments)
            tool_call.has_placeholder_arguments = tool_call.fragments == ["{}"]
        if extra_content:
            tool_call.extra = answer.track_state_size(extra_content)

        has_only_arguments = type(arguments) is str and not (call_id or name or extra_content)
        # Until the real arguments have started, a fragment can be the placeholder "{}", which needs the check above.
        if has_only_arguments and tool_call.fragments and not tool_call.has_placeholder_arguments:
            return b"arguments", partial(answer.add_arguments, tool_call)
        return None

    def read_repeated_calls(self, repeated_calls: list[Json]) -> None:
        """Add the calls and arguments in `repeated_calls` that the deltas did not contain.

        `repeated_calls` is the `tool_calls` list of a final message, which repeats the streamed calls in order.
        """
        for index, repeated_call in enumerate(repeated_calls):
            call_id = coerce_str(repeated_call.get("id"))
            tool_call = self._calls_by_id.get(call_id) if call_id else None
            if tool_call is None and index < len(self._answer.calls):
                tool_call = self._answer.calls[index]
            if tool_call is None:
                self.read_fragment(repeated_call, is_complete_call=True)
            elif tool_call.has_placeholder_arguments or not tool_call.fragments:
                function = repeated_call.get("function") or {}
                self._answer.add_arguments(tool_call, function.get("arguments") or "")

    def _append_name_fragment(self, tool_call: PendingCall, name_fragment: str) -> None:
        if len(tool_call.name) > _MAX_TOOL_NAME_LENGTH:
            raise ValueError(f"a tool name is longer than {_MAX_TOOL_NAME_LENGTH} characters")
        tool_call.name += self._answer.track_state_size(name_fragment)

    def _find_continued_call(self, index: object, call_id: str, name: str, arguments: object) -> PendingCall | None:
        """Return the existing tool call that a fragment belongs to, or None if the fragment starts a new call.

        `index`, `call_id`, `name` and `arguments` are the field values of the fragment.
        """
        call_with_index = self._calls_by_index.get(index)
        call_with_id = None
        if call_id:
            if call_with_index and call_with_index.id == call_id:
                call_with_id = call_with_index
            else:
                call_with_id = self._calls_by_id.get(call_id)
        tool_call = call_with_id or call_with_index
        if tool_call is None:
            if not self._answer.calls:
                return None
            tool_call = self._answer.calls[-1]
        starts_json_object = isinstance(arguments, dict) or coerce_str(arguments).lstrip().startswith("{")

        if call_with_index is None and index is not None:
            # A new index starts a new call, unless the fragment is empty or continues the arguments.
            if not arguments:
                return None if call_id or name else tool_call
            if starts_json_object and tool_call.has_complete_arguments():
                return None
            return tool_call if call_with_id or not (call_id or name) else None

        if not name or not tool_call.name:
            return tool_call
        if call_id and tool_call.id and not call_with_id:
            return None
        if name != tool_call.name:
            continues_name = tool_call is self._call_with_partial_name and index is not None
            return tool_call if continues_name else None
        if call_with_id and (
            tool_call.has_placeholder_arguments
            or (tool_call.has_complete_arguments() and arguments == tool_call.arguments)
        ):
            # The fragment replaces placeholder arguments, or is a duplicate of the call.
            return tool_call
        if starts_json_object and tool_call.has_complete_arguments():
            return None
        return tool_call
