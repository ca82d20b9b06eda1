"""Helpers that decode a response body without a network connection, for property tests and the fuzzer."""

from itertools import pairwise
from types import SimpleNamespace

import orjson

from sse_chat import ChatError, ChatResult, providers
from sse_chat._framing.http_body import Inflater
from sse_chat._framing.json_framing import JsonFraming
from sse_chat._protocols.answer import Answer, ErrorFrame
from sse_chat._protocols.error_classification import classify_vendor_error, parse_vendor_error
from sse_chat._protocols.response_parser import ResponseParser
from sse_chat._protocols.retry_after import parse_retry_after
from sse_chat._protocols.think_tags import ThinkTagSplitter
from sse_chat._types.secrets import Redactor

PROVIDER_BY_PATH = {
    "/chat/completions": providers.OpenAI,
    "/messages": providers.Anthropic,
    "/responses": providers.OpenAIResponses,
    "/api/chat": providers.Ollama,
    "/models/m:streamGenerateContent": providers.GeminiNative,
    "/model/m/converse-stream": providers.Bedrock,
}


def split_body_at_offsets(body, offsets):
    """Split `body` at each of `offsets`, taken modulo `len(body) + 1`. The returned chunks may be empty."""
    boundaries = [0, *sorted(offset % (len(body) + 1) for offset in offsets), len(body)]
    return [body[start:end] for start, end in pairwise(boundaries)]


def _ignore_payload(payload):
    """Discard `payload`. Passing any `on_chunk` callback to ResponseParser disables chunk templates."""


def _feed_chunks(parser, chunks):
    """Pass `chunks` and then EOF to the framing of `parser`. Ignore all input after the end marker."""
    framing = parser.framing
    answer = parser.answer
    for chunk in chunks:
        if not answer.ended:
            framing.parse_lines(framing.split_lines(chunk))
    if not answer.ended:
        framing.parse_lines(framing.flush_lines())
    if not answer.ended:
        framing.handle_eof()


def decode_response(path, chunks, use_chunk_templates=True, think_tags=False, streamed=True):
    """Decode `chunks` with the protocol that `path` selects in `PROVIDER_BY_PATH`, and return a dict of the fields.

    `use_chunk_templates` and `think_tags` enable those parser features. If `streamed` is false, the body is parsed with
    JsonFraming.

    The "error" item is the class name of the ChatError, or None. Exceptions of other types propagate. Also assert
    that the deltas are non-empty and concatenate to the content, and that the result is serializable as JSON.
    """
    provider_class = PROVIDER_BY_PATH[path]
    deltas = []
    cancellation = SimpleNamespace(reason=None)  # a token that is never cancelled
    answer = Answer(cancellation, deltas.append, None, ThinkTagSplitter() if think_tags else None)
    parser = ResponseParser(
        provider_class.framing if streamed else JsonFraming,
        provider_class.decoder(answer),
        None if use_chunk_templates else _ignore_payload,
    )
    try:
        _feed_chunks(parser, chunks)
        answer.flush_text(cancellation)
        parser.finalize_tool_calls()
        error = parser.find_response_error("", Redactor([]), accept_bare_eof=False, skip_malformed=False)
    except ErrorFrame as frame:
        vendor_error = parse_vendor_error(None, frame.payload)
        error_class = classify_vendor_error(vendor_error)
        error = error_class(vendor_error.message, retry_after=parse_retry_after(vendor_error))
    except ChatError as raised_error:
        error = raised_error
    content = "".join(answer.content)
    thinking = "".join(answer.thinking)
    provider_state = parser.build_provider_state("v", "")
    result = ChatResult(content, thinking, tuple(parser.tool_calls), provider_state=provider_state)
    assert "".join(deltas) == content
    assert all(deltas)
    orjson.dumps([result.message, thinking, parser.finish_reason, answer.usage, answer.model, str(error)])
    orjson.dumps([list(answer.citations), parser.build_extra(Redactor([]))])
    return {
        "content": content,
        "thinking": thinking,
        "tool_calls": [(call.name, call.arguments) for call in parser.tool_calls],
        "finish_reason": parser.finish_reason,
        "usage": answer.usage,
        "error": type(error).__name__ if error else None,
    }


def inflate_chunks(chunks):
    """Decompress the gzip stream `chunks`, and yield each block of output."""
    inflater = Inflater("gzip")
    for chunk in chunks:
        yield inflater.feed_bytes(chunk)
        while inflater.has_more:
            yield inflater.feed_bytes(b"")
