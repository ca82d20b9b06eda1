"""The workload options that only the benchmarks use."""

from dataclasses import dataclass

from sse_chat._bench.workload import ENGLISH_TOKENS, Workload

CHARACTERS_PER_JSON_DELTA = 4

_CHARACTERS_PER_JSON_ROW = 26
_FIRST_ROW_ID = 10_000
_VOCABULARY_BY_LANGUAGE = {
    "english": ENGLISH_TOKENS,
    "chinese": ("春天", "的", "花", "开了", "，", "我们", "一起", "去", "公园", "散步", "。"),
}


@dataclass(frozen=True, slots=True)
class BenchmarkWorkload(Workload):
    """A workload for `benchmarks.load_server`.

    Attributes:
        token_type: "content", "thinking", "tool" (the arguments of a tool call), "json" (content that is a JSON
            document), or "clock" (each token is the monotonic time at which the server wrote it).
        language: "english" or "chinese".
        repeat_count: The number of times that the text of each token is repeated within the token.
        framing: "chunked", "crlf" (CRLF line endings), "gzip", or "close" (closing the connection ends the body).
        envelope: How the JSON around the text differs between chunks: "padded" (trailing padding of varying length,
            as OpenAI sends), "fixed" (no difference), or "varying" (a different timestamp in each chunk).
    """

    token_type: str = "content"
    language: str = "english"
    repeat_count: int = 1
    framing: str = "chunked"
    envelope: str = "padded"

    def build_tokens(self) -> list[str]:
        """Return the text of each token, as `token_type`, `token_count`, `language` and `repeat_count` specify."""
        if self.token_type == "tool":
            return ['{"a":"', *["abcd"] * (self.token_count - 2), '"}']
        if self.token_type == "json":
            return self._build_json_tokens()
        vocabulary = _VOCABULARY_BY_LANGUAGE[self.language]
        return [token * self.repeat_count for token in self._cycle_vocabulary(vocabulary)]

    def _build_json_tokens(self) -> list[str]:
        """Return a JSON document with a `rows` array, split into approximately `token_count` tokens."""
        row_count = self.token_count * CHARACTERS_PER_JSON_DELTA // _CHARACTERS_PER_JSON_ROW
        rows = ",".join(f'{{"id":{_FIRST_ROW_ID + index},"name":"row"}}' for index in range(row_count))
        document = f'{{"rows":[{rows}]}}'
        offsets = range(0, len(document), CHARACTERS_PER_JSON_DELTA)
        return [document[offset : offset + CHARACTERS_PER_JSON_DELTA] for offset in offsets]
