"""`Trial`, the measurement of one pool size, and the entry point of its child processes.

Each trial runs in new processes, so each size has a cold start and its own peak memory.

The parent and each child process exchange lines of JSON. The child sends `_READY_MESSAGE` (0), and receives its
`Trial`. The child then sends progress counts, and finally its `Samples`.
"""

import os
import secrets
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace

import orjson

from .._executor.executor import StreamAsyncExecutor
from .._provider.registry import import_modules
from .._types.exceptions import ChatError
from .._types.request import ChatRequest
from .._types.secrets import read_key_from_environment
from .._types.settings import RetryPolicy, Timeouts
from ..providers import ChatProvider, create
from .load import NonBlockingRecorderCallback, StreamRecorder, run_load
from .measurement import Measurement, Samples, summarize_samples
from .processes import raise_open_file_limit, run_child_process

_READY_MESSAGE = 0


@dataclass(frozen=True, slots=True)
class Trial:
    """The endpoint, the load and the pool size of one measurement."""

    model: str
    base_url: str | None
    api_key_env: str | None
    prompt: str
    max_tokens: int
    expected_text: str | None
    """The text that the built-in server sends, or None for a real endpoint."""
    stream_count: int
    arrival_rate: float | None
    """The arrivals per second over all processes, or None for a burst."""
    max_queue: int
    use_selector: bool
    """Whether the selector thread reads the streams. If False, each worker makes blocking reads."""
    imports: Sequence[str] = ()
    process_count: int = 1
    pool_size: int = 1
    """The number of workers in each process."""
    seed: int = 0

    @property
    def arrival_rate_per_process(self) -> float | None:
        if self.arrival_rate is None:
            return None
        return self.arrival_rate / self.process_count

    def create_provider(self) -> ChatProvider:
        """Import the modules in `imports`, and create a provider for `model` with `pool_size` dedicated workers."""
        import_modules(self.imports)
        return create(
            self.model,
            base_url=self.base_url,
            api_key=read_key_from_environment(self.api_key_env) if self.api_key_env else None,
            proxies=None if self.expected_text is None else {},
            executor=StreamAsyncExecutor(self.pool_size, self.max_queue, use_selector=self.use_selector),
            timeouts=Timeouts(queue=None),
            # Retries would send more requests than the user confirmed.
            retry=RetryPolicy(attempts=1),
        )

    def run_trial(self, on_progress: Callable[[int], object]) -> Measurement:
        """Run the load in `process_count` child processes, and return the combined statistics.

        Like the worker processes of a web server, each child has an equal share of the load and its own queue.
        `on_progress` is called from reader threads with the total number of finished streams.
        """
        finished_counts = [0] * self.process_count

        def receive_samples(process_index: int) -> Samples:
            for line in stdout_pipes[process_index]:
                message = orjson.loads(line)
                if isinstance(message, dict):
                    return Samples(**message)
                finished_counts[process_index] = message
                on_progress(sum(finished_counts))
            raise ChatError(f"the process that measured pool size {self.pool_size} exited without a result")

        with ThreadPoolExecutor(self.process_count) as reader_pool, ExitStack() as stack:
            processes = [
                stack.enter_context(run_child_process("sse_chat._bench.trial")) for _ in range(self.process_count)
            ]
            stdin_pipes = [process.stdin for process in processes if process.stdin]
            stdout_pipes = [process.stdout for process in processes if process.stdout]
            # Wait for every ready message, so that all processes start their load together.
            for stdout_pipe in stdout_pipes:
                stdout_pipe.readline()
            for process_index, stdin_pipe in enumerate(stdin_pipes):
                stdin_pipe.write(orjson.dumps(self._build_process_trial(process_index)) + b"\n")
                stdin_pipe.flush()
            return summarize_samples(*reader_pool.map(receive_samples, range(self.process_count)))

    def _build_process_trial(self, process_index: int) -> Trial:
        """Return a copy of this trial for the child process at `process_index`.

        The copy has an equal share of `stream_count` and `arrival_rate`, and uses `process_index` as its `seed`.
        """
        stream_count = len(range(process_index, self.stream_count, self.process_count))
        return replace(self, stream_count=stream_count, arrival_rate=self.arrival_rate_per_process, seed=process_index)


def _send_to_parent(message: object) -> None:
    print(orjson.dumps(message).decode(), file=sys.__stdout__, flush=True)


def _exit_when_stdin_closes() -> None:
    """Block until standard input is closed, which happens when the parent exits, and then exit this process."""
    sys.stdin.buffer.read()
    os._exit(1)


def run_trial_process() -> None:
    """Run one child process: read a `Trial` from standard input, generate its load, and send the samples."""
    raise_open_file_limit()
    # A module in `Trial.imports` may print, and the parent parses every line of the real stdout as JSON.
    sys.stdout = sys.stderr
    _send_to_parent(_READY_MESSAGE)
    trial = Trial(**orjson.loads(sys.stdin.buffer.readline()))
    threading.Thread(target=_exit_when_stdin_closes, daemon=True).start()
    provider = trial.create_provider()

    def start_stream(recorder: StreamRecorder) -> None:
        # The random prefix prevents hits in the server's prefix cache, which would understate the latency.
        message = {"role": "user", "content": f"(Request {secrets.token_hex(4)}) {trial.prompt}"}
        request = ChatRequest([message], max_tokens=trial.max_tokens)
        provider.stream_chat(request, NonBlockingRecorderCallback(recorder))

    samples = run_load(
        start_stream,
        trial.stream_count,
        arrival_rate=trial.arrival_rate,
        expected_text=trial.expected_text,
        on_progress=_send_to_parent,
        seed=trial.seed,
    )
    _send_to_parent(samples)
    os._exit(0)


if __name__ == "__main__":
    run_trial_process()
