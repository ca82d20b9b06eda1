"""The decoder for OpenAI Responses API responses."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from ..._framing.chunk_template import Envelope, PlainDelta
from ..._framing.lenient_json import coerce_dict, coerce_list, coerce_str
from ..._types.output import Json
from ..._types.results import COMPLETE_FINISH_REASONS
from ..answer import Answer, ErrorFrame, required_text
from ..common_fields import add_search_citations, has_error, is_flat_error, parse_usage
from ..decoder import Decoder
from ..generated_files import ANY_IMAGE_TYPE
from ..tool_calls import PendingCall, normalize_arguments_json
from .client_tools import convert_custom_call, find_calls_without_output, remove_trailing_thinking

_THINKING_DELTA_EVENT_TYPES = (
    "response.reasoning_summary_text.delta",
    "response.reasoning_text.delta",
    "response.reasoning.delta",
)
_TERMINAL_EVENT_TYPES = ("response.completed", "response.incomplete", "response.failed", "response.done")
_KNOWN_RESPONSE_FIELDS = ("object", "model", "usage", "output", "status", "error", "instructions", "tools")

# Consecutive delta events also differ in their sequence number, which can precede or follow the text, and in their
# random padding.
_NUMBERED_PREFIX_PATTERN = re.compile(rb'(.*[,{]"sequence_number":)\d+(,.*)')
_PADDING_REGEX = rb'(.*,"obfuscation":")[a-zA-Z0-9]*'
_PADDED_SUFFIX_PATTERN = re.compile(_PADDING_REGEX + rb'("\})')
_PADDED_NUMBERED_SUFFIX_PATTERN = re.compile(_PADDING_REGEX + rb'("(?:,"output_index":\d+)?,"sequence_number":)\d+\}')


@dataclass(slots=True)
class _OutputItem:
    """The decoding state of one output item."""

    content_start_index: int
    """The number of content deltas that belonged to finished items when this item started."""
    thinking_start_index: int
    """The number of thinking deltas that belonged to finished items when this item started."""
    tool_call: PendingCall | None = None
    final_fields: Json = field(default_factory=dict)
    """The complete item, or {} until the item is finished."""
    is_commentary: bool = False
    """Whether the item is a message whose text is delivered as thinking."""

    def matches_tool_call(self, fields: Json) -> bool:
        """Return whether `fields`, a finished `function_call` item, describes the same call as `self.tool_call`.

        Some servers assign the same output index or the same call id to several items.
        """
        if self.tool_call is None:
            return False
        if not self.final_fields:
            return True
        has_different_id = self.final_fields.get("id") != fields.get("id")
        if has_different_id and self.final_fields.get("arguments") != fields.get("arguments"):
            return False
        return "call_id" not in fields or fields["call_id"] == self.tool_call.id

    def is_replayable(self, call_ids: set[str]) -> bool:
        """Return whether this item can be replayed in later requests.

        Returns False if `final_fields` is empty, or if the item is a tool call whose id is not in `call_ids`, the ids
        of the delivered tool calls.
        """
        if not self.final_fields:
            return False
        return self.tool_call is None or self.tool_call.id in call_ids

    def build_json_object(self) -> Json:
        """Return `final_fields`. For a tool call, `call_id` and `arguments` are the values from `tool_call`."""
        if self.tool_call is None:
            return self.final_fields
        arguments = normalize_arguments_json(self.tool_call.arguments) or "{}"
        return {**self.final_fields, "call_id": self.tool_call.id, "arguments": arguments}


class ResponsesDecoder(Decoder):
    """The decoder for one Responses API response, streaming or non-streaming."""

    envelope = Envelope(
        counter_prefix=_NUMBERED_PREFIX_PATTERN,
        padded_suffixes=(
            (_PADDED_SUFFIX_PATTERN, b"[a-zA-Z0-9]*+%b"),
            (_PADDED_NUMBERED_SUFFIX_PATTERN, rb"[a-zA-Z0-9]*+%b(?:0|[1-9]\d*+)\}"),
        ),
    )

    def __init__(self, answer: Answer) -> None:
        super().__init__(answer)
        self._items: list[_OutputItem] = []
        # The keys are output indexes and item ids, because servers send one or both, and ("call", call_id) tuples.
        self._items_by_key: dict[object, _OutputItem] = {}
        # The (item key, summary index) of the latest thinking delta.
        self._current_summary: tuple[object, object] | None = None
        # The number of content deltas and of thinking deltas that belong to finished items.
        self._finished_content_count = 0
        self._finished_thinking_count = 0

    def decode(self, payload: Json) -> PlainDelta | None:
        handle_text = self._get_delta_handler(payload)
        if handle_text is None:
            self._read_event(payload)
            return None
        text = required_text(payload["delta"])
        if not text:
            return None
        if handle_text == self.answer.add_thinking:
            self._separate_summaries(payload.get("item_id"), payload.get("summary_index"))
        handle_text(text)
        if payload.get("logprobs"):
            return None
        return b"delta", handle_text

    def _get_delta_handler(self, payload: Json) -> Callable[[str], object] | None:
        """Return the function that processes `payload["delta"]`, or None if the event has no text to deliver."""
        answer = self.answer
        event_type = payload.get("type")
        if event_type == "response.output_text.delta":
            return answer.add_thinking if self._is_commentary_event(payload) else answer.add_content
        if event_type in _THINKING_DELTA_EVENT_TYPES:
            return answer.add_thinking
        if event_type == "response.function_call_arguments.delta":
            item = self._find_item(payload.get("output_index"), payload.get("item_id")) or self._items[-1]
            return partial(answer.add_arguments, item.tool_call) if item.tool_call else None
        if event_type == "response.refusal.delta":
            return answer.add_refusal
        return None

    def _is_commentary_item(self, fields: Json) -> bool:
        """Return whether `fields["phase"]` is "commentary" and `answer.expects_json` is True.

        Such an output item is a progress message, whose text would corrupt the requested JSON.
        """
        return self.answer.expects_json and fields.get("phase") == "commentary"

    def _is_commentary_event(self, payload: Json) -> bool:
        if not (self.answer.expects_json and self._items):
            return False
        item = self._find_item(payload.get("output_index"), payload.get("item_id")) or self._items[-1]
        return item.is_commentary

    def _separate_summaries(self, item_key: object, summary_index: object) -> None:
        """Add a paragraph break to `answer.thinking` between two reasoning summaries of the same item.

        The API sends no separator. A new summary starts if the previous thinking delta had the same `item_key` and a
        different `summary_index`.
        """
        if self._current_summary:
            previous_item_key, previous_summary_index = self._current_summary
            if previous_item_key == item_key and previous_summary_index != summary_index:
                self.answer.add_thinking("\n\n")
        self._current_summary = (item_key, summary_index)

    def _read_event(self, payload: Json) -> None:
        """Dispatch `payload`, which is not a text delta, by its `type`. Raises ErrorFrame if it reports an error."""
        answer = self.answer
        event_type = payload.get("type")
        if event_type == "response.output_item.added":
            self._start_item(payload.get("output_index"), convert_custom_call(payload["item"]))
        elif event_type == "response.output_item.done":
            self._finish_item(payload.get("output_index"), convert_custom_call(payload["item"]))
        elif event_type == "response.function_call_arguments.done":
            item = self._find_item(payload.get("output_index"), payload.get("item_id"))
            if item and item.tool_call:
                self._replace_arguments(item.tool_call, payload.get("arguments"))
        elif event_type == "response.output_text.done":
            has_deltas = len(answer.unfiltered_content) != self._finished_content_count
            if not has_deltas and not self._is_commentary_event(payload):
                answer.add_content(required_text(payload.get("text")))
        elif event_type == "response.output_text.annotation.added":
            self._read_citation(coerce_dict(payload.get("annotation")))
        elif event_type == "response.created":
            answer.model = coerce_str(coerce_dict(payload.get("response")).get("model"))
        elif event_type in _TERMINAL_EVENT_TYPES:
            self._read_response(coerce_dict(payload.get("response")), event_type.removeprefix("response."))
            answer.ended = True
        elif isinstance(payload.get("output"), list):
            self.has_complete_message = True
            self._read_response(payload, event_status="")
        elif has_error(payload) or is_flat_error(payload):
            raise ErrorFrame(payload)
        elif "_call" in coerce_str(event_type):
            # A server-side tool is running, which counts as progress.
            answer.activity_count += 1

    def _find_item(self, output_index: object, item_id: object) -> _OutputItem | None:
        return self._items_by_key.get(item_id) or self._items_by_key.get(output_index)

    def _start_item(self, output_index: object, fields: Json) -> _OutputItem:
        item = _OutputItem(self._finished_content_count, self._finished_thinking_count)
        self._items.append(item)
        item.is_commentary = self._is_commentary_item(fields)
        for key in (output_index, fields.get("id")):
            if key not in (None, ""):
                self.answer.track_state_size(key)
                self._items_by_key[key] = item
        # Each item has a fixed cost, so that an infinite series of empty items reaches the response size limit.
        self.answer.track_state_size("")
        if fields.get("type") == "function_call":
            item.tool_call = self._read_tool_call(fields)
            if item.tool_call.id:
                self._items_by_key["call", item.tool_call.id] = item
        return item

    def _read_tool_call(self, fields: Json) -> PendingCall:
        tool_call = self.answer.add_call(coerce_str(fields.get("call_id")), coerce_str(fields.get("name")))
        if fields.get("arguments"):
            self.answer.add_arguments(tool_call, fields["arguments"])
            tool_call.has_placeholder_arguments = True
        return tool_call

    def _finish_item(self, output_index: object, fields: Json) -> None:
        """Store `fields` as the final value of an output item, and read the output that its deltas did not contain.

        The item is looked up by the `call_id` or `id` in `fields`, or else by `output_index`, and is created if absent.
        """
        item_type = fields.get("type")
        item = self._items_by_key.get(("call", fields.get("call_id")))
        if item is None:
            item = self._find_item(output_index, fields.get("id"))
        if item is None or (item_type == "function_call" and not item.matches_tool_call(fields)):
            item = self._start_item(output_index, fields)
        was_finished = bool(item.final_fields)
        item.final_fields = self.answer.track_state_size(fields)
        if item.tool_call:
            self._finish_tool_call(item.tool_call, fields)
        elif was_finished:
            return
        elif item_type == "message" and not item.is_commentary:
            self._finish_message_item(item, fields)
        elif item_type == "reasoning" or item.is_commentary:
            self._finish_thinking_item(item, fields)
        elif item_type == "image_generation_call" and fields.get("result"):
            image_format = fields.get("output_format") or "png"
            self.answer.add_image(f"data:image/{image_format};base64,{fields['result']}")
        else:
            self.answer.add_extra({"output": [fields]})
            if item_type == "code_interpreter_call":
                for output in map(coerce_dict, coerce_list(fields.get("outputs"))):
                    if output.get("type") == "image":
                        self.answer.files.add_url(coerce_str(output.get("url")), ANY_IMAGE_TYPE)

    def _finish_tool_call(self, tool_call: PendingCall, fields: Json) -> None:
        tool_call.id = coerce_str(fields.get("call_id")) or tool_call.id
        tool_call.name = coerce_str(fields.get("name")) or tool_call.name
        tool_call.is_truncated = fields.get("status") == "incomplete"
        self._replace_arguments(tool_call, fields.get("arguments"))

    def _replace_arguments(self, tool_call: PendingCall, arguments: object) -> None:
        """Replace `tool_call.fragments` with the final `arguments`.

        Does nothing if `arguments` is empty, or if it is the placeholder "{}" and `tool_call` already has fragments.
        """
        if arguments and (arguments != "{}" or not tool_call.fragments):
            tool_call.fragments.clear()
            self.answer.add_arguments(tool_call, arguments)

    def _finish_message_item(self, item: _OutputItem, fields: Json) -> None:
        answer = self.answer
        if len(answer.unfiltered_content) == item.content_start_index:
            self._read_content_parts(fields)
        self._finished_content_count = len(answer.unfiltered_content)
        self._read_citations(fields)
        for part in fields.get("content") or ():
            answer.add_extra({"logprobs": part.get("logprobs") or None})

    def _finish_thinking_item(self, item: _OutputItem, fields: Json) -> None:
        answer = self.answer
        if len(answer.thinking) == item.thinking_start_index:
            for summary_index, part in enumerate(fields.get("summary") or ()):
                self._separate_summaries(item, summary_index)
                answer.add_thinking(required_text(part.get("text")))
            for part in fields.get("content") or ():
                answer.add_thinking(required_text(part.get("text")))
        self._finished_thinking_count = len(answer.thinking)

    def _read_content_parts(self, message: Json) -> None:
        for part in message.get("content") or ():
            if text := required_text(part.get("text")):
                self.answer.add_content(text)
            elif refusal := required_text(part.get("refusal")):
                self.answer.add_refusal(refusal)

    def _read_citations(self, message: Json) -> None:
        for part in coerce_list(message.get("content")):
            for annotation in coerce_list(coerce_dict(part).get("annotations")):
                self._read_citation(coerce_dict(annotation))

    def _read_citation(self, annotation: Json) -> None:
        title = annotation.get("title") or annotation.get("filename")
        self.answer.add_citation(annotation.get("url"), title, annotation.get("content"))

    def _read_response(self, response: Json, event_status: str) -> None:
        """Read the model, usage, output items and finish reason of `response` into `answer`.

        `response` is a non-streaming response, or the `response` field of a terminal event, which has the same format.
        `event_status` is the status in the type of the terminal event, such as "completed", or "" if there is none.
        """
        answer = self.answer
        answer.model = coerce_str(response.get("model")) or answer.model
        answer.report_usage(parse_usage(coerce_dict(response.get("usage"))))
        answer.set_extra(response, *_KNOWN_RESPONSE_FIELDS)
        output_items = [convert_custom_call(fields) for fields in response.get("output") or ()]
        if any(item.final_fields for item in self._items):
            self._read_repeated_output(output_items)
        else:
            for output_index, fields in enumerate(output_items):
                self._finish_item(output_index, fields)
        add_search_citations(answer, response)
        if has_error(response):
            raise ErrorFrame({"error": response["error"]})
        self._read_finish_reason(response, event_status, output_items)

    def _read_repeated_output(self, output_items: list[Json]) -> None:
        """Read the text, tool calls, citations and images in `output_items` that the stream did not contain.

        `output_items` is from a terminal event, whose item indexes and ids can differ from the streamed ones.
        """
        is_text_missing = not self.answer.unfiltered_content
        are_images_missing = "images" not in self.answer.extra
        self._read_repeated_calls([fields for fields in output_items if fields.get("type") == "function_call"])
        for fields in output_items:
            if fields.get("type") == "message" and not self._is_commentary_item(fields):
                if is_text_missing:
                    self._read_content_parts(fields)
                self._read_citations(fields)
            elif fields.get("type") == "image_generation_call" and are_images_missing:
                self._finish_item(None, {**fields, "id": None})

    def _read_repeated_calls(self, repeated_calls: list[Json]) -> None:
        """Read `repeated_calls`, the `function_call` items of a terminal event, into `answer`.

        An item is skipped if it differs only in `call_id` from the streamed call at the same index.
        """
        streamed_calls = [item.tool_call for item in self._items if item.tool_call]
        for index, fields in enumerate(repeated_calls):
            if index < len(streamed_calls) and _differs_only_in_call_id(streamed_calls[index], fields):
                continue
            self._finish_item(None, fields)

    def _read_finish_reason(self, response: Json, event_status: str, output_items: list[Json]) -> None:
        answer = self.answer
        if event_status in ("failed", "incomplete"):
            status = event_status
        else:
            status = coerce_str(response.get("status")) or event_status
        if status == "incomplete":
            answer.finish(coerce_str(coerce_dict(response.get("incomplete_details")).get("reason")) or "length")
            # The reported reason must not make an incomplete response appear complete.
            if answer.finish_reason is None or answer.finish_reason in COMPLETE_FINISH_REASONS:
                answer.finish(status)
        elif status in ("completed", "done"):
            all_items = [item.final_fields for item in self._items] + output_items
            has_unsupported_call = bool(find_calls_without_output(all_items))
            answer.finish("tool_calls" if has_unsupported_call else "stop")
        elif status in ("queued", "in_progress"):
            answer.finish("failed")
        else:
            answer.finish(status)

    def state(self, call_ids: set[str]) -> Json:
        """Return the items to replay in later requests, without the tool calls whose id is not in `call_ids`.

        Returns {} if a message can represent every item without provider state.
        """
        stored_items = [item.build_json_object() for item in self._items if item.is_replayable(call_ids)]
        remove_trailing_thinking(stored_items)
        if all(_is_portable_item(fields) for fields in stored_items):
            return {}
        return {"items": stored_items}


def _differs_only_in_call_id(tool_call: PendingCall, fields: Json) -> bool:
    """Return whether `fields`, an output item, has the `name` and `arguments` of `tool_call` but another `call_id`."""
    has_same_function = tool_call.name == fields.get("name") and tool_call.arguments == fields.get("arguments")
    return has_same_function and tool_call.id != fields.get("call_id")


def _is_portable_item(fields: Json) -> bool:
    """Return whether `fields`, an output item, can be represented in an assistant message without provider state."""
    return fields.get("type") in ("message", "function_call") and "phase" not in fields
