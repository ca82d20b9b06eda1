"""Parsing of a JSON document that is still being streamed, at a total cost that is linear in the stream's length.

Each parse reads all the text received so far, so parsing after every delta would take quadratic time. Instead, each
delta adds a fixed amount to a parse budget, and the text is parsed when the budget covers its length. A consumer that
has no deltas left to read may also parse, for a small fraction of the time that it would otherwise spend waiting.
"""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from .._types.results import OPENING_FENCE, ChatResult
from .._types.typed_format import require_pydantic

_PARSE_BUDGET_CHARS_PER_DELTA = 2048
_MAX_IDLE_PARSE_TIME_FRACTION = 0.01
_INCOMPLETE_NUMBER_SUFFIX = re.compile(r"(?<=\d)(\.|[eE][+-]?)$")
"""A pattern for the suffix of an incomplete number, such as `1.` or `1e-`.

The suffix is removed before parsing, because the parser would otherwise omit a key that was already reported.
"""
_NUMBER_TAIL_LENGTH = 3
"""The number of trailing characters that `_INCOMPLETE_NUMBER_SUFFIX` needs: a digit, `e` and a sign."""
_NO_VALUE: Any = sentinel("_NO_VALUE")


class PartialJson:
    """An accumulator of deltas that parses them as an incomplete JSON document."""

    def __init__(self) -> None:
        require_pydantic("partials()")
        from pydantic_core import from_json

        self._from_json = from_json
        self._parsed_text = ""
        self._unparsed_deltas: list[str] = []
        self._total_length = 0
        self._last_value = _NO_VALUE
        self.next_idle_parse_time = 0.0
        """The `time.monotonic()` value after which an idle consumer may parse again."""

    @property
    def has_unparsed_deltas(self) -> bool:
        return bool(self._unparsed_deltas)

    def add_delta(self, delta: str) -> bool:
        """Append `delta` to `_unparsed_deltas`, and return whether the accumulated text should be parsed now.

        That is the case once the parse budget reaches `_total_length`. The budget is `_PARSE_BUDGET_CHARS_PER_DELTA`
        (2048) characters for each unparsed delta.
        """
        self._unparsed_deltas.append(delta)
        self._total_length += len(delta)
        return len(self._unparsed_deltas) * _PARSE_BUDGET_CHARS_PER_DELTA >= self._total_length

    def parse_value(self) -> Iterator[Any]:
        """Parse the accumulated text as partial JSON, and yield the value if it differs from `_last_value`."""
        start_cpu_time = time.thread_time()
        value = self._last_value
        text = self._parsed_text + "".join(self._unparsed_deltas)
        self._parsed_text = text
        self._unparsed_deltas.clear()
        if fence := OPENING_FENCE.match(text):
            text = text[fence.end() :]
        with suppress(ValueError):
            tail = _INCOMPLETE_NUMBER_SUFFIX.sub("", text[-_NUMBER_TAIL_LENGTH:])
            value = self._from_json(text[:-_NUMBER_TAIL_LENGTH] + tail, allow_partial="trailing-strings")
        has_changed = value != self._last_value
        self._last_value = value
        parse_cpu_time = time.thread_time() - start_cpu_time
        self.next_idle_parse_time = time.monotonic() + parse_cpu_time / _MAX_IDLE_PARSE_TIME_FRACTION
        if has_changed:
            yield value

    def parse_final_result(self, result: ChatResult) -> Iterator[Any]:
        """Yield `result.json()` if it differs from the last value yielded."""
        value = result.json()
        if value != self._last_value:
            yield value
