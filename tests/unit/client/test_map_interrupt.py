"""Tests of the cancellation of the active calls of `map` on SIGINT."""

import pytest

from ...support.programs import posix_only, run_python

SCRIPT = """
import signal, sys, threading
from sse_chat.testing import FakeServer, Reply, Stall

def interrupt_main_thread():
    global stalled_request
    stalled_request = server.wait_for_request(prompt_count)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
prompt_count = int(sys.argv[1])
with FakeServer(*["a"] * (prompt_count - 1), Reply(Stall())) as server:
    try:
        threading.Thread(target=interrupt_main_thread).start()
        list(server.provider().map(["hi"] * prompt_count, concurrency=1))
    except KeyboardInterrupt:
        print(stalled_request.client_left.wait(10))
"""


@posix_only
@pytest.mark.parametrize("prompt_count", [1, 3])
def test_map_on_sigint_during_last_prompt_cancels_active_call(prompt_count):
    assert run_python(SCRIPT, prompt_count) == "True"
