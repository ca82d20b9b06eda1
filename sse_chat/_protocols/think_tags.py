"""Extraction of a leading `<think>`, `<thinking>` or `<thought>` block from streamed content."""

from enum import Enum, auto

_OPENING_TAGS = ("<think>", "<thinking>", "<thought>")


class _ParserState(Enum):
    BEFORE_BLOCK = auto()
    INSIDE_BLOCK = auto()
    AFTER_BLOCK = auto()


class ThinkTagSplitter:
    """A text filter that returns a leading think block as thinking, even if a tag is split across deltas.

    Only the two tags and the whitespace before the opening tag are dropped. A later `<think>` is ordinary content.
    """

    def __init__(self) -> None:
        self._state = _ParserState.BEFORE_BLOCK
        self._leading_whitespace: list[str] = []
        self._partial_tag = ""  # buffered text that may be the start of a tag
        self._closing_tag = ""
        self.is_passthrough = False

    def feed_text(self, text: str) -> tuple[str, str]:
        """Split the content delta `text` into (thinking, content) text, and buffer a trailing partial tag."""
        if self._state is _ParserState.AFTER_BLOCK:
            return "", text
        text = self._partial_tag + text
        self._partial_tag = ""

        if self._state is _ParserState.BEFORE_BLOCK:
            stripped_text = text.lstrip()
            self._leading_whitespace.append(text[: len(text) - len(stripped_text)])
            if not stripped_text.startswith(_OPENING_TAGS):
                self._partial_tag = stripped_text
                if any(tag.startswith(stripped_text) for tag in _OPENING_TAGS):
                    return "", ""
                return self.flush_text()
            tag_name, _, text = stripped_text.removeprefix("<").partition(">")
            self._closing_tag = f"</{tag_name}>"
            self._state = _ParserState.INSIDE_BLOCK

        thinking, closing_tag, content = text.partition(self._closing_tag)
        if closing_tag:
            self._state = _ParserState.AFTER_BLOCK
            return thinking, content
        tag_index = text.rfind("<")
        if tag_index >= 0 and self._closing_tag.startswith(text[tag_index:]):
            thinking = text[:tag_index]
            self._partial_tag = text[tag_index:]
        return thinking, content

    def flush_text(self) -> tuple[str, str]:
        """Return the (thinking, content) text that is still buffered, and treat all later text as content."""
        previous_state = self._state
        buffered_text = self._partial_tag
        self._state = _ParserState.AFTER_BLOCK
        self._partial_tag = ""
        self.is_passthrough = not self._closing_tag
        if previous_state is _ParserState.BEFORE_BLOCK:
            return "", "".join(self._leading_whitespace) + buffered_text
        return buffered_text, ""
