"""The modules that only a call needs, which the rest of the package imports lazily.

`load_call_modules` imports them all at once, so that no later use of a lazy name has to read a file.
"""

# ruff: noqa: F401

import concurrent.futures.thread  # not deferred, because its import fails once the main thread has ended
from functools import cache

from .._concurrency.import_guard import guard_import


@cache
def load_call_modules() -> None:
    """Import the modules that build, schedule and retry a call. See `load_transport_class` for the HTTP libraries.

    Raises BusyError if no file descriptor is free for the import.
    """
    with guard_import():
        import decimal
        import difflib
        import hashlib
        import random
        import socket

        from .._client import batch, model_call
        from . import attempt_result, recovery, sibling_request, tool_attachments
