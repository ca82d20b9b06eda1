"""The migrations of the app `sse_chat.django`."""
