"""Conversations in the application's database, for the `<sse-chat>` element and for React's `useChat`."""

from ._errors import RequestRejected
from ._memory_store import MemoryConversationStore
from ._service import ConversationContext, ConversationService
from ._store import ConversationStore, StoredConversation, StoredMessage

__all__ = [
    "ConversationContext",
    "ConversationService",
    "ConversationStore",
    "MemoryConversationStore",
    "RequestRejected",
    "StoredConversation",
    "StoredMessage",
]
