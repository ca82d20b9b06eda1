"""The decoder for Chat Completions responses."""

import re
from typing import Any

from ..._framing.chunk_template import Envelope, PlainDelta
from ..._framing.lenient_json import coerce_dict, coerce_list, coerce_str
from ..._types.output import Json
from ..answer import Answer, ErrorFrame, required_text
from ..common_fields import add_search_citations, add_source_citation, has_error, is_flat_error, parse_usage
from ..decoder import Decoder
from ..generated_files import ANY_IMAGE_TYPE
from .reasoning_details import ReasoningDetailsAssembler
from .tool_calls import ToolCallAssembler

# The padding field has a random length, which hides the length of a token from eavesdroppers.
_PADDED_SUFFIX_PATTERN = re.compile(rb'(.*,"(?:obfuscation|p)":")[a-zA-Z0-9]*("\})')
_KNOWN_PAYLOAD_FIELDS = ("choices", "model", "usage", "object", "error", "obfuscation", "p")
_KNOWN_CHOICE_FIELDS = {"index", "delta", "message", "text", "finish_reason", "logprobs", "usage", "error"}
_KNOWN_DELTA_FIELDS = frozenset(
    ("role", "content", "refusal", "tool_calls", "function_call", "reasoning", "reasoning_content", "reasoning_details")
)


class CompletionsDecoder(Decoder):
    """The decoder for one Chat Completions response, streaming or non-streaming."""

    envelope = Envelope("choices", padded_suffixes=((_PADDED_SUFFIX_PATTERN, b"[a-zA-Z0-9]*+%b"),))

    def __init__(self, answer: Answer) -> None:
        super().__init__(answer)
        # Created once, to avoid an allocation for each token.
        self._plain_content_delta: PlainDelta = (b"content", answer.add_content)
        self._tool_call_assembler = ToolCallAssembler(answer)
        self._reasoning_assembler = ReasoningDetailsAssembler(answer)
        self._thinking_field = ""
        # The number of fields in the latest payload, and in the latest choice, whose metadata was read. A plain delta
        # with the same number of fields is assumed to repeat that metadata. 0 forces the metadata to be read again.
        self._payload_field_count = 0
        self._choice_field_count = 0

    def decode(self, payload: Json) -> PlainDelta | None:
        # This runs for each token that matches no chunk template, so the checks for the common case are inlined.
        choices = payload.get("choices")
        if not choices:
            if is_flat_error(payload):
                raise ErrorFrame(payload)
            self._read_metadata(payload)
            return None
        choice = choices[0]
        delta = choice.get("delta") or {}
        if len(choices) > 1:
            self._read_multiple_choices(payload, choices)
            return None

        plain_delta: PlainDelta | None = None
        content = delta.get("content") if len(delta) == 1 else None
        if type(content) is str and content:
            self.answer.add_content(content)
            plain_delta = self._plain_content_delta
        else:
            output_field_count = 0
            for field_name, value in delta.items():
                if value and field_name != "role":
                    output_field_count += 1
            message = choice.get("message")
            if output_field_count:
                plain_delta = self._read_delta(delta, is_complete_message=False)
                if output_field_count > 1:
                    plain_delta = None
                if message:  # The last chunk can have both a delta and a message.
                    self._tool_call_assembler.read_repeated_calls(coerce_list(message.get("tool_calls")))
            elif message:
                self._read_message(message)
            elif choice.get("text"):
                self._read_message({"content": choice["text"]})

        if not plain_delta or len(choice) != self._choice_field_count or choice.get("logprobs"):
            has_new_metadata = self._read_choice_metadata(choice)
            if has_new_metadata:
                plain_delta = None
        if (
            not self.answer.model
            or payload.get("usage")
            or "error" in payload
            or not plain_delta
            or len(payload) != self._payload_field_count
        ):
            self._read_metadata(payload)
        if "error" in choice and has_error(choice):
            raise ErrorFrame(choice)
        if finish_reason := choice.get("finish_reason"):
            self.answer.finish(coerce_str(finish_reason))
            return None
        return plain_delta

    def _read_multiple_choices(self, payload: Json, choices: list[Json]) -> None:
        """Read all `choices` of `payload` into `answer` as one response.

        The client never requests more than one choice, but some gateways put the text and each tool call in a separate
        choice.
        """
        self.decode({**payload, "choices": choices[:1]})
        for choice in choices[1:]:
            delta = choice.get("delta") or choice.get("message") or {}
            if self.answer.unfiltered_content:
                # Text has already been received, so more text would belong to an alternative response.
                delta = {"tool_calls": delta.get("tool_calls")}
            self._read_delta(delta, is_complete_message="delta" not in choice)
            finish_reason = choice.get("finish_reason")
            if delta.get("tool_calls") and finish_reason:
                self.answer.finish(coerce_str(finish_reason))

    def _read_choice_metadata(self, choice: Json) -> bool:
        """Read the usage, the log probabilities and the extra fields of `choice`. Return whether `extra` changed."""
        extra_field_names = choice.keys() - _KNOWN_CHOICE_FIELDS
        if "usage" in choice or any(map(choice.get, extra_field_names)):
            self._choice_field_count = 0
        else:
            self._choice_field_count = len(choice)
        self._read_usage(choice.get("usage"))
        has_extra_changed = False
        if extra_field_names:
            has_extra_changed = self.answer.add_extra({name: choice[name] for name in extra_field_names})
        if logprobs := choice.get("logprobs"):
            has_extra_changed |= self.answer.add_extra({"logprobs": logprobs})
        return has_extra_changed

    def _read_metadata(self, payload: Json) -> None:
        """Read the fields of `payload` other than `choices`. Raises ErrorFrame if one of them reports an error."""
        self.answer.model = self.answer.model or coerce_str(payload.get("model"))
        self._read_usage(payload.get("usage"))
        if "citations" in payload or "search_results" in payload:
            self._payload_field_count = 0
        else:
            self._payload_field_count = len(payload)
        for field_name in payload:
            if field_name[:2] == "x_":  # A vendor extension, such as `x_groq`, can contain usage or an error.
                self._payload_field_count = 0
                extension = coerce_dict(payload[field_name])
                self._read_usage(payload.get("usage") or extension.get("usage"))
                if has_error(extension):
                    raise ErrorFrame(extension)
        if has_error(payload):
            raise ErrorFrame(payload)
        base_response = coerce_dict(payload.get("base_resp"))
        if base_response.get("status_code"):
            raise ErrorFrame(base_response)
        add_search_citations(self.answer, payload)
        self.answer.set_extra(payload, *_KNOWN_PAYLOAD_FIELDS)

    def _read_usage(self, usage: object) -> None:
        if usage:
            self.answer.report_usage(parse_usage(coerce_dict(usage)))

    def _read_message(self, message: Json) -> None:
        """Read the complete `message` of a choice into `answer`.

        If deltas preceded `message`, only the output that they did not contain is read.
        """
        answer = self.answer
        if (answer.output_size or answer.unfiltered_content) and not self.has_complete_message:
            self._read_repeated_output(message)
            return
        self._read_delta(message, is_complete_message=True)
        self.has_complete_message = bool(answer.output_size) or "content" in message

    def _read_repeated_output(self, message: Json) -> None:
        """Read the content suffix, tool calls and annotations in `message` that the earlier deltas did not contain.

        Some gateways repeat the complete message after its deltas.
        """
        answer = self.answer
        if content := coerce_str(message.get("content")):
            received_text = "".join(answer.unfiltered_content)
            # Each repetition counts toward the response size limit, so that an infinite series of them fails.
            answer.track_state_size(received_text)
            if content.startswith(received_text) and len(content) > len(received_text):
                answer.add_content(content[len(received_text) :])
        self._tool_call_assembler.read_repeated_calls(coerce_list(message.get("tool_calls")))
        self._read_extra_delta_fields({"annotations": message.get("annotations")})

    def _read_delta(self, delta: Json, *, is_complete_message: bool) -> PlainDelta | None:
        """Read `delta` into `answer`, and return the `PlainDelta` for its last text field, or None.

        `is_complete_message` is True if `delta` is the `message` field of a choice, which has the format of a delta.
        """
        plain_delta = self._read_thinking(delta, is_complete_message)
        content = delta.get("content")
        if type(content) is list:
            self._read_content_parts(content)
        elif text := required_text(content):
            self.answer.add_content(text)
            plain_delta = self._plain_content_delta
        if not _KNOWN_DELTA_FIELDS.issuperset(delta):
            self._read_extra_delta_fields(delta)
        if refusal := delta.get("refusal"):
            self.answer.add_refusal(required_text(refusal))
        if fragments := delta.get("tool_calls"):
            for fragment in fragments:
                plain_delta = self._tool_call_assembler.read_fragment(fragment, is_complete_call=is_complete_message)
            return plain_delta if len(fragments) == 1 else None
        if function := delta.get("function_call"):
            self._tool_call_assembler.read_fragment({"function": function})
        return plain_delta

    def _read_extra_delta_fields(self, delta: Json) -> None:
        """Read the citations in `delta`, and add its fields that are not in `_KNOWN_DELTA_FIELDS` to `extra`."""
        for annotation in coerce_list(delta.get("annotations")):
            add_source_citation(self.answer, coerce_dict(coerce_dict(annotation).get("url_citation")))
        for field_name in delta.keys() - _KNOWN_DELTA_FIELDS:
            value = delta[field_name]
            if not value:
                continue
            if field_name == "images":
                self._collect_images(coerce_list(value))
            elif field_name == "audio":
                self.answer.files.add_audio_fragment(coerce_str(coerce_dict(value).get("data")))
                # Audio fragments cannot be concatenated as text, so they are collected in a list.
                value = [value]
            self.answer.add_extra({field_name: value}, is_output=field_name in ("images", "audio"))

    def _collect_images(self, parts: list[Any]) -> None:
        """Add the `image_url` of each of `parts`, which is a URL or an object with a `url`, to `answer.files`."""
        for part in parts:
            image = coerce_dict(part).get("image_url")
            self.answer.files.add_url(coerce_str(coerce_dict(image).get("url") or image), ANY_IMAGE_TYPE)

    def _read_thinking(self, delta: Json, is_complete_message: bool) -> PlainDelta | None:
        field_name = "reasoning_content" if delta.get("reasoning_content") else "reasoning"
        details_text = ""
        if details := delta.get("reasoning_details"):
            details_text = self._reasoning_assembler.read_details(details, is_complete_message=is_complete_message)
        thinking = delta.get(field_name)
        if thinking and type(thinking) is str:
            self._thinking_field = field_name
            self.answer.add_thinking(thinking)
            return field_name.encode(), self.answer.add_thinking
        # If the response has a thinking field, the text in `reasoning_details` duplicates it.
        if details_text and not self._thinking_field:
            self.answer.add_thinking(details_text)
        return None

    def _read_content_parts(self, parts: list[Any]) -> None:
        for part in parts:
            part_type = part.get("type") if isinstance(part, dict) else None
            if part_type == "thinking":
                thinking = part.get("thinking") or ""
                if not isinstance(thinking, str):
                    thinking = "".join(map(_get_part_text, thinking))
                if thinking:
                    self.answer.add_thinking(thinking)
            elif part_type == "image_url":
                self.answer.add_extra({"images": [part]}, is_output=True)
                self._collect_images([part])
            elif text := _get_part_text(part):
                self.answer.add_content(text)

    def state(self, call_ids: set[str]) -> Json:
        """Return the provider state to replay in later requests.

        The state contains the reasoning, and the `extra_content` field of each tool call whose id is in `call_ids`.
        """
        tool_calls = [tool_call for tool_call in self.answer.calls if tool_call.id in call_ids]
        return {
            "thinking": "".join(self.answer.thinking),
            "thinking_field": self._thinking_field,
            "reasoning_details": self._reasoning_assembler.build_json_object(),
            "tool_extras": {tool_call.id: tool_call.extra for tool_call in tool_calls if tool_call.extra},
        }


def _get_part_text(part: Any) -> str:
    return part if isinstance(part, str) else required_text(part.get("text"))
