"""The renderer for the UI message stream protocol of Vercel's AI SDK, which React's `useChat` hook reads.

That client rejects unknown enum values and nulls, requires each part to start and end within one step, and treats the
end of the response body as success unless it has received an `error` chunk.
"""

from collections.abc import Collection, Iterable
from itertools import takewhile

from orjson import Fragment, dumps, loads

from .._framing.lenient_json import UNPARSEABLE, parse_lenient_json, serialize_json
from .._protocols.tool_identifiers import ToolCallIdAllocator
from .._types.output import Json

RESPONSE_HEADERS = {"x-vercel-ai-ui-message-stream": "v1"}
HIDDEN_TOOL_OUTPUT = "(Not shown.)"
"""The placeholder that replaces the output of a tool when `show` excludes "tool_result"."""
INCOMPLETE_CALL_MESSAGE = "The model did not complete this tool call."
"""The error of a tool part whose streamed arguments were never followed by a call."""

_MISSING_TOOL_RESULT_MESSAGE = "The answer ended before this tool had a result."
_SDK_FINISH_REASONS = {
    "stop": "stop",
    "length": "length",
    "content_filter": "content-filter",
    "tool_calls": "tool-calls",
}
_PART_TYPES_BY_EVENT = {b"content": "text", b"thinking": "reasoning"}
_TEXT_VALUE_OFFSET = len('{"text":')


class AiSdkRenderer:
    """A stateful `EventRenderer` for one AI SDK response, which must receive the stream from its first event.

    `visible_events` names the optional events to render. `message_id` is sent in the `start` chunk, unless a `start`
    event replaces it. `replay` is whether to render the earlier events that a `start` event contains.
    """

    def __init__(self, visible_events: Collection[str], message_id: str | None = None, *, replay: bool = False) -> None:
        self._visible_events = visible_events
        self._message_id = message_id
        self._should_replay = replay
        self._is_started = False
        self._metadata: Json | None = None  # from the `start` event or a `metadata` event
        self._output: list[bytes] = []
        # The next four attributes describe the open text or reasoning part, if there is one.
        self._part_type: str | None = None
        self._part_id = ""
        self._part_event_name = b""
        self._delta_prefix = b""
        self._part_count = 0
        self._is_step_open = False
        self._is_step_finished = False
        self._pending_call_ids: dict[str, str] = {}
        """A map from the vendor's call id to the id sent to the browser, for server-side calls with no result yet."""
        self._streaming_call_ids: dict[str, str] = {}
        """The same map, for the calls whose arguments are still being streamed."""
        self._approval_call_ids: set[str] = set()
        self._call_id_allocator = ToolCallIdAllocator()

    def __call__(self, events: list[bytes], first_event_number: int) -> bytes:
        if not self._is_started:
            events = self._start_message(events)
        output = self._output
        for event in events:
            name, _, data = event.partition(b" ")
            if name == self._part_event_name or (name in _PART_TYPES_BY_EVENT and self._try_open_part(name)):
                # This runs for each token, so the encoded text and its closing brace are copied without parsing.
                output += (self._delta_prefix, data[_TEXT_VALUE_OFFSET:], b"\n\n")
            elif name not in _PART_TYPES_BY_EVENT:
                self._render_event(name.decode(), loads(data))
        self._output = []
        return b"".join(output)

    def _start_message(self, events: list[bytes]) -> list[bytes]:
        """Emit the `start` chunk for a stream that begins with `events`, and return the events to render."""
        self._is_started = True
        message_id = self._message_id
        name, _, data = events[0].partition(b" ")
        if name == b"start":
            start = loads(data)
            message_id = start["message_id"]
            self._metadata = start["metadata"]
            earlier_events = start["events"] if self._should_replay else []
            if not self._should_replay:
                self._record_decided_calls(start["events"])
            events = [*(_prevent_browser_execution(event.encode()) for event in earlier_events), *events[1:]]
        fields = {"messageId": message_id, "messageMetadata": self._metadata}
        self._emit_chunk("start", **{name: value for name, value in fields.items() if value})
        # The results of resumed calls belong to the message's last step. `useChat` looks for open approvals only there.
        if name not in (b"start", b"tool_result", b"approval_request"):
            self._open_step()
        return events

    def _record_decided_calls(self, earlier_events: list[str]) -> None:
        """Add the calls whose decisions end `earlier_events` to `_pending_call_ids`, so that each gets a final state.

        Otherwise `useChat` would post an approval again after a Stop that precedes the tool's result.
        """
        for event in takewhile(lambda event: event.startswith("approval_"), reversed(earlier_events)):
            call_id = loads(event.partition(" ")[2])["id"]
            self._pending_call_ids[call_id] = call_id

    def _open_step(self) -> None:
        self._is_step_open = True
        self._emit_chunk("start-step")

    def _close_step(self) -> None:
        for call_id in self._streaming_call_ids.values():
            self._emit_tool_error(call_id, INCOMPLETE_CALL_MESSAGE)
        self._streaming_call_ids.clear()
        if self._is_step_open:
            self._emit_chunk("finish-step")
        self._is_step_open = False
        self._is_step_finished = False

    def _emit_chunk(self, chunk_type: str, **fields: object) -> None:
        self._output.append(b"data: %b\n\n" % serialize_json({"type": chunk_type, **fields}).encode())

    def _try_open_part(self, event_name: bytes) -> bool:
        """Start a `text` or `reasoning` part for the event `event_name`, and return True.

        Return False instead if the event is `thinking` and `_visible_events` excludes it.
        """
        if event_name == b"thinking" and "thinking" not in self._visible_events:
            return False
        self._begin_model_output()
        self._part_count += 1
        part_type = _PART_TYPES_BY_EVENT[event_name]
        part_id = str(self._part_count)
        self._emit_chunk(f"{part_type}-start", id=part_id)
        self._part_type = part_type
        self._part_id = part_id
        self._part_event_name = event_name
        self._delta_prefix = b'data: {"type":"%b-delta","id":%b,"delta":' % (part_type.encode(), dumps(part_id))
        return True

    def _close_part(self) -> None:
        if self._part_type:
            self._emit_chunk(f"{self._part_type}-end", id=self._part_id)
        self._part_type = None
        self._part_event_name = b""

    def _begin_model_output(self) -> None:
        """Close the open part, and start a new step if a tool result has set `_is_step_finished`.

        `from_ui_messages` splits the message into assistant turns at these step boundaries.
        """
        self._close_part()
        if self._is_step_finished:
            self._close_step()
        if not self._is_step_open:
            self._open_step()

    def _render_event(self, name: str, data: Json) -> None:
        """Emit the chunks for the event `name` with the payload `data`. `name` is not "content" or "thinking"."""
        match name:
            case "data":
                self._close_part()
                self._emit_chunk(f"data-{data['name']}", data=data["data"])
            case "file":
                self._begin_model_output()
                self._emit_chunk("file", mediaType=data["media_type"], url=data["url"])
            case "tool_arguments" if "tool_call" in self._visible_events:
                self._render_tool_arguments(data)
            case "tool_call" if "tool_call" in self._visible_events:
                self._begin_model_output()
                self._render_tool_call(data, _encode_tool_input(data["arguments"]), data.get("runs_on_server", False))
            case "approval_request":
                self._render_approval_request(data)
            case "approval_response":
                call_id = self._pending_call_ids.setdefault(data["id"], data["id"])
                reason_field = {"reason": data["reason"]} if "reason" in data else {}
                self._emit_chunk(
                    "tool-approval-response", approvalId=call_id, approved=data["approved"], **reason_field
                )
            case "browser_result":
                self._render_browser_result(data)
            case "metadata":
                self._metadata = data
            case "retry":
                self._emit_chunk("data-sse-chat-retry", data=data, transient=True)
            case "end":
                self._finish_run(data)
            case "tool_result":
                self._close_part()
                self._render_tool_result(data)
                self._is_step_finished = True
            case "done" | "cancelled" | "error":
                self._render_terminal_event(name, data)

    def _render_tool_arguments(self, delta: Json) -> None:
        call_id = self._streaming_call_ids.get(delta["id"])
        if call_id is None:
            self._begin_model_output()
            call_id = self._call_id_allocator.allocate_id(delta["id"])
            self._streaming_call_ids[delta["id"]] = call_id
            self._emit_chunk("tool-input-start", toolCallId=call_id, toolName=delta["name"])
        self._emit_chunk("tool-input-delta", toolCallId=call_id, inputTextDelta=delta["text"])

    def _render_tool_call(self, call: Json, tool_input: object, runs_on_server: bool) -> None:
        # Some vendors reuse an id in the next turn, and the client would treat the two calls as one.
        call_id = self._streaming_call_ids.pop(call["id"], None) or self._call_id_allocator.allocate_id(call["id"])
        fields = {"toolCallId": call_id, "toolName": call["name"], "input": tool_input}
        if runs_on_server or call.get("is_replayed"):
            fields["providerExecuted"] = True  # prevents the client from running the tool too
        if runs_on_server:
            self._pending_call_ids[call["id"]] = call_id
        self._emit_chunk("tool-input-available", **fields)

    def _has_tool_part(self, event: Json) -> bool:
        """Return whether the browser has a tool part for the call in `event`. A replay starts with an empty message."""
        if event["id"] in self._pending_call_ids or event["id"] in self._approval_call_ids:
            return True
        return bool(event.get("is_resumed")) and not self._should_replay

    def _render_approval_request(self, request: Json) -> None:
        """Emit the approval request. The call precedes it even if calls are hidden, since a user must review it."""
        if not self._has_tool_part(request):
            self._close_part()
            self._render_tool_call(request, _encode_tool_input(request["arguments"]), runs_on_server=True)
        call_id = self._pending_call_ids.pop(request["id"], request["id"])
        self._approval_call_ids.add(request["id"])
        self._emit_chunk("tool-approval-request", approvalId=call_id, toolCallId=call_id)

    def _render_tool_result(self, result: Json) -> None:
        """Emit the output, error or denial chunk for `result`, if the browser has a part for its tool call.

        If `_visible_events` excludes "tool_result", the output is `HIDDEN_TOOL_OUTPUT`. If it includes "tool_result"
        but not "tool_call", the call is emitted first, with an empty input.
        """
        is_output_visible = "tool_result" in self._visible_events
        if not self._has_tool_part(result):
            if result.get("is_denied") or not is_output_visible or "tool_call" in self._visible_events:
                return
            self._render_tool_call(result, {}, runs_on_server=True)
        call_id = self._pending_call_ids.pop(result["id"], result["id"])
        output = result["output"] if is_output_visible else HIDDEN_TOOL_OUTPUT
        if result.get("is_denied"):
            self._emit_chunk("tool-output-denied", toolCallId=call_id)
        elif result["is_error"]:
            self._emit_tool_error(call_id, output if isinstance(output, str) else serialize_json(output))
        else:
            self._emit_chunk("tool-output-available", toolCallId=call_id, output=output, providerExecuted=True)

    def _render_browser_result(self, result: Json) -> None:
        """Emit the chunk for `result`, the stored output of a tool that the browser ran."""
        if "tool_call" not in self._visible_events:
            return
        if result["is_error"]:
            self._emit_chunk("tool-output-error", toolCallId=result["id"], errorText=result["output"])
        else:
            self._emit_chunk("tool-output-available", toolCallId=result["id"], output=result["output"])

    def _emit_tool_error(self, call_id: str, error_text: str) -> None:
        self._emit_chunk("tool-output-error", toolCallId=call_id, errorText=error_text, providerExecuted=True)

    def _render_terminal_event(self, name: str, data: Json) -> None:
        self._finish_run(data)
        self._render_final_status(name, data)
        self._output.append(b"data: [DONE]\n\n")

    def _finish_run(self, data: Json) -> None:
        """Close the open parts and the step, and emit the citations in `data`. A stored `end` event does only this."""
        self._close_part()
        for call_id in self._pending_call_ids.values():
            self._emit_tool_error(call_id, _MISSING_TOOL_RESULT_MESSAGE)
        self._pending_call_ids.clear()
        self._part_count = 0  # as in the live stream of the next run, which has its own renderer
        self._render_citations(data.get("citations", ()))
        self._close_step()

    def _render_citations(self, citations: Iterable[Json]) -> None:
        for source_number, citation in enumerate(citations, 1):
            source_id = str(source_number)
            if citation["url"]:
                title_field = {"title": citation["title"]} if citation["title"] else {}
                self._emit_chunk("source-url", sourceId=source_id, url=citation["url"], **title_field)
            elif citation["title"]:
                self._emit_chunk("source-document", sourceId=source_id, mediaType="text/plain", title=citation["title"])

    def _render_final_status(self, name: str, data: Json) -> None:
        """Emit the `finish`, `abort` or `error` chunk for the terminal event `name`, with the usage from `data`."""
        metadata = self._build_final_metadata(name, data)
        if name == "done":
            # Versions 5 and 6 of the SDK reject other finish reasons, such as "interrupted".
            finish_reason = _SDK_FINISH_REASONS.get(data["finish_reason"], "other")
            self._emit_chunk("finish", finishReason=finish_reason, messageMetadata=metadata)
        elif data.get("reason") == "stop":
            self._emit_chunk("message-metadata", messageMetadata=metadata)
            self._emit_chunk("abort")
        else:  # an error, or a cancellation that the user did not request
            if metadata:  # sent first, because the client ignores every chunk after `error`
                self._emit_chunk("message-metadata", messageMetadata=metadata)
            self._emit_chunk("error", errorText=data.get("kind") or f"StreamCancelled ({data['reason']})")

    def _build_final_metadata(self, name: str, data: Json) -> Json:
        if self._metadata is not None:
            # The status is still "running" if the process died, or could not store the message.
            return (
                self._metadata | {"status": "interrupted"} if self._metadata["status"] == "running" else self._metadata
            )
        usage = {field: value for field, value in (data.get("usage") or {}).items() if value is not None}
        metadata: Json = {"usage": usage} if usage else {}
        if name == "done" and data.get("is_whole") is False:
            metadata["incomplete"] = True
        if data.get("reason") == "stop":
            metadata["stopped"] = True
        return metadata


def _prevent_browser_execution(event: bytes) -> bytes:
    """Return the replayed `event`, with a tool call marked so that the browser does not run one of its tools again."""
    name, _, data = event.partition(b" ")
    return b"tool_call " + dumps(loads(data) | {"is_replayed": True}) if name == b"tool_call" else event


def _encode_tool_input(arguments: str) -> Fragment | str:
    """Return `arguments` as a JSON value, or as a string if it is nested too deeply to parse and serialize."""
    value = parse_lenient_json(arguments)
    if value is UNPARSEABLE:
        return arguments
    json_text = serialize_json(value)
    return Fragment(json_text) if json_text else arguments
