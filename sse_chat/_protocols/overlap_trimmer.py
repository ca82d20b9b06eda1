"""Removal of the text that a continuation repeats from the interrupted response. Ambiguous text is not removed."""

from collections.abc import Callable, Iterator
from io import StringIO
from typing import Literal

from .think_tags import ThinkTagSplitter

Prefill = Literal["exact", "echoed", "trimmed"]
"""The ways in which a vendor handles a prefill, which is a final assistant message for the model to continue.

- "exact": the model continues from the end of the text.
- "echoed": the response repeats the text, and then continues.
- "trimmed": the text is sent without its trailing whitespace.
"""

_MIN_UNAMBIGUOUS_OVERLAP_LENGTH = 12
"""The minimum length, in characters, at which an overlap counts as a repetition even if it starts inside a word."""


class OverlapTrimmer:
    """A text filter that buffers the start of a continuation while it may repeat a suffix of `previous_text`.

    After a prefill, a model repeats either nothing or all of `previous_text`. After an instruction to continue, it may
    also repeat a shorter suffix.

    Args:
        previous_text: The content that the consumer has already received.
        prefill: How the vendor handles the prefill, or None if the continuation was requested by an instruction.
        tag_splitter: The filter that separates thinking from the content first, or None.
        is_response_complete: Returns whether the continuation has finished without being truncated.
        on_text_buffered: Called when text other than whitespace is buffered, so that the stream counts as active.
    """

    is_passthrough = False

    def __init__(
        self,
        previous_text: str,
        prefill: Prefill | None,
        tag_splitter: ThinkTagSplitter | None,
        is_response_complete: Callable[[], bool],
        on_text_buffered: Callable[[], object],
    ) -> None:
        self._previous_text = previous_text.rstrip()
        self._previous_trailing_whitespace = previous_text[len(self._previous_text) :]
        self._prefill = prefill
        self._tag_splitter = tag_splitter
        self._is_response_complete = is_response_complete
        self._on_text_buffered = on_text_buffered
        self._leading_whitespace = StringIO()
        self._buffer = StringIO()  # the new content after `_leading_whitespace`
        self._match_index = 0  # the first index of the buffered text in `_previous_text`, or -1 if it does not occur
        self._is_buffer_suffix = False  # the buffered text, without trailing whitespace, ends `_previous_text`
        self._is_overlap_resolved = False
        self._has_thinking = False

    def feed_text(self, text: str) -> tuple[str, str]:
        """Filter the content delta `text`, and return the (thinking, content) text that is ready for delivery.

        Content that may repeat `_previous_text` is buffered.
        """
        thinking, content = self._tag_splitter.feed_text(text) if self._tag_splitter else ("", text)
        if thinking:
            self._has_thinking = True
        if not self._is_overlap_resolved:
            content = self._buffer_content(content)
        return thinking, content

    def flush_text(self) -> tuple[str, str]:
        """Return the (thinking, content) text that is still buffered.

        If the continuation is also incomplete, the buffered content is dropped, because it may be a partial repetition.
        """
        thinking, content = self._tag_splitter.flush_text() if self._tag_splitter else ("", "")
        if self._is_overlap_resolved:
            return thinking, content
        content = self._buffer_content(content)
        if not self._is_overlap_resolved and self._is_response_complete():
            content = self._release_buffer()
        return thinking, content

    def _buffer_content(self, text: str) -> str:
        """Append `text` to `_buffer`, and return the content that is ready for delivery.

        Returns "" while `_buffer` may be a repetition of `_previous_text`.
        """
        if not self._buffer.tell():
            stripped_text = text.lstrip()
            self._leading_whitespace.write(text.removesuffix(stripped_text))
            text = stripped_text
        expected_index = self._match_index + self._buffer.tell()
        self._buffer.write(text)
        if self._match_index >= 0 and not self._previous_text.startswith(text, expected_index):
            self._match_index = self._previous_text.find(self._buffer.getvalue(), self._match_index + 1)
        if self._match_index < 0 and (text.strip() or not self._is_buffer_suffix):
            self._is_buffer_suffix = self._previous_text.endswith(self._buffer.getvalue().rstrip())
            if not self._is_buffer_suffix:
                return self._release_buffer()
        if text.strip():
            self._on_text_buffered()
        return ""

    def _release_buffer(self) -> str:
        """Stop buffering, and return `_buffer` without the text and whitespace repeated from `previous_text`."""
        self._is_overlap_resolved = True
        new_text = self._buffer.getvalue()
        overlap_length = self._measure_overlap(new_text)
        if overlap_length > 0:
            return new_text[overlap_length:].removeprefix(self._previous_trailing_whitespace)
        whitespace = self._leading_whitespace.getvalue()
        if self._has_thinking:
            whitespace = whitespace.lstrip("\n")  # these line breaks only separated the thinking from the content
        is_duplicate_space = whitespace == " " and self._previous_trailing_whitespace == " "
        if self._prefill != "exact" or is_duplicate_space:
            whitespace = whitespace.removeprefix(self._previous_trailing_whitespace)
        return whitespace + new_text

    def _measure_overlap(self, new_text: str) -> int:
        """Return the number of characters at the start of `new_text` that repeat the end of `_previous_text`."""
        previous_text = self._previous_text
        stripped_text = previous_text.lstrip()
        if new_text.startswith(stripped_text) and (self._prefill == "echoed" or _contains_word(stripped_text)):
            return len(stripped_text)
        if self._prefill:
            return 0
        for overlap_length in _iter_overlap_lengths(previous_text, new_text):
            start_index = len(previous_text) - overlap_length
            overlap = previous_text[start_index:]
            starts_mid_word = previous_text[start_index - 1 : start_index].isalnum() and overlap.isascii()
            if overlap_length >= _MIN_UNAMBIGUOUS_OVERLAP_LENGTH or (not starts_mid_word and _contains_word(overlap)):
                return 0 if _is_periodic_text(overlap) else overlap_length
        return 0


def _iter_overlap_lengths(previous_text: str, new_text: str) -> Iterator[int]:
    """Yield the length of each suffix of `previous_text` that is a prefix of `new_text`, longest first.

    Uses the Knuth-Morris-Pratt prefix function, which takes linear time on repetitive text too.
    """
    max_length = min(len(previous_text), len(new_text))
    # The None separator keeps a match from spanning both texts.
    characters = [*new_text[:max_length], None, *previous_text[len(previous_text) - max_length :]]
    prefix_lengths = [0]
    length = 0
    for character in characters[1:]:
        while length and character != characters[length]:
            length = prefix_lengths[length - 1]
        if character == characters[length]:
            length += 1
        prefix_lengths.append(length)
    while length:
        yield length
        length = prefix_lengths[length - 1]


def _contains_word(text: str) -> bool:
    """Return whether `text` has at least two characters, of which at least one is a letter."""
    return len(text) > 1 and any(map(str.isalpha, text))


def _is_periodic_text(text: str) -> bool:
    """Return whether `text` is a repeating pattern, such as a row of zeros, which the model may be extending."""
    first_half = text[: len(text) // 2 + 1]
    return text.find(first_half, 1) > 0
