"""Conversion of messages to the alternating turns that the Messages, Converse and Gemini protocols require."""

from collections.abc import Iterable
from typing import NamedTuple

from .._types.exceptions import ConfigError
from .._types.output import Json


class Turn(NamedTuple):
    """The content blocks of consecutive messages with one `role`, which is "user" or "assistant"."""

    role: str
    blocks: list[Json]


def merge_adjacent_turns(messages: Iterable[tuple[str, list[Json]]], last_role: str) -> list[Turn]:
    """Merge adjacent `messages` that have the same role into turns.

    Each message is a (role, blocks) pair. The role "tool" maps to "user", and messages without blocks are dropped.
    `last_role` is the role of the last message in the history.

    Raises ConfigError if no turn remains, or if `last_role` is "user" and the last turn is an assistant turn: dropping
    the blank user message would make the model continue its previous response.
    """
    turns: list[Turn] = []
    for message_role, blocks in messages:
        role = "assistant" if message_role == "assistant" else "user"
        if turns and turns[-1].role == role:
            turns[-1].blocks.extend(blocks)
        elif blocks:
            turns.append(Turn(role, list(blocks)))
    if not turns or (turns[-1].role == "assistant" and last_role == "user"):
        raise ConfigError("messages must include a user message that is not blank, and must not end with a blank one")
    return turns
