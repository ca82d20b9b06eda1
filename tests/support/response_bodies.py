"""Chat Completions response bodies that are both decoding test cases and seeds for the fuzzer."""

import json

from sse_chat import BadRequestError, MalformedError, RateLimitError, ServerError, TruncatedError

from .calls import DONE_EVENT, STOP_EVENTS, encode_chunk, encode_event

CHUNK_A = encode_chunk("a")
CHUNK_B = encode_chunk("b")
CORRUPT_CHUNK = 'data: {"choices":[{"delta":{"content":"x\n\n'
TOKEN_COUNTS = {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 7}
X_ARGUMENTS = '{"x":1}'
Y_ARGUMENTS = '{"y":2}'

_STREAM_BODY = CHUNK_A + CHUNK_B + STOP_EVENTS
_UNCLOSED_CHUNK_A = CHUNK_A.removesuffix("}\n\n")  # a case appends one more field and the closing brace
_NON_STREAMING_RESPONSE = {"choices": [{"message": {"content": "ab"}, "finish_reason": "stop"}], "usage": TOKEN_COUNTS}


def encode_tool_call_chunk(index=None, call_id=None, name=None, arguments=""):
    tool_call = {"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}
    return encode_chunk(tool_calls=[tool_call])


# Each body decodes to the content "ab".
BODIES_WITH_TEXT_AB = {
    "CRLF line terminators": _STREAM_BODY.replace("\n", "\r\n"),
    "CR line terminators": _STREAM_BODY.replace("\n", "\r"),
    "leading BOM": "\ufeff" + _STREAM_BODY,
    "no space after colon": _STREAM_BODY.replace("data: ", "data:"),
    "no blank lines": _STREAM_BODY.replace("\n\n", "\n"),
    "bare JSON lines": (CHUNK_A + CHUNK_B + encode_chunk(finish_reason="stop"))
    .replace("data: ", "")
    .replace("\n\n", "\n"),
    "multi-line data": 'data: {"choices":\ndata: [{"delta":\ndata: {"content":"a"}}]}\n\n' + CHUNK_B + STOP_EVENTS,
    "non-payload lines": (
        CHUNK_A
        + ": ping\n\nid: 1\nretry: 5\n\ndata:\n\ndata: null\n\ndata: hello\n\ndata: {oops}\n\ndata: [x]\n\n"
        + CHUNK_B
        + STOP_EVENTS
    ),
    "empty choices and deltas": (
        encode_event({"choices": []})
        + encode_event({"choices": None, "error": None})
        + CHUNK_A
        + encode_chunk()
        + encode_event({"choices": [{}]})
        + CHUNK_B
        + STOP_EVENTS
    ),
    "end marker without finish reason": CHUNK_A + CHUNK_B + "data: [done]",
    "finish reason without end marker": CHUNK_A + CHUNK_B + encode_chunk(finish_reason="stop"),
    "placeholder finish reasons": encode_chunk("a", "") + encode_chunk("b", "null") + STOP_EVENTS,
    "content after finish reason": encode_chunk("a", "stop") + CHUNK_B + DONE_EVENT,
    "content after end marker": _STREAM_BODY + encode_chunk("c"),
    "non-finite numbers": CHUNK_A.replace('"index":0', '"logprob":-Infinity,"p":NaN') + CHUNK_B + STOP_EVENTS,
    "JSON document": "\n\n" + json.dumps(_NON_STREAMING_RESPONSE),
    "indented JSON document": json.dumps(_NON_STREAMING_RESPONSE, indent=2),
    "JSON document without finish reason": json.dumps({"choices": [{"message": {"content": "ab"}}]}),
    "final message repeats content": CHUNK_A + CHUNK_B + encode_event(_NON_STREAMING_RESPONSE) + DONE_EVENT,
    "two final messages repeat content": CHUNK_A + CHUNK_B + encode_event(_NON_STREAMING_RESPONSE) * 2 + DONE_EVENT,
    "final message with different content": (
        CHUNK_A + CHUNK_B + encode_event({"choices": [{"message": {"content": " ab"}}]}) + DONE_EVENT
    ),
    "message with empty delta": json.dumps(
        {"choices": [{**_NON_STREAMING_RESPONSE["choices"][0], "delta": {"role": "assistant", "content": ""}}]}
    ),
    "text field instead of delta": (
        encode_event({"choices": [{"text": "a"}]}) + encode_event({"choices": [{"text": "b"}]}) + STOP_EVENTS
    ),
    "empty error object": _UNCLOSED_CHUNK_A + ',"error":{"code":0,"message":""}}\n\n' + CHUNK_B + STOP_EVENTS,
    "content parts": encode_chunk([{"type": "text", "text": "a"}]) + CHUNK_B + STOP_EVENTS,
    "truncated usage chunk": CHUNK_A + CHUNK_B + encode_chunk(finish_reason="stop") + 'data: {"choices":[],"usa',
}

# Each body decodes to the tool calls f(x=1) and g(y=2), and has no finish reason.
BODIES_WITH_TWO_CALLS = {
    "interleaved fragments": (
        encode_tool_call_chunk(0, "a", "f")
        + encode_tool_call_chunk(1, "b", "g", Y_ARGUMENTS[:3])
        + encode_tool_call_chunk(0, arguments=X_ARGUMENTS)
        + encode_tool_call_chunk(1, arguments=Y_ARGUMENTS[3:])
    ),
    "duplicate index": (
        encode_tool_call_chunk(0, "a", "f", X_ARGUMENTS) + encode_tool_call_chunk(0, "b", "g", Y_ARGUMENTS)
    ),
    "one-based indexes": (
        encode_tool_call_chunk(1, "a", "f", X_ARGUMENTS) + encode_tool_call_chunk(2, "b", "g", Y_ARGUMENTS)
    ),
    "no index": (
        encode_tool_call_chunk(None, "a", "f", X_ARGUMENTS[:2])
        + encode_tool_call_chunk(arguments=X_ARGUMENTS[2:])
        + encode_tool_call_chunk(None, "b", "g", Y_ARGUMENTS)
    ),
    "no index or id": (
        encode_tool_call_chunk(name="f", arguments=X_ARGUMENTS)
        + encode_tool_call_chunk(name="g", arguments=Y_ARGUMENTS)
    ),
    "empty ids after first fragment": (
        encode_tool_call_chunk(0, "a", "f", X_ARGUMENTS[:2])
        + encode_tool_call_chunk(0, "", "", X_ARGUMENTS[2:])
        + encode_tool_call_chunk(1, "", "g", Y_ARGUMENTS)
    ),
    "repeated id and name": (
        encode_tool_call_chunk(0, "a", "f", X_ARGUMENTS[:2])
        + encode_tool_call_chunk(0, "a", "f", X_ARGUMENTS[2:])
        + encode_tool_call_chunk(1, "b", "g", Y_ARGUMENTS)
    ),
    "duplicate id": encode_tool_call_chunk(0, "a", "f", X_ARGUMENTS) + encode_tool_call_chunk(1, "a", "g", Y_ARGUMENTS),
    "new id per fragment": (
        encode_tool_call_chunk(0, "a", "f", X_ARGUMENTS[:2])
        + encode_tool_call_chunk(0, "z", None, X_ARGUMENTS[2:])
        + encode_tool_call_chunk(1, "b", "g", Y_ARGUMENTS)
    ),
    "duplicate chunk": (
        encode_tool_call_chunk(0, "a", "f", X_ARGUMENTS) * 2 + encode_tool_call_chunk(1, "b", "g", Y_ARGUMENTS)
    ),
    "placeholder arguments first": (
        encode_tool_call_chunk(0, "a", "f", "{}")
        + encode_tool_call_chunk(0, arguments=X_ARGUMENTS)
        + encode_tool_call_chunk(1, "b", "g", {})
        + encode_tool_call_chunk(1, "b", "g", Y_ARGUMENTS)
    ),
    "new index per fragment": (
        encode_tool_call_chunk(0, "a", "f", X_ARGUMENTS[:2])
        + encode_tool_call_chunk(1, "a", "f", X_ARGUMENTS[2:])
        + encode_tool_call_chunk(2, "b", "g", Y_ARGUMENTS[:2])
        + encode_tool_call_chunk(3, arguments=Y_ARGUMENTS[2:])
    ),
    "arguments before name": (
        encode_tool_call_chunk(0, "a", "f", X_ARGUMENTS)
        + encode_tool_call_chunk(1, arguments=Y_ARGUMENTS)
        + encode_tool_call_chunk(1, "b", "g")
    ),
    "fragments matched by id": (
        encode_tool_call_chunk(None, "a", "f")
        + encode_tool_call_chunk(None, "b", "g", Y_ARGUMENTS)
        + encode_tool_call_chunk(None, "a", None, X_ARGUMENTS)
    ),
    "arguments as objects": (
        encode_tool_call_chunk(0, "a", "f", {"x": 1}) + encode_tool_call_chunk(1, "b", "g", {"y": 2})
    ),
}

# Each value is (body, expected error class, expected substring of the error message). The partial content is "a".
ERROR_CASES = {
    "EOF without finish reason": (CHUNK_A, TruncatedError, "accept_bare_eof"),
    "corrupt chunk": (CHUNK_A + CORRUPT_CHUNK + STOP_EVENTS, MalformedError, "not valid JSON"),
    "corrupt chunk without blank lines": (
        (CORRUPT_CHUNK + CHUNK_A + STOP_EVENTS).replace("\n\n", "\n"),
        MalformedError,
        "",
    ),
    "non-string content": (CHUNK_A + encode_chunk(5) + STOP_EVENTS, MalformedError, "unexpected structure"),
    "truncation takes precedence over corrupt chunk": (CORRUPT_CHUNK + CHUNK_A, TruncatedError, ""),
    "error takes precedence over corrupt chunk": (
        CORRUPT_CHUNK + CHUNK_A + encode_event({"error": "late"}),
        ServerError,
        "late",
    ),
    "error before end marker": (
        CHUNK_A + encode_event({"error": {"code": 400, "message": "no"}}) + DONE_EVENT,
        BadRequestError,
        "no",
    ),
    "error after finish reason": (
        encode_chunk("a", "length") + encode_event({"error": {"code": "502"}}),
        ServerError,
        "",
    ),
    "error in content chunk": (
        _UNCLOSED_CHUNK_A + ',"error":{"message":"both"}}\n\n' + DONE_EVENT,
        ServerError,
        "both",
    ),
    "JSON error event": (CHUNK_A + 'event: error\ndata: {"code":429,"message":"slow"}\n\n', RateLimitError, "slow"),
    "plain-text error event": (CHUNK_A + "event: error\ndata: it broke\n\n" + DONE_EVENT, ServerError, "it broke"),
    "error event type after data": (
        CHUNK_A + 'data: {"message":"x1"}\nevent: error\n\n' + DONE_EVENT,
        ServerError,
        "x1",
    ),
    "SSE error field": (
        CHUNK_A + 'error: {"code":400,"message":"grammar"}\n\n' + DONE_EVENT,
        BadRequestError,
        "grammar",
    ),
    "top-level code and message": (
        CHUNK_A + encode_event({"code": 50505, "message": "busy"}) + DONE_EVENT,
        ServerError,
        "busy",
    ),
    "error in x_groq": (CHUNK_A + encode_event({"choices": [], "x_groq": {"error": "over"}}), ServerError, "over"),
    "detail field": (CHUNK_A + encode_event({"detail": "gone"}) + DONE_EVENT, ServerError, "gone"),
    "finish reason MALFORMED_FUNCTION_CALL": (
        encode_chunk("a", "function_call_filter: MALFORMED_FUNCTION_CALL"),
        ServerError,
        "MALFORMED",
    ),
    "finish reason abort": (encode_chunk("a", "abort") + DONE_EVENT, ServerError, "abort"),
    "invalid JSON in tool arguments": (
        CHUNK_A + encode_tool_call_chunk(0, "1", "f", '{"x":') + STOP_EVENTS,
        MalformedError,
        "tool call",
    ),
}
