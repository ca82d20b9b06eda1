"""The first write of a run, which commits its input and acquires the conversation's lease."""

import secrets
from dataclasses import replace

from .._protocols.message_helpers import text_of
from ._branch import Branch, get_unix_microseconds, is_running
from ._errors import access_store
from ._messages import Message, Question, encode_message
from ._plans import RunPlan, build_conflict_rejection
from ._store import ConversationStore, StoredConversation

LEASE_MICROSECONDS = 12_000_000
_MAX_TITLE_LENGTH = 100
_RUN_IN_PROGRESS_MESSAGE = "This conversation already has a running response; wait for it, or stop it"


def check_lease_is_free(branch: Branch) -> None:
    """Raise RequestRejected (409) if a run holds the lease on the conversation of `branch`."""
    if is_running(branch.conversation):
        raise build_conflict_rejection(_RUN_IN_PROGRESS_MESSAGE)


def acquire_lease(
    store: ConversationStore, owner: str, conversation_id: str, branch: Branch, plan: RunPlan
) -> StoredConversation:
    """Commit the messages of `plan` with a new lease, and return the conversation as it was saved.

    Raises RequestRejected (409) if the conversation has changed since `branch` was read.
    """
    now = get_unix_microseconds()
    previous = branch.conversation or _create_conversation(owner, conversation_id, plan.new_question, now)
    conversation = replace(
        previous,
        version=previous.version + 1,
        updated_at=now,
        head_id=plan.response.id,
        run_id=secrets.token_hex(16),
        lease_expires_at=now + LEASE_MICROSECONDS,
    )
    interrupted_messages = branch.messages[-1:] if previous.run_id else []
    messages: dict[str, Message] = {
        message.id: message for message in (*interrupted_messages, plan.new_question, plan.response) if message
    }
    rows = [encode_message(message) for message in messages.values()]
    with access_store():
        is_saved = store.save_conversation(conversation, rows)
    if not is_saved:
        raise build_conflict_rejection(_RUN_IN_PROGRESS_MESSAGE)
    return conversation


def _create_conversation(owner: str, conversation_id: str, question: Question | None, now: int) -> StoredConversation:
    """Return version 0 of a conversation whose first `question` arrived at the time `now`."""
    assert question is not None
    text = text_of(question.history[0]).strip() or question.parts[0].get("filename", "")
    return StoredConversation(
        key=secrets.token_hex(16),
        owner=owner,
        id=conversation_id,
        title=" ".join(text[:_MAX_TITLE_LENGTH].replace("\0", " ").split()),
        created_at=now,
        updated_at=now,
        version=0,
        head_id="",
    )
