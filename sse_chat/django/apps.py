"""The configuration of the app `sse_chat.django`."""

from django.apps import AppConfig


class SseChatConfig(AppConfig):
    """The app's configuration. Its label is the prefix of the table names."""

    name = "sse_chat.django"
    label = "sse_chat"
    verbose_name = "Chat"
