"""A hook that stops the library's threads before uWSGI's master forks its workers.

uWSGI forks without Python's fork hooks, and has no pre-fork callback either. So the first thread that starts in the
master sets a `sys.monitoring` event on the frame that returns the application to uWSGI.
"""

import inspect
import sys
import threading
from types import CodeType, FrameType

from .._concurrency.locks import create_lock
from .._concurrency.log import log
from .._concurrency.per_process import PerProcess
from .._concurrency.pre_fork import ForkPreparer, stop_threads

_TOOL_IDS = (4, 3, 5, 2, 1, 0)
"""The tool ids of `sys.monitoring` in order of preference: the unassigned ids are first."""


class PreForkHook:
    """A `sys.monitoring` callback that runs `stop_threads` when the application has finished loading."""

    def __init__(self) -> None:
        self._lock = create_lock()  # guards the attributes below
        self._preparers: set[ForkPreparer] = set()
        self._loader_frame: FrameType | None = None
        self._tool_id = 0

    def install_hook(self, preparer: ForkPreparer | None) -> None:
        """Add `preparer` to `_preparers`, and register the `sys.monitoring` callback if it is not yet registered."""
        with self._lock:
            if preparer:
                self._preparers.add(preparer)
            if self._loader_frame is not None:
                return
            frame = _find_loader_frame()
            tool_id = next((candidate for candidate in _TOOL_IDS if sys.monitoring.get_tool(candidate) is None), None)
            if frame is None or tool_id is None:
                return
            self._loader_frame = frame
            self._tool_id = tool_id
            sys.monitoring.use_tool_id(tool_id, "sse_chat")
            sys.monitoring.register_callback(tool_id, sys.monitoring.events.PY_RETURN, self._handle_return)
            sys.monitoring.set_local_events(tool_id, frame.f_code, sys.monitoring.events.PY_RETURN)

    def _handle_return(self, code: CodeType, instruction_offset: int, return_value: object) -> None:
        frame = inspect.currentframe()
        if frame is None or frame.f_back is not self._loader_frame:  # a nested import runs the same code object
            return
        try:
            if running_threads := stop_threads(self._preparers):
                log.error(
                    "uWSGI is about to fork while threads are running (%s), so its workers may crash; "
                    "let each call finish while the application loads, or use --lazy-apps",
                    ", ".join(sorted({thread.name for thread in running_threads})),
                )
        finally:
            with self._lock:
                sys.monitoring.free_tool_id(self._tool_id)
                self._loader_frame = None
                self._preparers.clear()


def _find_loader_frame() -> FrameType | None:
    """Return the main thread's outermost frame that uWSGI called, skipping the frames of a pyuwsgi launcher."""
    run_server = getattr(sys.modules.get("pyuwsgi"), "run", None)
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and frame.f_back:
        caller = frame.f_back
        if run_server and ("pyuwsgi" in caller.f_code.co_names or caller.f_globals.get("run") is run_server):
            break
        frame = caller
    return frame


pre_fork_hook = PerProcess(PreForkHook)
