"""Tests of the conformance of `sse_chat.sse` to the WHATWG standard."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sse_chat import ConfigError, ProtocolError
from sse_chat.sse import ServerSentEvent as Event
from sse_chat.sse import decode, encode

from ...support.offline import split_body_at_offsets

DECODING_CASES = {
    "data lines are joined": (b"data: a\ndata: b\n\n", [Event("a\nb")]),
    "one leading space is stripped": (b"data:a\n\ndata:  b\n\n", [Event("a"), Event(" b")]),
    "empty data is dispatched": (b"data\n\ndata\ndata\n\ndata:", [Event(""), Event("\n")]),
    "unterminated event is discarded": (b"data: a\n\ndata: b\n", [Event("a")]),
    "comments and unknown fields are ignored": (b": hi\nData: x\n data: y\nfoo\n\n", []),
    "CR, CRLF and LF terminate lines": (b"data: a\rdata: b\r\ndata: c\n\r", [Event("a\nb\nc")]),
    "other line separators are data": ("data: a\u2028\x85\x0b\x0cb\n\n".encode(), [Event("a\u2028\x85\x0b\x0cb")]),
    "only leading BOM is stripped": (b"\xef\xbb\xbfdata: a\n\n\xef\xbb\xbfdata: b\n\n", [Event("a")]),
    "second leading BOM is not stripped": (b"\xef\xbb\xbf\xef\xbb\xbfdata: a\n\ndata: b\n\n", [Event("b")]),
    "invalid UTF-8 is replaced": (b"data: \xff\n\n", [Event("\ufffd")]),
    "event type resets after each event": (
        b"event: x\ndata: a\n\nevent: y\n\ndata: b\n\n",
        [Event("a", "x"), Event("b")],
    ),
    "id persists across events": (
        b"id: 1\n\ndata: a\n\nid: \0\ndata: b\n\nid\ndata: c\n\n",
        [Event("a", id="1"), Event("b", id="1"), Event("c")],
    ),
    "retry accepts only digits": (b"retry: 05\nretry: 1x\nretry: -1\nretry\ndata: a\n\n", [Event("a", retry=5)]),
}


@pytest.mark.parametrize(("body", "expected_events"), DECODING_CASES.values(), ids=DECODING_CASES)
def test_decode_with_body_split_at_any_offset_conforms_to_whatwg_standard(body, expected_events):
    for offset in range(len(body)):
        assert list(decode([body[:offset], b"", body[offset:]])) == expected_events
    assert list(decode(bytes([byte]) for byte in body)) == expected_events


def test_decode_with_cr_terminator_yields_event_before_next_read():
    def iter_chunks():
        yield b"data: a\r\r"
        raise AssertionError("decode() read another chunk before yielding the complete event")

    assert next(decode(iter_chunks())).data == "a"


@given(
    st.lists(st.sampled_from([b"data", b"id", b"event", b":", b" ", b"\r", b"\n", b"\xe4\xbd", b"\xa0"])),
    st.lists(st.integers()),
)
def test_decode_with_arbitrary_body_is_independent_of_chunk_boundaries(tokens, offsets):
    body = b"".join(tokens)
    assert list(decode(split_body_at_offsets(body, offsets))) == list(decode([body]))


@given(st.text())
def test_encode_with_arbitrary_data_round_trips_as_single_event(text):
    (event,) = decode([encode(Event(text, "name", "7", 10))])
    normalized_text = text.replace("\r\n", "\n").replace("\r", "\n")
    assert event == Event(normalized_text, "name", "7", 10)


@pytest.mark.parametrize("event", [Event(event="a\nb"), Event(id="1\r"), Event(id="\0"), Event(retry=-1)])
def test_encode_with_invalid_field_value_raises_config_error(event):
    with pytest.raises(ConfigError):
        encode(event)


@pytest.mark.parametrize("chunk", [b"x" * 65536, b"data: " + b"x" * 65536 + b"\n"], ids=["single line", "multi-line"])
def test_decode_with_oversized_event_raises_protocol_error(chunk):
    with pytest.raises(ProtocolError, match="16 MiB"):
        list(decode([chunk] * 300))
