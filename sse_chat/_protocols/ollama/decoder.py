"""The decoder for Ollama /api/chat responses."""

from ..._framing.lenient_json import coerce_str, find_token_count
from ..._types.output import Json
from ..._types.usage import Usage
from ..answer import ErrorFrame
from ..decoder import Decoder

_KNOWN_PAYLOAD_FIELDS = ("model", "message", "done", "done_reason", "prompt_eval_count", "eval_count", "logprobs")


class OllamaDecoder(Decoder):
    """The decoder for one Ollama response. A non-streaming response has the format of the last streamed payload."""

    def decode(self, payload: Json) -> None:
        answer = self.answer
        if "error" in payload:
            raise ErrorFrame(payload)
        message = payload.get("message") or {}
        if "thinking" in message:
            answer.add_thinking(message["thinking"])
        answer.add_content(message.get("content", ""))
        if "tool_calls" in message:
            for tool_call in message["tool_calls"] or ():
                self._read_tool_call(tool_call)
        if "images" in message:
            for image_data in message["images"] or ():
                answer.add_image(f"data:image/png;base64,{image_data}")
        if "logprobs" in payload:
            answer.add_extra({"logprobs": payload["logprobs"]})
        if not answer.model:
            answer.model = coerce_str(payload.get("model"))
        if payload.get("done"):
            self._read_metadata(payload)
            answer.ended = True

    def _read_tool_call(self, fields: Json) -> None:
        tool_call = self.answer.add_call(coerce_str(fields.get("id")), coerce_str(fields["function"].get("name")))
        self.answer.add_arguments(tool_call, fields["function"].get("arguments") or {})

    def _read_metadata(self, payload: Json) -> None:
        """Read the usage, the extra fields and the finish reason from the final `payload` into `answer`."""
        self._read_usage(payload)
        self.answer.set_extra(payload, *_KNOWN_PAYLOAD_FIELDS)
        self.answer.finish(coerce_str(payload.get("done_reason")))

    def _read_usage(self, payload: Json) -> None:
        input_tokens = find_token_count(payload.get("prompt_eval_count"))
        output_tokens = find_token_count(payload.get("eval_count"))
        if input_tokens is None and output_tokens is None:
            return
        prompt_tokens = input_tokens or 0
        completion_tokens = output_tokens or 0
        self.answer.report_usage(Usage(prompt_tokens, completion_tokens, prompt_tokens + completion_tokens))

    def state(self, call_ids: set[str]) -> Json:
        """Return the concatenated `answer.thinking` to replay in later requests. `call_ids` is unused."""
        return {"thinking": "".join(self.answer.thinking)}
