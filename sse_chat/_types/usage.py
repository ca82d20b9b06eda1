"""Token counts, and estimates for calls whose usage the vendor did not report."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

import orjson

from .output import Json, ToolCall

UNITS_PER_TOKEN = 12
"""The scale of estimated sizes. At this scale each size is an integer, so a sum of sizes has no rounding error."""
_UNITS_PER_MESSAGE = 4 * UNITS_PER_TOKEN
_UNITS_PER_ATTACHMENT = 1000 * UNITS_PER_TOKEN
_UNITS_PER_ASCII_CHARACTER = 3  # 4 characters per token
_UNITS_PER_NON_ASCII_CHARACTER = 8  # 1.5 characters per token


@dataclass(frozen=True, slots=True)
class Usage:
    """The token counts and the cost of one or more requests. Instances can be summed with `+`.

    An optional field is None if the vendor did not report it.

    Attributes:
        prompt_tokens: The number of input tokens, including cached tokens.
        completion_tokens: The number of output tokens, including reasoning tokens.
        total_tokens: The total number of input and output tokens.
        cached_tokens: The number of input tokens that were read from the prompt cache.
        reasoning_tokens: The number of output tokens that were used for reasoning.
        cache_write_tokens: The number of input tokens that were written to the prompt cache.
        cost: The cost, in the currency or credits that the vendor uses.
        estimated: Whether the counts include an estimate made by this library. Can be True only in a `total_usage`.
    """

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    cache_write_tokens: int | None = None
    cost: float | None = None
    estimated: bool = False

    def __add__(self, other: Usage) -> Usage:
        """Return the field-wise sum of `self` and `other`. A field is None only if it is None in both operands."""
        sums = {name: _add_optional_counts(getattr(self, name), getattr(other, name)) for name in USAGE_COUNT_FIELDS}
        return Usage(**sums, estimated=self.estimated or other.estimated)


USAGE_COUNT_FIELDS = tuple(field.name for field in fields(Usage) if field.name != "estimated")
NO_USAGE = Usage(0, 0, 0)


def _add_optional_counts(left: float | None, right: float | None) -> Any:
    if left is None:
        return right
    if right is None:
        return left
    return left + right


def estimate_output_tokens(content: str, thinking: str = "", tool_calls: Iterable[ToolCall] = ()) -> int:
    """Estimate the total token count of `content`, `thinking` and `tool_calls` from their character counts."""
    text = content + thinking + "".join(call.name + call.arguments for call in tool_calls)
    return math.ceil(_measure_text(text) / UNITS_PER_TOKEN)


def estimate_prompt_tokens(messages: Iterable[Json], tools: object) -> int:
    """Estimate the input token count of `messages` and `tools`."""
    tools_size = _measure_text(orjson.dumps(tools).decode()) if tools else 0
    return math.ceil(sum(map(measure_message, messages), tools_size) / UNITS_PER_TOKEN)


def measure_message(message: Json) -> int:
    """Return the estimated size of `message`, in units of 1 / `UNITS_PER_TOKEN` tokens.

    The message adds 4 tokens to the size of its text, and each attachment adds 1000 tokens.
    """
    size = _UNITS_PER_MESSAGE
    content = message.get("content")
    if isinstance(content, str):
        size += _measure_text(content)
    elif content:
        for part in content:
            size += _measure_text(part["text"]) if part["type"] == "text" else _UNITS_PER_ATTACHMENT
    for call in message.get("tool_calls") or ():
        size += _measure_text(call["function"]["name"] + call["function"]["arguments"])
    return size


def _measure_text(text: str) -> int:
    ascii_count = len(text) if text.isascii() else len(text.encode("ascii", "ignore"))
    return ascii_count * _UNITS_PER_ASCII_CHARACTER + (len(text) - ascii_count) * _UNITS_PER_NON_ASCII_CHARACTER
