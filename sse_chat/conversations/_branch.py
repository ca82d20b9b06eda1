"""`Branch`, a snapshot of a conversation's current sequence of messages."""

import time
from dataclasses import dataclass

from ._errors import access_store
from ._messages import Message, Question, Response, decode_message
from ._responses import finish_response, has_visible_output
from ._store import ConversationStore, StoredConversation, StoredMessage


def get_unix_microseconds() -> int:
    return time.time_ns() // 1000


def is_running(conversation: StoredConversation | None) -> bool:
    """Return whether a run holds an unexpired lease on `conversation`."""
    return bool(conversation and conversation.run_id and conversation.lease_expires_at > get_unix_microseconds())


@dataclass(frozen=True, slots=True)
class Branch:
    """The messages from the first question to the head of a conversation.

    Attributes:
        conversation: The conversation, or None if it does not exist.
        messages: The messages in order. If the lease of the last one has expired, its status is "interrupted".
        other_rows: The messages of all other branches, by id.
    """

    conversation: StoredConversation | None
    messages: list[Message]
    other_rows: dict[str, StoredMessage]

    def find_question_index(self, ui_id: str) -> int | None:
        """Return the index in `messages` of the question that the browser calls `ui_id`, or None."""
        for index, message in enumerate(self.messages):
            if isinstance(message, Question) and message.ui_id == ui_id:
                return index
        return None

    def has_replaced_question(self, ui_id: str) -> bool:
        """Return whether another branch has a question that the browser calls `ui_id`."""
        messages = (decode_message(row) for row in self.other_rows.values() if row.role == "user")
        return any(isinstance(message, Question) and message.ui_id == ui_id for message in messages)


def load_branch(store: ConversationStore, owner: str, conversation_id: str) -> Branch:
    """Read the current branch of the conversation `conversation_id` of `owner` from `store`, in two queries.

    The messages may be newer than the conversation. A write that is based on such a snapshot fails its version check.
    """
    with access_store():
        conversation = store.get_conversation(owner, conversation_id)
        if conversation is None:
            return Branch(None, [], {})
        rows = {row.id: row for row in store.list_messages(conversation.key)}
    messages = _collect_messages(rows, conversation.head_id)
    match messages[-1:]:
        case [Response(status="running") as response] if conversation.run_id and not is_running(conversation):
            messages[-1] = finish_response(response, "interrupted")
    match messages[-1:]:
        case [Response(status=status) as response] if response.fallback_id and status != "running":
            if not has_visible_output(response):
                messages = _collect_messages(rows, response.fallback_id)
    for message in messages:
        del rows[message.id]
    return Branch(conversation, messages, rows)


def _collect_messages(rows: dict[str, StoredMessage], head_id: str) -> list[Message]:
    """Decode the messages from the first question to `head_id`."""
    unvisited_rows = dict(rows)
    messages: list[Message] = []
    message_id = head_id
    while row := unvisited_rows.pop(message_id, None):
        messages.append(decode_message(row))
        message_id = row.parent_id
    messages.reverse()
    return messages
