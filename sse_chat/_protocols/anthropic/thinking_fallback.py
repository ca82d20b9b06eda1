"""Fallbacks for requests whose thinking settings or blocks Claude rejects, in the Messages and Converse formats."""

import re
from collections.abc import Callable

from ..._framing.lenient_json import coerce_dict
from ..._types.output import Json
from .request import THINKING_BLOCK_TYPES

_STALE_THINKING_ERROR_PATTERN = re.compile(
    r"(signature|\bdata\b).{0,30}thinking|thinking.{0,80}(signature|modified|different conversation)", re.IGNORECASE
)
_ADAPTIVE_THINKING_ERROR_PATTERN = re.compile(
    "adaptive thinking is not supported|not support (adaptive thinking|the effort parameter)"
    r"|thinking.{0,30}tag 'adaptive'|output_config(\.effort)?: Extra inputs",
    re.IGNORECASE,
)
_THINKING_MISMATCH_ERROR_PATTERN = re.compile(
    "must start with a thinking block|Expected `thinking` or `redacted_thinking`|When thinking is disabled"
)
_BUDGET_TOKENS_BY_EFFORT = {"low": 2048, "medium": 4096, "high": 16384, "xhigh": 32768, "max": 32768}
_MIN_BUDGET_TOKENS = 1024
_CONVERSE_TOOL_RESULT_KEYS = {"toolResult", "cachePoint"}


def repair_thinking(fields: Json, turns: list[Json], error_message: str, convert_to_budget: Callable[[], bool]) -> bool:
    """Modify a request to resolve the thinking error that `error_message` reports.

    Args:
        fields: The object that contains the request's `thinking` field. It is modified in place.
        turns: The request's messages, from which invalid thinking blocks are removed.
        error_message: The message of the error response.
        convert_to_budget: Replaces adaptive thinking with a token budget, and returns whether it changed the request.

    Returns:
        True if the request was converted to a token budget, which later requests to this model also need.
    """
    was_converted = False
    if is_stale_thinking_error(error_message):
        remove_thinking_blocks(turns)
    elif is_adaptive_thinking_error(error_message):
        was_converted = convert_to_budget()
    disable_thinking_on_mismatch(fields, turns, error_message)
    return was_converted


def is_stale_thinking_error(error_message: str) -> bool:
    """Return whether `error_message` reports that Claude rejected a replayed thinking block as no longer valid.

    A thinking block becomes invalid when the system prompt, the tools or an earlier turn changes after the block was
    generated. The request can be retried without its thinking blocks.

    Args:
        error_message: The message of the error response.

    Returns:
        True if `error_message` reports an invalid or modified thinking block.
    """
    return bool(_STALE_THINKING_ERROR_PATTERN.search(error_message))


def is_adaptive_thinking_error(error_message: str) -> bool:
    """Return whether `error_message` reports that the Claude model does not support adaptive thinking or `effort`.

    The request can be retried after `use_thinking_budget` has converted it.

    Args:
        error_message: The message of the error response.

    Returns:
        True if `error_message` reports that adaptive thinking or the `effort` parameter is unsupported.
    """
    return bool(_ADAPTIVE_THINKING_ERROR_PATTERN.search(error_message))


def use_thinking_budget(fields: Json, max_tokens: int) -> bool:
    """Replace adaptive thinking in `fields` with a fixed token budget, which Claude models up to version 4.5 require.

    `output_config.effort` is removed. Its value selects the budget: 2,048 tokens for "low", 16,384 for "high", 32,768
    for "xhigh" and "max", and otherwise 4,096. The budget is capped at half of `max_tokens`, but is at least 1,024.

    Args:
        fields: The object that contains `thinking` and `output_config`: a Messages request body, or the
            `additionalModelRequestFields` of a Converse request body. It is modified in place.
        max_tokens: The output token limit of the request.

    Returns:
        True if `fields` was modified. False if it does not request adaptive thinking, or if `max_tokens` is 1,024 or
        less.
    """
    is_adaptive = coerce_dict(fields.get("thinking")).get("type") == "adaptive"
    if not is_adaptive or max_tokens <= _MIN_BUDGET_TOKENS:
        return False
    effort = fields.get("output_config", {}).pop("effort", "")
    requested_tokens = _BUDGET_TOKENS_BY_EFFORT.get(effort, _BUDGET_TOKENS_BY_EFFORT["medium"])
    if "output_config" in fields and not fields["output_config"]:
        del fields["output_config"]
    budget_tokens = max(_MIN_BUDGET_TOKENS, min(requested_tokens, max_tokens // 2))
    fields["thinking"] = {"type": "enabled", "budget_tokens": budget_tokens}
    return True


def remove_thinking_blocks(turns: list[Json]) -> None:
    for turn in turns:
        if isinstance(turn["content"], list):
            turn["content"] = [block for block in turn["content"] if not _is_thinking_block(block)]


def disable_thinking_on_mismatch(fields: Json, turns: list[Json], error_message: str = "") -> None:
    """Remove the thinking blocks from `turns`, and disable the thinking budget in `fields`, on a thinking mismatch.

    A mismatch means that the unfinished assistant turn is inconsistent with `fields["thinking"]`. With a thinking
    budget, that turn must start with a signed thinking block, which a turn from a browser or from another vendor does
    not have. A mismatch is detected in `turns`, or reported by the vendor in `error_message`. The change applies to one
    request.
    """
    has_budget = coerce_dict(fields.get("thinking")).get("type") == "enabled"
    is_mismatch_reported = bool(_THINKING_MISMATCH_ERROR_PATTERN.search(error_message))
    if is_mismatch_reported or (has_budget and _is_thinking_block_missing(turns)):
        remove_thinking_blocks(turns)
        if has_budget:
            fields["thinking"] = {"type": "disabled"}


def _is_thinking_block_missing(turns: list[Json]) -> bool:
    """Return whether the first assistant turn after the last user input in `turns` has no leading thinking block."""
    is_missing = False
    for turn in reversed(turns):
        blocks = turn["content"] if isinstance(turn["content"], list) else [{"type": "text"}]
        if turn["role"] == "assistant":
            is_missing = not blocks or not _is_thinking_block(blocks[0])
        elif not all(_is_tool_result_block(block) for block in blocks):
            break
    return is_missing


def _is_thinking_block(block: Json) -> bool:
    return block.get("type") in THINKING_BLOCK_TYPES or "reasoningContent" in block


def _is_tool_result_block(block: Json) -> bool:
    """Return whether `block` is a tool result, or a Converse cache point, which can follow one."""
    return block.get("type") == "tool_result" or not _CONVERSE_TOOL_RESULT_KEYS.isdisjoint(block)
