"""Relaying of chat streams to browsers as server-sent events, from any WSGI framework."""

from ._event_log import EventLog, Watcher
from ._hub import StreamHub
from ._machine_store import MachineStore
from ._memory_store import MemoryStore
from ._middleware import RelayMiddleware
from ._response import SSEResponse
from ._store import LocalStream, Store
from ._ui_messages import from_ui_messages, parse_ui_approvals

__all__ = [
    "EventLog",
    "LocalStream",
    "MachineStore",
    "MemoryStore",
    "RelayMiddleware",
    "SSEResponse",
    "Store",
    "StreamHub",
    "Watcher",
    "from_ui_messages",
    "parse_ui_approvals",
]
