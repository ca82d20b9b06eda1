"""Execution of a function on an operating system thread, even if gevent has replaced threads with greenlets."""

import sys
from collections.abc import Callable
from importlib import import_module

from .import_guard import guard_import


def run_on_native_thread(function: Callable[[], object]) -> None:
    """Call `function` on an operating system thread that runs no other code, and block until it returns.

    Call this on a dedicated `threading.Thread`. That thread runs `function` itself, unless it is a greenlet.

    An asyncio event loop requires this. All greenlets of a thread would see it as their running loop, so they could not
    start another one, and Django would reject their database queries.
    """
    monkey = sys.modules.get("gevent.monkey")
    if monkey is None or not monkey.is_module_patched("threading"):
        function()
        return
    with guard_import():
        pool = import_module("gevent.threadpool").ThreadPool(1)  # the hub's own pool is bounded, and resolves names
    try:
        pool.apply(function)
    finally:
        pool.kill()
