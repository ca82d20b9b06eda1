"""A fast path for a chunk that differs from the previous chunk only in its text.

About 90% of a chunk is a constant envelope, and parsing it is most of the cost of a token. When a decoder reports that
a chunk is a plain delta, the bytes around the text are saved as a template. A later line that matches the template is
the same JSON with a different string, so only that string is parsed. Any other line is parsed completely.
"""

import operator
import re
import string
from collections.abc import Callable
from typing import NamedTuple

type PlainDelta = tuple[bytes, Callable[[str], object]]
"""The decoded form of a chunk with only a text delta: the name of its text field, and the callback for the text."""

ASCII_DIGITS = string.digits.encode()
_MAX_TEMPLATE_LINE_BYTES = 2048
_STRING_VALUE = re.compile(rb'\s*:\s*("(?:[^"\\]|\\.)*")')
_is_empty = operator.not_  # a built-in function, because it is called for each token


class Envelope(NamedTuple):
    """A description of the JSON that surrounds the text in the chunks of a protocol.

    Set it as the `envelope` attribute of a `Decoder`. `JsonFraming` uses it to recognize a chunk without decoding it.
    All attributes are optional arguments of the constructor.

    Attributes:
        marker: The name of a field that every chunk has and no error payload has, or None.
        counter_prefix: A pattern for the bytes before the text, if they contain a counter that changes with each
            chunk. Its two groups must capture the bytes before and after the counter.
        padded_suffixes: `(pattern, template)` pairs for the bytes after the text, if they contain variable padding.
            In `pattern`, groups 1 and 2 capture the constant bytes before and after the padding. `template` is the
            source of a regular expression for everything after group 1, with `%b` where the text of group 2 goes.
            For the chunk `{"text":"Hi","pad":"xyz"}`, use `(re.compile(rb'(,"pad":")[a-z]*("})'), b"[a-z]*%b")`.
    """

    marker: str | None = None
    counter_prefix: re.Pattern[bytes] | None = None
    padded_suffixes: tuple[tuple[re.Pattern[bytes], bytes], ...] = ()


class ChunkTemplate(NamedTuple):
    """The layout of a line that contains a plain delta.

    A matching line consists of `prefix`, an optional counter followed by `after_counter`, a JSON string, `after_text`,
    and a suffix that `matches_suffix` accepts.

    Attributes:
        prefix: The bytes before the counter, or before the string if there is no counter.
        after_counter: The bytes between the counter and the string. Empty if there is no counter.
        after_text: The constant bytes after the string.
        matches_suffix: The predicate for the remainder of the line, which is padding or empty.
        deliver_text: The function that receives the parsed string.
    """

    prefix: bytes
    after_counter: bytes
    after_text: bytes
    matches_suffix: Callable[[bytes], object]
    deliver_text: Callable[[str], object]


NO_CHUNK_TEMPLATE = ChunkTemplate(b"", b"", b"", _is_empty, deliver_text=lambda text: None)
"""The null template. Its empty `prefix` disables the fast path."""


def build_chunk_template(line: bytes, delta: PlainDelta, envelope: Envelope) -> ChunkTemplate:
    """Build a ChunkTemplate from the bytes that surround the text in `line`.

    `delta` contains the name of the text field and the callback for the text. The patterns in `envelope` locate any
    counter and padding.

    Returns NO_CHUNK_TEMPLATE if `line` exceeds `_MAX_TEMPLATE_LINE_BYTES` (2048), or does not have exactly one string
    field with the field name in `delta`.
    """
    field_name, deliver_text = delta
    if len(line) > _MAX_TEMPLATE_LINE_BYTES:
        return NO_CHUNK_TEMPLATE
    text_spans = _find_string_spans(line, field_name)
    if len(text_spans) != 1:
        return NO_CHUNK_TEMPLATE
    text_start, text_end = text_spans[0]
    prefix = line[:text_start]
    after_counter = b""
    after_text = line[text_end:]
    if envelope.counter_prefix and (match := envelope.counter_prefix.fullmatch(prefix)):
        prefix, after_counter = match.groups()
    for padding_pattern, suffix_format in envelope.padded_suffixes:
        if match := padding_pattern.fullmatch(after_text):
            suffix_pattern = re.compile(suffix_format % re.escape(match[2]))
            return ChunkTemplate(prefix, after_counter, match[1], suffix_pattern.fullmatch, deliver_text)
    return ChunkTemplate(prefix, after_counter, after_text, _is_empty, deliver_text)


def _find_string_spans(line: bytes, field_name: bytes) -> list[tuple[int, int]]:
    """Return the start and end index of each string value of `field_name` in `line`, including the quotes."""
    spans = []
    for key_match in re.finditer(b'"%b"' % field_name, line):
        if value_match := _STRING_VALUE.match(line, key_match.end()):
            spans.append(value_match.span(1))
    return spans
