"""`MemoryConversationStore`, for tests and for a single process."""

import heapq
from collections import defaultdict
from collections.abc import Sequence

from .._concurrency.locks import create_lock
from .._concurrency.per_process import PerProcess
from .._types.usage import NO_USAGE, Usage
from ._store import ConversationStore, ListPosition, StoredConversation, StoredMessage


class MemoryConversationStore(ConversationStore):
    """A store whose conversations exist only in the current process, and are lost when it exits.

    The methods implement `ConversationStore`, which documents their arguments and results.
    """

    def __init__(self) -> None:
        self._lock = PerProcess(create_lock)  # guards the attributes below
        self._conversations_by_key: dict[str, StoredConversation] = {}
        self._keys_by_owner: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self._messages_by_key: defaultdict[str, dict[str, StoredMessage]] = defaultdict(dict)
        self._runs_by_owner: defaultdict[str, dict[str, tuple[int, Usage]]] = defaultdict(dict)

    def get_conversation(self, owner: str, conversation_id: str) -> StoredConversation | None:
        """Return the conversation `conversation_id` of `owner`, or None."""
        with self._lock.get():
            return self._conversations_by_key.get(self._keys_by_owner.get(owner, {}).get(conversation_id, ""))

    def list_conversations(self, owner: str, before: ListPosition | None, limit: int) -> list[StoredConversation]:
        """Return the `limit` newest conversations of `owner` whose position is less than `before`."""
        with self._lock.get():
            conversations = [self._conversations_by_key[key] for key in self._keys_by_owner.get(owner, {}).values()]
        if before is not None:
            conversations = [conversation for conversation in conversations if _get_position(conversation) < before]
        return heapq.nlargest(limit, conversations, key=_get_position)

    def list_messages(self, conversation_key: str) -> list[StoredMessage]:
        """Return all messages of the conversation `conversation_key`."""
        with self._lock.get():
            return list(self._messages_by_key.get(conversation_key, {}).values())

    def save_conversation(self, conversation: StoredConversation, messages: Sequence[StoredMessage]) -> bool:
        """Write `conversation` and `messages` if the preceding version is current, and return whether it was."""
        with self._lock.get():
            previous = self.get_conversation(conversation.owner, conversation.id)
            if previous is None:
                is_current = conversation.version == 1
            else:
                is_current = previous.key == conversation.key and previous.version == conversation.version - 1
            if is_current:
                self._conversations_by_key[conversation.key] = conversation
                self._keys_by_owner[conversation.owner][conversation.id] = conversation.key
                self._messages_by_key[conversation.key].update({message.id: message for message in messages})
            return is_current

    def delete_conversation(self, conversation_key: str) -> None:
        """Delete the conversation `conversation_key` and its messages."""
        with self._lock.get():
            if conversation := self._conversations_by_key.pop(conversation_key, None):
                del self._keys_by_owner[conversation.owner][conversation.id]
                del self._messages_by_key[conversation_key]

    def add_usage(self, run_id: str, owner: str, ended_at: int, usage: Usage) -> None:
        """Record `usage` and `ended_at` for the run `run_id` of `owner`, unless it is already recorded."""
        with self._lock.get():
            self._runs_by_owner[owner].setdefault(run_id, (ended_at, usage))

    def sum_usage(self, owner: str, since: int) -> Usage:
        """Return the total usage of the runs of `owner` that ended at or after `since`."""
        with self._lock.get():
            runs = list(self._runs_by_owner.get(owner, {}).values())
        return sum((usage for ended_at, usage in runs if ended_at >= since), NO_USAGE)

    def delete_usage(self, owner: str) -> None:
        """Delete the usage of all runs of `owner`."""
        with self._lock.get():
            self._runs_by_owner.pop(owner, None)


def _get_position(conversation: StoredConversation) -> ListPosition:
    return conversation.updated_at, conversation.key
