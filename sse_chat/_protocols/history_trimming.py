"""Removal of the oldest turns from a request (the `max_history_tokens` option).

A turn is a question, which is a user message, and the messages that follow it up to the next question.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from .._types.exceptions import ConfigError
from .._types.output import Json
from .._types.request import ChatRequest, replace_fields_without_validation
from .._types.usage import UNITS_PER_TOKEN, estimate_prompt_tokens, measure_message
from .history_normalization import CORRECTION_KEY, SYSTEM_ROLES, is_blank_message


class DroppedHistory(NamedTuple):
    """The number of messages that `trim_history` removed, and the ids of the tool calls in those messages."""

    message_count: int = 0
    call_ids: tuple[str, ...] = ()


def trim_history(request: ChatRequest) -> tuple[ChatRequest, DroppedHistory]:
    """Return `request` without the oldest turns that exceed `request.max_history_tokens`, and what was removed.

    System messages and the last turn are always retained, so the result exceeds the limit if they do. `request` is not
    modified. The time is linear in the size of `request.messages`.

    Raises:
        ConfigError: The system messages and the last question exceed the limit, and no tool result follows them.
    """
    max_tokens = request.max_history_tokens
    if max_tokens is None:
        return request, DroppedHistory()
    messages = request.messages
    _check_last_question(messages, max_tokens)
    start_index = _find_start_index(messages, max_tokens * UNITS_PER_TOKEN)
    system_messages = [message for message in messages[:start_index] if message["role"] in SYSTEM_ROLES]
    call_ids = [call["id"] for message in messages[:start_index] for call in message.get("tool_calls", ())]
    trimmed_request = replace_fields_without_validation(request, messages=(*system_messages, *messages[start_index:]))
    return trimmed_request, DroppedHistory(start_index - len(system_messages), tuple(call_ids))


def _is_question(message: Json) -> bool:
    return message["role"] == "user" and CORRECTION_KEY not in message and not is_blank_message(message)


def estimate_minimum_tokens(messages: Sequence[Json]) -> int:
    """Return the lowest valid `max_history_tokens` for `messages`: the size of the system messages and last question.

    It is 1 if a tool result follows the question, because an error would discard the work of the tool.
    """
    required_messages = [message for message in messages if message["role"] in SYSTEM_ROLES]
    for message in reversed(messages):
        if message["role"] == "tool":
            return 1
        if _is_question(message):
            required_messages.append(message)
            break
    return estimate_prompt_tokens(required_messages, tools=None)


def _check_last_question(messages: Sequence[Json], max_tokens: int) -> None:
    """Raise ConfigError if `estimate_minimum_tokens(messages)` exceeds `max_tokens`."""
    token_count = estimate_minimum_tokens(messages)
    if token_count > max_tokens:
        raise ConfigError(
            f"The last user message and the system messages have an estimated {token_count} tokens, which exceeds "
            f"max_history_tokens={max_tokens}; shorten them or increase max_history_tokens"
        )


def _list_turn_indexes(messages: Sequence[Json]) -> deque[int]:
    """Return the index of each question in `messages`, except those between a tool call and its result.

    Some vendors reuse a call id in a later response, so a result matches the most recent pending call with its id.
    """
    turn_indexes: deque[int] = deque()
    pending_indexes_by_call_id: defaultdict[str, list[int]] = defaultdict(list)
    for index, message in enumerate(messages):
        if _is_question(message):
            turn_indexes.append(index)
        elif message["role"] == "tool" and (pending_indexes := pending_indexes_by_call_id[message["tool_call_id"]]):
            call_index = pending_indexes.pop()
            while turn_indexes and turn_indexes[-1] > call_index:
                turn_indexes.pop()
        for call in message.get("tool_calls", ()):
            pending_indexes_by_call_id[call["id"]].append(index)
    return turn_indexes


def _find_start_index(messages: Sequence[Json], max_size: int) -> int:
    """Return the index in `messages` before which only system messages are retained.

    `max_size` is in the units of `measure_message`. The loop replays the growth of the conversation. Whenever a message
    exceeds the capacity that the system messages leave, the oldest turns are dropped until the rest fits, and then for
    as long as half of that capacity remains in use. Each decision depends only on earlier messages, so later requests
    repeat it, and share the prefix that a vendor's prompt cache requires.
    """
    turn_indexes = _list_turn_indexes(messages)
    droppable_sizes = (0 if message["role"] in SYSTEM_ROLES else measure_message(message) for message in messages)
    offsets = list(accumulate(droppable_sizes, initial=0))
    capacity = max_size
    start_index = 0
    for index, message in enumerate(messages):
        if message["role"] in SYSTEM_ROLES:
            capacity -= measure_message(message)
        end_offset = offsets[index + 1]
        if end_offset - offsets[start_index] <= capacity:
            continue
        while turn_indexes and turn_indexes[0] <= index:
            is_within_capacity = end_offset - offsets[start_index] <= capacity
            if is_within_capacity and 2 * (end_offset - offsets[turn_indexes[0]]) < capacity:
                break
            start_index = turn_indexes.popleft()
    return start_index
