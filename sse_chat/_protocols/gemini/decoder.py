"""The decoder for Gemini generateContent responses.

Each stream event has the format of a non-streaming response. The protocol has no end marker, so only a finish reason
shows that a response is complete.
"""

from dataclasses import dataclass

from ..._framing.lenient_json import coerce_dict, coerce_list, coerce_str, find_token_count
from ..._types.output import Json
from ..._types.usage import Usage
from ..answer import Answer, ErrorFrame, required_text
from ..decoder import Decoder
from ..tool_calls import PendingCall
from .streamed_call import StreamedCallAssembler

_NORMALIZED_FINISH_REASONS = {"STOP": "stop", "MAX_TOKENS": "length", "CONTINUATION": "length"}
_CONTENT_FILTER_REASON_PREFIXES = (
    "SAFETY",
    "RECITATION",
    "BLOCKLIST",
    "PROHIBITED_CONTENT",
    "SPII",
    "MODEL_ARMOR",
    "LANGUAGE",
    "IMAGE_",
)
_FAILURE_FINISH_REASONS = ("OTHER", "NO_IMAGE")


@dataclass(slots=True)
class _ContentPart:
    """One part of the response. Consecutive text parts without a `thoughtSignature` are merged into one instance."""

    fields: Json
    text_fragments: list[str]
    tool_call: PendingCall | None

    def is_replayable(self, call_ids: set[str]) -> bool:
        """Return whether this part can be replayed in later requests.

        Returns False for a tool call whose id is not in `call_ids`, and for a thinking part without `thoughtSignature`.
        """
        if self.tool_call is not None and self.tool_call.id not in call_ids:
            return False
        return "thoughtSignature" in self.fields or not self.fields.get("thought")

    def build_json_object(self) -> Json:
        """Return the part in the non-streaming format: `fields`, with `text_fragments` concatenated as `text`."""
        if "text" not in self.fields:
            return self.fields
        return {**self.fields, "text": "".join(self.text_fragments)}


class GeminiDecoder(Decoder):
    """The decoder for one Gemini response, streaming or non-streaming."""

    def __init__(self, answer: Answer) -> None:
        super().__init__(answer)
        self._parts: list[_ContentPart] = []
        self._last_usage: object = None
        self._call_assembler: StreamedCallAssembler | None = None

    def decode(self, payload: Json) -> None:
        answer = self.answer
        if payload.get("error"):
            raise ErrorFrame(payload)
        usage = payload.get("usageMetadata")
        if usage != self._last_usage:
            self._read_usage(coerce_dict(usage))
        candidate = (payload.get("candidates") or [{}])[0]
        if candidate.get("index"):
            # A nonzero index marks an alternative response, which the client never requests.
            return
        for part in (candidate.get("content") or {}).get("parts") or ():
            if "functionCall" in part and self._try_read_call_fragment(part):
                continue
            self._read_part(part)
        if not answer.model or candidate.keys() - ("content", "index"):
            self._read_metadata(payload, candidate)
            self.has_complete_message = "content" in candidate
        block_reason = coerce_str(coerce_dict(payload.get("promptFeedback")).get("blockReason"))
        if block_reason and not block_reason.endswith("UNSPECIFIED"):
            raise ErrorFrame({"code": "content_filter", "message": f"the prompt was blocked ({block_reason})"})

    def _try_read_call_fragment(self, part: Json) -> bool:
        """Read `part` if it is a fragment of a call with streamed arguments, and return whether it was consumed."""
        function = part["functionCall"]
        if function is None:
            return False
        assembler = self._call_assembler
        if assembler is None or not assembler.accepts_fragment(function):
            if not (function.get("willContinue") or function.get("partialArgs")):
                # An empty terminator can arrive after the call is complete, and is ignored.
                return not function and "text" not in part
            assembler = StreamedCallAssembler(self.answer, function)
            self._call_assembler = assembler
            self._parts.append(_ContentPart(assembler.part, [], assembler.tool_call))
        assembler.read_fragment(part)
        return True

    def _read_part(self, part: Json) -> None:
        answer = self.answer
        text = required_text(part.get("text"))
        if part.get("thought"):
            answer.add_thinking(text)
        else:
            answer.add_content(text)
        tool_call = None
        if function := part.get("functionCall"):
            tool_call = self._read_tool_call(function)
        elif (inline_data := part.get("inlineData")) and coerce_str(inline_data.get("mimeType")).startswith("image/"):
            if not part.get("thought"):  # An image in a thinking part is a draft.
                answer.add_image(f"data:{inline_data['mimeType']};base64,{inline_data['data']}")
        elif part.keys() - ("text", "thought", "thoughtSignature"):
            answer.add_extra({"parts": [part]}, is_output=True)
            if not part.get("thought"):
                self._collect_file(part)
        if self._parts and self._continues_last_part(part):
            self._parts[-1].text_fragments.append(text)
        else:
            fields = {**part, "text": ""} if "text" in part else part
            self._parts.append(_ContentPart(answer.track_state_size(fields), [text], tool_call))

    def _collect_file(self, part: Json) -> None:
        """Add the `inlineData` or the `fileData` of `part`, if it has one, to `answer.files`."""
        if inline_data := coerce_dict(part.get("inlineData")):
            self.answer.files.add_base64(coerce_str(inline_data.get("mimeType")), coerce_str(inline_data.get("data")))
        elif file_data := coerce_dict(part.get("fileData")):
            self.answer.files.add_url(coerce_str(file_data.get("fileUri")), coerce_str(file_data.get("mimeType")))

    def _read_tool_call(self, function: Json) -> PendingCall:
        tool_call = self.answer.add_call(coerce_str(function.get("id")), coerce_str(function.get("name")))
        self.answer.add_arguments(tool_call, function.get("args") or {})
        return tool_call

    def _continues_last_part(self, part: Json) -> bool:
        """Return whether the text of `part` can be appended to the last part.

        A `thoughtSignature` field must be replayed in its original part, so signed parts are never merged.
        """
        return "text" in part and "thoughtSignature" not in part and part.keys() == self._parts[-1].fields.keys()

    def _read_metadata(self, payload: Json, candidate: Json) -> None:
        """Read the model, extra fields, citations and finish reason from `payload` and `candidate` into `answer`."""
        answer = self.answer
        answer.model = coerce_str(payload.get("modelVersion")) or answer.model
        answer.set_extra({**payload, "id": payload.get("responseId")}, "candidates", "usageMetadata", "modelVersion")
        answer.set_extra(candidate, "content", "index", "finishReason", "logprobsResult")
        answer.add_extra({"logprobsResult": candidate.get("logprobsResult")})
        self._read_citations(candidate)
        self._read_finish_reason(candidate)

    def _read_citations(self, candidate: Json) -> None:
        grounding_metadata = coerce_dict(candidate.get("groundingMetadata"))
        for grounding_chunk in coerce_list(grounding_metadata.get("groundingChunks")):
            for citation in map(coerce_dict, coerce_dict(grounding_chunk).values()):
                self.answer.add_citation(citation.get("uri"), citation.get("title"), citation.get("text"))
        citation_metadata = coerce_dict(candidate.get("citationMetadata"))
        citations = coerce_list(citation_metadata.get("citationSources") or citation_metadata.get("citations"))
        for citation in map(coerce_dict, citations):
            self.answer.add_citation(citation.get("uri"), citation.get("title"))

    def _read_finish_reason(self, candidate: Json) -> None:
        finish_reason = coerce_str(candidate.get("finishReason"))
        if finish_reason in _NORMALIZED_FINISH_REASONS:
            self.answer.finish(_NORMALIZED_FINISH_REASONS[finish_reason])
        elif finish_reason.startswith(_CONTENT_FILTER_REASON_PREFIXES):
            self.answer.finish("content_filter")
        elif finish_reason in _FAILURE_FINISH_REASONS:
            self.answer.fail(finish_reason)
        elif finish_reason != "FINISH_REASON_UNSPECIFIED":
            self.answer.finish(finish_reason)

    def _read_usage(self, usage: Json) -> None:
        self._last_usage = usage
        input_tokens = find_token_count(usage.get("promptTokenCount"))
        output_tokens = find_token_count(usage.get("candidatesTokenCount"))
        reasoning_tokens = find_token_count(usage.get("thoughtsTokenCount"))
        if input_tokens is None and output_tokens is None and reasoning_tokens is None:
            return
        tool_input_tokens = find_token_count(usage.get("toolUsePromptTokenCount"))
        cached_tokens = find_token_count(usage.get("cachedContentTokenCount"))
        prompt_tokens = (input_tokens or 0) + (tool_input_tokens or 0)
        completion_tokens = (output_tokens or 0) + (reasoning_tokens or 0)
        # `totalTokenCount` minus the prompt tokens, if available, takes precedence over the sum of the output counts.
        reported_total_tokens = find_token_count(usage.get("totalTokenCount")) or 0
        if 0 < prompt_tokens < reported_total_tokens:
            completion_tokens = reported_total_tokens - prompt_tokens
        total_tokens = prompt_tokens + completion_tokens
        self.answer.report_usage(Usage(prompt_tokens, completion_tokens, total_tokens, cached_tokens, reasoning_tokens))

    def state(self, call_ids: set[str]) -> Json:
        """Return the parts to replay in later requests, without the tool calls whose id is not in `call_ids`.

        Returns {} if the parts have only `text` and `functionCall`, which a message represents without provider state.
        """
        stored_parts = [part.build_json_object() for part in self._parts if part.is_replayable(call_ids)]
        if not any(stored_part.keys() - ("text", "functionCall") for stored_part in stored_parts):
            return {}
        stored_ids = [part.tool_call.id for part in self._parts if part.tool_call and part.tool_call.id in call_ids]
        return {"parts": stored_parts, "call_ids": stored_ids}
