"""The interface between `ConversationService` and a database. A store has no logic beyond one compare-and-swap."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from .._types.usage import Usage

type MessageStatus = Literal[
    "running", "complete", "awaiting_approval", "stopped", "truncated", "failed", "interrupted"
]
type ListPosition = tuple[int, str]
"""The `updated_at` and the `key` of a conversation, which determine its position in a list."""


@dataclass(frozen=True, slots=True, kw_only=True)
class StoredConversation:
    """The row of one conversation. Times are in microseconds since the Unix epoch.

    Attributes:
        key: The primary key, 32 random hexadecimal digits. A conversation that is deleted and recreated gets a new one.
        owner: The owner's id, of up to 255 characters.
        id: The id that the browser chose, of up to 128 characters. It is unique among the conversations of `owner`.
        title: The start of the first question, of up to 100 characters.
        created_at: The time of the first question.
        updated_at: The time at which the latest run started.
        version: 1 for a new conversation. Each write increments it.
        head_id: The `id` of the last message of the current branch.
        run_id: The 32-digit id of the run that holds the lease, or "" if there is none.
        lease_expires_at: The time after which another run may replace `run_id`.
        max_history_tokens: The history limit that last fit the model's context window, or None if none was needed.
    """

    key: str
    owner: str
    id: str
    title: str
    created_at: int
    updated_at: int
    version: int
    head_id: str
    run_id: str = ""
    lease_expires_at: int = 0
    max_history_tokens: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class StoredMessage:
    """The row of one question or one response. A response includes all of its steps, tool calls and tool results.

    Attributes:
        id: The primary key, 32 hexadecimal digits that increase with time.
        parent_id: The `id` of the previous message in the branch, or "" for a first message.
        role: "user" or "assistant".
        status: The status of a response. A question is always "complete".
        data: The content, as a JSON document without NUL characters. A store treats it as opaque text.
    """

    id: str
    parent_id: str
    role: Literal["user", "assistant"]
    status: MessageStatus
    data: str


class ConversationStore(ABC):
    """The base class of the stores of a `ConversationService`.

    Many threads and processes call the methods at once. Each method is one transaction that is committed before it
    returns, and holds no connection afterwards. The service treats any exception as an unavailable database.
    """

    @abstractmethod
    def get_conversation(self, owner: str, conversation_id: str) -> StoredConversation | None:
        """Read one conversation.

        Args:
            owner: The conversation's `owner`.
            conversation_id: The conversation's `id`.

        Returns:
            The conversation, or None if `owner` has none with that id.
        """

    @abstractmethod
    def list_conversations(self, owner: str, before: ListPosition | None, limit: int) -> list[StoredConversation]:
        """Read one page of the conversations of `owner`, in descending order of `(updated_at, key)`.

        Args:
            owner: The conversations' `owner`.
            before: If set, only conversations whose `(updated_at, key)` is less than this pair are returned.
            limit: The maximum number of conversations.

        Returns:
            The conversations.
        """

    @abstractmethod
    def list_messages(self, conversation_key: str) -> list[StoredMessage]:
        """Read the messages of all branches of one conversation.

        Args:
            conversation_key: The conversation's `key`.

        Returns:
            The messages, in any order.
        """

    @abstractmethod
    def save_conversation(self, conversation: StoredConversation, messages: Sequence[StoredMessage]) -> bool:
        """Atomically write `conversation` and `messages`, unless another writer has changed the conversation.

        Args:
            conversation: If its `version` is 1, it is inserted, unless its `owner` already has its `id`. Otherwise it
                replaces the row that has the same `key` and the preceding `version`.
            messages: The messages to insert into the conversation, or to replace by `id`.

        Returns:
            True if everything was written. False if nothing was, because the condition on `conversation` was not met.
        """

    @abstractmethod
    def delete_conversation(self, conversation_key: str) -> None:
        """Delete one conversation and its messages, if it exists. Its usage is retained.

        Args:
            conversation_key: The conversation's `key`.
        """

    @abstractmethod
    def add_usage(self, run_id: str, owner: str, ended_at: int, usage: Usage) -> None:
        """Record the usage of one run, unless it is already recorded.

        Args:
            run_id: The id of the run, 32 hexadecimal digits.
            owner: The owner of the run's conversation.
            ended_at: The time at which the run ended, in microseconds since the Unix epoch.
            usage: The run's token counts and cost.
        """

    @abstractmethod
    def sum_usage(self, owner: str, since: int) -> Usage:
        """Sum the usage that `add_usage` recorded for `owner`.

        Args:
            owner: The owner of the runs.
            since: The minimum `ended_at`.

        Returns:
            The sum, as `Usage.__add__` computes it. `Usage(0, 0, 0)` if there is no such run.
        """

    @abstractmethod
    def delete_usage(self, owner: str) -> None:
        """Delete all usage that `add_usage` recorded for `owner`.

        Args:
            owner: The owner of the runs.
        """
