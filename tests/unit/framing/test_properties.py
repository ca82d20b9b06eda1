"""Tests of the protocol decoders and of HTTP body framing, with seeded random inputs."""

import gzip
import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sse_chat import Usage
from sse_chat._framing.http_body import ChunkedBody
from sse_chat._protocols.think_tags import ThinkTagSplitter
from sse_chat.testing import Thinking, Tool
from sse_chat.testing._encoders import create_encoder

from ...support.calls import STOP_EVENTS, encode_chunk
from ...support.offline import PROVIDER_BY_PATH, decode_response, inflate_chunks, split_body_at_offsets

USAGE = Usage(1, 2, 3)

parametrize_protocol_path = pytest.mark.parametrize("path", PROVIDER_BY_PATH)
special_strings = st.sampled_from(
    ['"', "\\", "}", '"}', '"content":"', "\n", " ", "\u2028", '"},"finish_reason":null', "😀"]
)
text_deltas = st.one_of(special_strings, st.text(min_size=1, max_size=5))
tool_steps = st.builds(
    Tool, st.sampled_from("fg"), st.dictionaries(text_deltas, text_deltas, max_size=2), fragment=st.integers(1, 9)
)
reply_steps = st.one_of(text_deltas, text_deltas, st.builds(Thinking, text_deltas), tool_steps)
step_lists = st.lists(reply_steps, min_size=1, max_size=12)
offset_lists = st.lists(st.integers(0, 10_000), max_size=20)


def encode_response(path, steps, is_padded=False, is_streaming=True):
    """Return the response body for the `Reply` steps in `steps`, in the protocol that `path` selects.

    If `is_padded` is true, the bytes around the text differ between deltas. If `is_streaming` is false, the body is a
    non-streaming response.
    """
    encoder = create_encoder(path, "m", is_padded)
    # The encoder accumulates the steps, so a non-streaming response also requires this pass.
    deltas = b"".join(delta for step in steps for delta in encoder.encode_step(step))
    if is_streaming:
        return deltas + encoder.encode_stream_end("stop", USAGE)
    return encoder.encode_non_streaming_response("stop", USAGE)


def assert_chunk_templates_preserve_result(path, body):
    assert decode_response(path, [body]) == decode_response(path, [body], use_chunk_templates=False)


@parametrize_protocol_path
@given(step_lists, offset_lists, st.booleans(), st.booleans(), st.sampled_from([b"\n", b"\r\n", b"\r"]))
def test_decoder_with_response_split_at_any_offsets_returns_original_output(
    path, steps, offsets, is_padded, is_streaming, line_terminator
):
    body = encode_response(path, steps, is_padded, is_streaming)
    if "converse" not in path:  # Bedrock uses binary frames, not lines
        body = body.replace(b"\r\n", b"\n").replace(b"\n", line_terminator)
    result = decode_response(path, split_body_at_offsets(body, offsets), streamed=is_streaming)
    actual_calls = [(name, json.loads(arguments)) for name, arguments in result.pop("tool_calls")]
    expected_calls = [(step.name, step.arguments) for step in steps if isinstance(step, Tool)]
    assert actual_calls == expected_calls
    assert result == {
        "content": "".join(step for step in steps if isinstance(step, str)),
        "thinking": "".join(step.text for step in steps if isinstance(step, Thinking)),
        "finish_reason": "tool_calls" if expected_calls else "stop",
        "usage": USAGE,
        "error": None,
    }


@parametrize_protocol_path
@given(step_lists, st.integers(0, 10_000))
def test_decoder_with_truncated_response_reports_error_unless_output_is_complete(path, steps, offset):
    body = encode_response(path, steps)
    complete_result = decode_response(path, [body])
    truncated_result = decode_response(path, [body[: offset % len(body)]])
    assert complete_result["content"].startswith(truncated_result["content"])
    if truncated_result["error"] is None:
        assert truncated_result["content"] == complete_result["content"]
        assert truncated_result["tool_calls"] == complete_result["tool_calls"]


@parametrize_protocol_path
@settings(max_examples=300)
@given(
    st.lists(text_deltas, min_size=4, max_size=8),
    st.booleans(),
    st.integers(0, 10_000),
    st.integers(0, 3),
    st.sampled_from([b"", b'"', b"}", b",", b"\n", b"\\"]),
)
def test_chunk_templates_with_corrupt_response_preserve_result(
    path, steps, is_padded, offset, deleted_byte_count, inserted_bytes
):
    body = encode_response(path, steps, is_padded)
    offset %= len(body)
    corrupt_body = body[:offset] + inserted_bytes + body[offset + deleted_byte_count :]
    assert_chunk_templates_preserve_result(path, corrupt_body)


@pytest.mark.parametrize(
    "chunk",
    [
        pytest.param(encode_chunk("c", finish_reason="length"), id="finish reason"),
        pytest.param(encode_chunk("c", reasoning_content="r"), id="reasoning field"),
        pytest.param(encode_chunk("c")[:-3] + ',"error":{"message":"no"}}\n\n', id="error field"),
        pytest.param(encode_chunk("c")[:-3] + "\n\n", id="missing closing brace"),
        pytest.param(encode_chunk("c").replace('"c"', '"c","content":"d"'), id="duplicate content key"),
        pytest.param(encode_chunk("c").replace('"c"', "5"), id="non-string content"),
        pytest.param(encode_chunk("c").replace('"c"', '"\\ud83d"'), id="unpaired surrogate"),
    ],
)
def test_chunk_templates_with_partially_matching_chunk_preserve_result(chunk):
    body = encode_chunk("a") + encode_chunk("b") + chunk + encode_chunk("e") + STOP_EVENTS
    assert_chunk_templates_preserve_result("/chat/completions", body.encode())


@given(st.lists(st.sampled_from(["", "{}", "{", "}", '{"a":1}', '"a":1', " "]), max_size=6))
@example(["", "{}", '{"a":1}'])
def test_chunk_templates_with_tool_call_fragments_preserve_result(argument_fragments):
    call_deltas = [{"id": "1", "function": {"name": "f"}}]
    call_deltas += [{"function": {"arguments": fragment}} for fragment in argument_fragments]
    body = "".join(encode_chunk(tool_calls=[{"index": 0, **delta}]) for delta in call_deltas) + STOP_EVENTS
    assert_chunk_templates_preserve_result("/chat/completions", body.encode())


@pytest.mark.parametrize("path", list(PROVIDER_BY_PATH)[:3])
@pytest.mark.parametrize("is_padded", [False, True])
def test_chunk_templates_with_matching_chunks_bypass_decoder(path, is_padded, monkeypatch):
    decoder_class = PROVIDER_BY_PATH[path].decoder
    original_decode = decoder_class.decode
    decoded_payloads = []

    def record_and_decode_payload(self, payload):
        decoded_payloads.append(payload)
        return original_decode(self, payload)

    monkeypatch.setattr(decoder_class, "decode", record_and_decode_payload)
    lines = encode_response(path, ["a"] * 500, is_padded).splitlines(keepends=True)
    assert decode_response(path, lines)["content"] == "a" * 500
    assert len(decoded_payloads) < 12


@given(st.lists(st.binary(min_size=1, max_size=40)), offset_lists, st.sampled_from([b"", b";x=1"]), st.booleans())
@example([b"\r\n", b"0\r\n\r\n"], [1, 2, 3, 4, 5], b"", False)
def test_chunked_body_parser_with_any_split_offsets_returns_original_bytes(
    chunks, offsets, chunk_extension, has_trailer
):
    trailer = b"X-Sum: 1\r\n" if has_trailer else b""
    encoded_body = b"".join(b"%X%b\r\n%b\r\n" % (len(chunk), chunk_extension, chunk) for chunk in chunks)
    encoded_body += b"0\r\n" + trailer + b"\r\n"
    parser = ChunkedBody()
    decoded_body = b"".join(
        parser.feed_bytes(segment) for segment in split_body_at_offsets(encoded_body, offsets) if segment
    )
    assert decoded_body == b"".join(chunks)
    assert parser.is_complete is True
    assert parser.is_corrupt is False
    assert parser.has_excess_data is False


@given(st.lists(st.binary(), min_size=1, max_size=3), offset_lists)
def test_gzip_decompression_with_members_split_at_any_offsets_returns_original_bytes(members, offsets):
    compressed_body = b"".join(map(gzip.compress, members))
    decompressed_body = b"".join(inflate_chunks(split_body_at_offsets(compressed_body, offsets)))
    assert decompressed_body == b"".join(members)


@pytest.mark.parametrize(
    ("text", "expected_thinking", "expected_content"),
    [
        ("<think>a<b</think>c<think>d", "a<b", "c<think>d"),
        ("\n <think></think>\nc", "", "\nc"),
        (" a<think>b</think>", "", " a<think>b</think>"),
        (" <thin", "", " <thin"),
        ("<think>a</thi", "a</thi", ""),
    ],
)
@given(offsets=offset_lists)
@settings(max_examples=30)
def test_think_tag_splitter_with_any_split_offsets_separates_thinking_from_content(
    text, expected_thinking, expected_content, offsets
):
    splitter = ThinkTagSplitter()
    outputs = [splitter.feed_text(delta) for delta in split_body_at_offsets(text, offsets)]
    outputs.append(splitter.flush_text())
    assert "".join(thinking for thinking, _ in outputs) == expected_thinking
    assert "".join(content for _, content in outputs) == expected_content
