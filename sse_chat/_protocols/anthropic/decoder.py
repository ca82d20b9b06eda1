"""The decoder for Anthropic Messages responses."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from ..._framing.chunk_template import Envelope, PlainDelta
from ..._framing.lenient_json import coerce_dict, coerce_list, coerce_str, parse_lenient_json
from ..._types.output import Json
from ..answer import Answer, ErrorFrame, required_text
from ..common_fields import has_error, is_flat_error
from ..decoder import Decoder
from ..tool_calls import PendingCall, normalize_arguments_json
from .request import THINKING_BLOCK_TYPES
from .usage import UsageAccumulator

# A delta event can have a variable number of spaces after each of its last two closing braces.
_PADDED_SUFFIX_PATTERN = re.compile(rb"(\}) *(\}) *")
_PORTABLE_BLOCK_TYPES = ("text", "tool_use")
"""The block types that a message can represent without provider state."""
_MODEL_SPECIFIC_BLOCK_TYPES = (*THINKING_BLOCK_TYPES, "connector_text", "tool_use")
"""The block types that become invalid when a fallback model continues the response."""
_TEXT_FIELD_BY_DELTA_TYPE = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "input_json_delta": "partial_json",
    "signature_delta": "signature",
    "compaction_delta": "content",
}


@dataclass(slots=True)
class _ContentBlock:
    """A content block: the fields of its start event, and the fragments received for each streamed field."""

    initial_fields: Json
    fragments_by_field: dict[str, list[str]] = field(default_factory=dict)
    tool_call: PendingCall | None = None
    citations: list[Json] = field(default_factory=list)
    is_excluded: bool = False
    """Whether the API would reject this block in a history."""

    def has_type(self, *block_types: str) -> bool:
        return self.initial_fields.get("type") in block_types

    def is_replayable(self, call_ids: set[str]) -> bool:
        """Return whether this block can be replayed in later requests.

        Returns False if `is_excluded` is set, or if the block is a tool call whose id is not in `call_ids`, the ids of
        the delivered tool calls.
        """
        if self.is_excluded:
            return False
        return self.tool_call is None or self.tool_call.id in call_ids

    def build_json_object(self) -> Json:
        """Return the block in the non-streaming format: `initial_fields` merged with the concatenated fragments."""
        block = {**self.initial_fields}
        for field_name, fragments in self.fragments_by_field.items():
            if fragments:
                block[field_name] = "".join(fragments)
        if self.citations:
            block["citations"] = self.citations
        if self.tool_call:
            block["id"] = self.tool_call.id
            block["partial_json"] = self.tool_call.arguments
        if arguments := block.pop("partial_json", ""):
            block["input"] = coerce_dict(parse_lenient_json(normalize_arguments_json(arguments)))
        return block


class MessagesDecoder(Decoder):
    """The decoder for one Messages response, streaming or non-streaming."""

    envelope = Envelope(padded_suffixes=((_PADDED_SUFFIX_PATTERN, b" *+%b *+"),))

    def __init__(self, answer: Answer) -> None:
        super().__init__(answer)
        self._blocks: list[_ContentBlock] = []
        self._blocks_by_index: dict[object, _ContentBlock] = {}
        self._usage_accumulator = UsageAccumulator()
        # The index in `_blocks` of the first block after the latest `fallback` block.
        self._current_model_start_index = 0

    def decode(self, payload: Json) -> PlainDelta | None:
        event_type = payload.get("type")
        if event_type == "content_block_delta":
            return self._read_delta(payload.get("index"), payload["delta"])
        if event_type == "content_block_start":
            self._start_block(payload.get("index"), payload["content_block"])
        elif event_type == "content_block_stop":
            if payload.get("incomplete"):
                self._mark_block_incomplete(self._blocks_by_index[payload.get("index")])
        elif event_type == "message_start":
            self._read_response(payload["message"])
        elif event_type == "message_delta":
            self._read_usage(coerce_dict(payload.get("usage")))
            self._read_metadata(coerce_dict(payload.get("delta")))
            self.answer.set_extra(payload, "type", "delta", "usage")
        elif event_type == "message_stop":
            self.answer.ended = True
        elif has_error(payload) or is_flat_error(payload):
            raise ErrorFrame(payload)
        elif isinstance(payload.get("content"), list):
            self.has_complete_message = True
            self._read_response(payload)
        return None

    def _read_delta(self, index: object, delta: Json) -> PlainDelta | None:
        if delta.get("type") == "citations_delta":
            self._read_citation_delta(index, coerce_dict(delta.get("citation")))
        field_name = _TEXT_FIELD_BY_DELTA_TYPE.get(delta.get("type", ""))
        if field_name is None:
            return None
        if field_name == "partial_json":
            block = self._blocks_by_index[index]
        else:
            # Text is delivered even if its block had no start event.
            block = self._blocks_by_index.get(index) or _ContentBlock({})
        handle_text = self._get_delta_handler(block, field_name)
        if encrypted_content := coerce_str(delta.get("encrypted_content")):
            block.fragments_by_field["encrypted_content"] = [self.answer.track_state_size(encrypted_content)]
        # The summary (`content`) in a compaction delta is optional. The other text fields are required.
        text = required_text(delta.get(field_name) if field_name == "content" else delta[field_name])
        if text:
            handle_text(text)
        return field_name.encode(), handle_text

    def _get_delta_handler(self, block: _ContentBlock, field_name: str) -> Callable[[str], object]:
        """Return the function that processes each text fragment of the field `field_name` of `block`."""
        answer = self.answer
        if block.tool_call and field_name == "partial_json":
            return partial(answer.add_arguments, block.tool_call)
        forward_text: Callable[[str], object]
        if field_name == "text":
            forward_text = answer.add_content
        elif field_name == "thinking":
            forward_text = answer.add_thinking
        else:
            # The other fields, such as signatures and the input of server-side tools, are stored but not delivered.
            forward_text = self._record_progress
        # Bound here, because `handle_text` runs for each token.
        store_text = block.fragments_by_field.setdefault(field_name, []).append

        def handle_text(text: str) -> None:
            forward_text(text)
            store_text(text)

        return handle_text

    def _record_progress(self, text: str) -> None:
        """Add the size of the non-output `text` to `answer.state_size`, and increment `answer.activity_count`."""
        self.answer.track_state_size(text)
        self.answer.activity_count += 1

    def _read_citation_delta(self, index: object, citation: Json) -> None:
        if not citation:
            return
        self._read_citation(citation)
        block = self._blocks_by_index.get(index) or _ContentBlock({})
        block.citations.append(self.answer.track_state_size(citation))

    def _read_citation(self, citation: Json) -> None:
        url = citation.get("url") or citation.get("source")
        title = citation.get("title") or citation.get("document_title")
        self.answer.add_citation(url, title, citation.get("cited_text"))

    def _start_block(self, index: object, fields: Json) -> None:
        block_type = fields.get("type")
        block = _ContentBlock(self.answer.track_state_size(fields))
        self._blocks.append(block)
        self._blocks_by_index[index] = block
        self.answer.activity_count += 1
        for citation in coerce_list(fields.get("citations")):
            self._read_citation(coerce_dict(citation))
        if block_type == "tool_use":
            block.tool_call = self._read_tool_call(fields)
        elif block_type in ("text", "thinking") and fields.get(block_type):
            self._read_delta(index, {"type": f"{block_type}_delta", block_type: fields[block_type]})
        elif block_type == "fallback":
            self._switch_model(coerce_str(coerce_dict(fields.get("to")).get("model")))

    def _read_tool_call(self, tool_use: Json) -> PendingCall:
        tool_call = self.answer.add_call(coerce_str(tool_use.get("id")), coerce_str(tool_use.get("name")))
        if tool_use.get("input"):
            self.answer.add_arguments(tool_call, tool_use["input"])
            tool_call.has_placeholder_arguments = True
        return tool_call

    def _switch_model(self, model: str) -> None:
        """Set `answer.model` to the fallback `model`, and discard the previous model's tool calls and reasoning."""
        self.answer.model = model or self.answer.model
        for block in self._blocks[self._current_model_start_index :]:
            if block.has_type(*_MODEL_SPECIFIC_BLOCK_TYPES):
                block.is_excluded = True
            if block.tool_call:
                block.tool_call.is_discarded = True
        self._current_model_start_index = len(self._blocks)

    @staticmethod
    def _mark_block_incomplete(block: _ContentBlock) -> None:
        # Text has already been delivered, so a text block stays in the history.
        block.is_excluded = not block.has_type("text")
        if block.tool_call:
            block.tool_call.is_truncated = True

    def _read_response(self, response: Json) -> None:
        """Read the model, usage, content blocks and metadata of `response` into `answer`.

        `response` is a non-streaming response, or the `message` of a `message_start` event, which has the same format.
        """
        self.answer.model = coerce_str(response.get("model"))
        self._read_usage(coerce_dict(response.get("usage")))
        for index, block_fields in enumerate(response.get("content") or ()):
            self._start_block(index, block_fields)
        self._read_metadata(response)

    def _read_metadata(self, fields: Json) -> None:
        """Read the extra fields, the finish reason and the refusal explanation from `fields` into `answer`."""
        self.answer.set_extra(fields, "type", "role", "model", "content", "usage", "stop_reason")
        self.answer.finish(coerce_str(fields.get("stop_reason")))
        explanation = coerce_str(coerce_dict(fields.get("stop_details")).get("explanation"))
        if explanation and self.answer.finish_reason == "content_filter":
            self.answer.refusal[:] = [explanation]

    def _read_usage(self, usage: Json) -> None:
        if total_usage := self._usage_accumulator.add_report(usage):
            self.answer.report_usage(total_usage)
        self.answer.set_extra({"server_tool_use": usage.get("server_tool_use"), "iterations": usage.get("iterations")})

    def get_final_extra(self) -> Json:
        """Return `{"content": blocks}` with the blocks that have no `ChatResult` field, such as server-side calls."""
        extra_blocks = [
            block.build_json_object()
            for block in self._blocks
            if not block.has_type(*_PORTABLE_BLOCK_TYPES, *THINKING_BLOCK_TYPES)
        ]
        return {"content": extra_blocks or None}

    def state(self, call_ids: set[str]) -> Json:
        """Return the blocks to replay in later requests, without the tool calls whose id is not in `call_ids`.

        Returns {} if every block has one of `_PORTABLE_BLOCK_TYPES`, which a message represents without provider state.
        """
        if all(block.has_type(*_PORTABLE_BLOCK_TYPES) for block in self._blocks):
            return {}
        blocks = [block.build_json_object() for block in self._blocks if block.is_replayable(call_ids)]
        return {"blocks": [block for block in blocks if _is_replayable(block)]}


def _is_replayable(block: Json) -> bool:
    """Return whether the API accepts `block` in a history. It rejects unsigned `thinking` and blank `text` blocks."""
    match block.get("type"):
        case "thinking":
            return bool(block.get("signature"))
        case "text":
            return bool(coerce_str(block.get("text")).strip())
    return True
