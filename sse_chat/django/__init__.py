"""The Django app for a `ConversationService`, and a response helper. Requires the extra `sse-chat[django]`."""

try:
    import django  # noqa: F401
except ImportError as error:
    raise ModuleNotFoundError("sse_chat.django requires Django: install the extra sse-chat[django]") from error

from ._responses import to_django_response
from ._store import DjangoConversationStore
from ._urls import create_urlpatterns

__all__ = ["DjangoConversationStore", "create_urlpatterns", "to_django_response"]
