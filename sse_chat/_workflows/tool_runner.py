"""Execution of the tool calls of one model response: validation, approval, concurrency and results."""

import contextvars
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

from .._concurrency.app_scope import AppScope, release_idle_connections, retain_request
from .._concurrency.log import call_and_log_errors, log
from .._concurrency.worker_pool import WorkerPool
from .._protocols.history_normalization import MISSING_RESULT_TEXT
from .._types.exceptions import CallbackError, ChatError
from .._types.output import NOT_RUN_RESULT_TEXT, Json, ToolCall
from .._types.validation import describe_unknown_name
from .approvals import verified_approval_ids
from .function_errors import is_interrupt, wrap_function_error
from .run import Run
from .tool_base import BaseTool, BoundTool, ToolError
from .tool_context import ToolContext, current_tool_context
from .tool_results import ToolResultError, convert_tool_result

_TOOL_FAILURE_MESSAGE = "The tool failed. It may have done part of its work."


class Authorization(Enum):
    """What a `ToolRunner` may do with a call."""

    NEW = auto()
    """The model has just made the call. It runs unless it requires approval."""
    APPROVED = auto()
    DENIED = auto()
    UNDECIDED = auto()
    """The call is from the history, and has no decision. It never runs, because it may already have run."""


class _Disposition(Enum):
    """The outcome of a call that produced no result of its own."""

    PENDING = auto()
    DENIED = auto()
    SKIPPED = auto()


@dataclass(frozen=True, slots=True)
class _Result:
    output: object
    is_error: bool = False
    exception: BaseException | None = None
    """An exception that must end the workflow."""


type _Outcome = _Result | _Disposition
type AuthorizedCall = tuple[ToolCall, Authorization]


class ToolRunner:
    """The executor of the tool calls of one `ToolLoop` call.

    Args:
        run: The workflow's run, in which the results are recorded.
        tools: The available tools, by name.
        max_concurrent_tools: The maximum number of tools that run at once. If it is 1, they run on the current thread.
        tracers: Observers with a `trace_tool` method.
        tenant: The `tenant` option, for the tracers.

    Attributes:
        has_pending_approvals: Whether an approval has been requested.
    """

    def __init__(
        self,
        run: Run,
        tools: Mapping[str, BaseTool],
        max_concurrent_tools: int,
        tracers: Sequence[Any],
        tenant: str | int | None,
    ) -> None:
        self._run = run
        self._tools = tools
        self._max_concurrent_tools = max_concurrent_tools
        self._tracers = tracers
        self._tenant = tenant
        self._has_failed = False
        self.has_pending_approvals = False

    def run_calls(self, calls: Sequence[AuthorizedCall]) -> list[Json]:
        """Process `calls`, and return their tool messages in the same order. Request any approvals last.

        After a failure or a cancellation, no further tool starts, and the results of running tools are still recorded.

        Raises:
            ChatError: A tool or a callback raised, or the workflow must stop.
        """
        messages: list[Json] = []
        pending_calls: list[ToolCall] = []
        first_error: BaseException | None = None
        for (call, authorization), outcome in zip(calls, self._iter_outcomes(calls), strict=True):
            if outcome is _Disposition.PENDING:
                pending_calls.append(call)
                continue
            if isinstance(outcome, _Result) and outcome.exception and not first_error:
                first_error = outcome.exception
                if not is_interrupt(first_error):
                    first_error = wrap_function_error(first_error, f"the tool {call.name}")
            with suppress(CallbackError):  # `check` raises it again, after the remaining results have been recorded
                if message := self._record_outcome(call, authorization, outcome):
                    messages.append(message)
        if first_error and is_interrupt(first_error):
            raise first_error
        self._run.check()
        if first_error:
            raise first_error
        for call in pending_calls:
            self.has_pending_approvals = True
            self._run.request_approval(call)
        return messages

    def skip_calls(self, calls: Sequence[AuthorizedCall]) -> None:
        """Record that the approved and the denied calls in `calls` have not run."""
        for call, authorization in calls:
            is_denied = authorization is Authorization.DENIED
            self._record_outcome(call, authorization, _Disposition.DENIED if is_denied else _Disposition.SKIPPED)

    def _record_outcome(self, call: ToolCall, authorization: Authorization, outcome: _Outcome) -> Json | None:
        if isinstance(outcome, _Result):
            return self._run.add_tool_result(call, outcome.output, is_error=outcome.is_error)
        if outcome is _Disposition.DENIED:
            return self._run.deny_tool_call(call)
        if authorization is Authorization.APPROVED:  # without a result, the approval could be used again
            return self._run.add_tool_result(call, NOT_RUN_RESULT_TEXT, is_error=True)
        return None

    def _iter_outcomes(self, calls: Sequence[AuthorizedCall]) -> Iterator[_Outcome]:
        """Yield the outcome of each of `calls` in order, blocking until it is available."""
        if self._max_concurrent_tools == 1:
            # A commit in `on_message` must not include the uncommitted changes of a tool that failed.
            process_call = self._process_call_in_scope if self._run.delivers_messages else self._process_call
            for call, authorization in calls:
                yield process_call(call, authorization)
            return
        # The threads are not the executor's, so that tools never wait for a worker that their workflow occupies.
        pool = WorkerPool(self._max_concurrent_tools, "sse-chat-tool")
        try:
            futures = [self._submit_call(pool, call, authorization) for call, authorization in calls]
            for future in futures:
                release_idle_connections()
                yield future.result()
        except BaseException:  # such as KeyboardInterrupt
            self._run.cancellation.cancel()
            raise
        finally:
            pool.shut_down_executor()

    def _submit_call(self, pool: WorkerPool, call: ToolCall, authorization: Authorization) -> Future[_Outcome]:
        """Process `call` on `pool` with a copy of the current context, or on this thread if no thread can start."""
        context = contextvars.copy_context()
        retain_request(context)
        future: Future[_Outcome] = Future()
        process_call = partial(context.run, self._process_call_in_scope, call, authorization)
        if pool.submit_task(lambda: future.set_result(process_call())) is not None:
            future.set_result(self._process_call(call, authorization))
        return future

    def _process_call_in_scope(self, call: ToolCall, authorization: Authorization) -> _Outcome:
        """Process `call` with its own application context and database session."""
        with AppScope() as scope:
            outcome = self._process_call(call, authorization)
            if isinstance(outcome, _Result):
                scope.error = outcome.exception
        return outcome

    def _process_call(self, call: ToolCall, authorization: Authorization) -> _Outcome:
        """Validate `call`, and run it if `authorization` and the tool allow that. Never raises."""
        if authorization is Authorization.DENIED:
            return _Disposition.DENIED
        failure_text = NOT_RUN_RESULT_TEXT
        try:
            if self._must_stop():
                return _Disposition.SKIPPED
            bound_tool = self._bind_arguments(call)
            requires_approval = bound_tool.requires_approval()
            if authorization is Authorization.APPROVED:
                # If the call never awaited approval, a process that crashed may have run it.
                if not requires_approval and call.id not in verified_approval_ids.get():
                    log.warning("The approved call of tool %s was not run, because it requires no approval", call.name)
                    return _Result(MISSING_RESULT_TEXT, is_error=True)
            elif requires_approval:
                is_ignored = authorization is Authorization.UNDECIDED and not call.is_resumed
                return _Disposition.DENIED if is_ignored else _Disposition.PENDING
            if authorization is Authorization.UNDECIDED or self._must_stop():
                return _Disposition.SKIPPED
            failure_text = _TOOL_FAILURE_MESSAGE
            return _Result(self._execute_tool(call, bound_tool))
        except ToolError as error:
            if authorization is Authorization.UNDECIDED:
                return _Disposition.SKIPPED
            return _Result(str(error) or failure_text, is_error=True)
        except ToolResultError as error:
            log.error("The return value of tool %s cannot be sent to the model: %s", call.name, error)
            return _Result(f"The tool ran, but its result cannot be sent: {error}.", is_error=True)
        except BaseException as exception:
            self._has_failed = True
            return _Result(failure_text, is_error=True, exception=exception)

    def _must_stop(self) -> bool:
        try:
            self._run.check()
        except ChatError:
            return True
        return self._has_failed

    def _bind_arguments(self, call: ToolCall) -> BoundTool:
        if call.name not in self._tools:
            raise ToolError(describe_unknown_name("tool", call.name, list(self._tools)))
        return self._tools[call.name].bind_arguments(call.arguments)

    def _execute_tool(self, call: ToolCall, bound_tool: BoundTool) -> object:
        """Run `bound_tool` with the `ToolContext` and the spans of `call`, and return its converted result."""
        with ExitStack() as exit_stack:
            cancellation = self._run.cancellation.create_child()
            exit_stack.callback(cancellation.mark_finished)
            exit_stack.enter_context(current_tool_context.set(ToolContext(call.id, cancellation)))
            for tracer in self._tracers:
                call_and_log_errors("an observer", exit_stack.enter_context, tracer.trace_tool(call, self._tenant))
            return convert_tool_result(bound_tool.execute())
