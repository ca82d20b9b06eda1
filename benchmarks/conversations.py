"""The measurement of loading a long stored conversation."""

import statistics
import time
import uuid

from sse_chat.conversations import ConversationService, StoredConversation
from sse_chat.conversations._messages import Question, Response, encode_message
from sse_chat.conversations._responses import finish_response
from sse_chat.providers import OpenAICompatible

from .databases import DjangoDatabase, SQLAlchemyDatabase

_OWNER = "user"
_QUESTION_TEXT = "Where is my order? " * 5
_RESPONSE_TEXT = "It has left the warehouse. " * 30
_LOAD_COUNT = 5


def store_conversation(store, message_count, owner=_OWNER):
    """Write a conversation of `owner` with one branch of `message_count` messages to `store`, and return its id."""
    rows = []
    for index in range(message_count // 2):
        question = Question(
            parent_id=rows[-1].id if rows else "",
            ui_id=f"question{index}",
            parts=[{"type": "text", "text": _QUESTION_TEXT}],
        )
        response = Response(
            parent_id=question.id,
            events=[("content", {"text": _RESPONSE_TEXT})],
            history=[{"role": "assistant", "content": _RESPONSE_TEXT}],
        )
        rows += [encode_message(question), encode_message(finish_response(response, "complete"))]
    key = uuid.uuid4().hex
    conversation = StoredConversation(
        key=key, owner=owner, id=key, title="", created_at=0, updated_at=0, version=1, head_id=rows[-1].id
    )
    store.save_conversation(conversation, rows)
    return conversation.id


def measure_message_loading(origin, database_url, uses_django, message_count):
    """Return the median duration, in seconds, and the query count of `list_messages` for `message_count` messages.

    The store is on `database_url`, through Django if `uses_django` is true, and otherwise through SQLAlchemy. The model
    server at `origin` receives no request. Raises RuntimeError if a message is missing.
    """
    database = DjangoDatabase(database_url) if uses_django else SQLAlchemyDatabase(database_url)
    service = ConversationService(OpenAICompatible("m", base_url=origin), database.store)
    conversation_id = store_conversation(database.store, message_count)
    with database.capture_queries() as queries:
        loaded_count = len(service.list_messages(_OWNER, conversation_id))
    if loaded_count != message_count:
        raise RuntimeError(f"list_messages returned {loaded_count} of {message_count} messages")
    durations = []
    for _ in range(_LOAD_COUNT):
        start_time = time.perf_counter()
        service.list_messages(_OWNER, conversation_id)
        durations.append(time.perf_counter() - start_time)
    return {"load_time": statistics.median(durations), "query_count": len(queries)}
