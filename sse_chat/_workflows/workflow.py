"""`Workflow`, a client that runs a multi-step function as one call."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from .._client.call import Call
from .._client.call_group import CallGroup, current_call_group
from .._client.client import ChatClient
from .._concurrency.app_scope import AppScope
from .._concurrency.cancellation import CancellationToken
from .._concurrency.log import call_and_log_errors
from .._concurrency.read_batch import ReadBatch, current_read_batch
from .._executor.callback import StreamCallback, coerce_callback
from .._executor.executor import StreamAsyncExecutor
from .._executor.handle import CancellationHandle
from .._protocols.schemas import get_validation_schema
from .._provider.call_modules import load_call_modules
from .._types.call_record import WORKFLOW_VENDOR, Observer, is_tracer
from .._types.exceptions import CallbackError, ChatError, StreamCancelled
from .._types.request import ChatRequest
from .._types.results import ChatResult
from .._types.settings import Timeouts
from .._types.typed_format import TypedFormat
from .approvals import check_approvals
from .function_errors import check_plain_function, is_interrupt, wrap_function_error
from .output import WorkflowOutput
from .return_value import emit_return_value
from .run import Run

type WorkflowFunction = Callable[[Run, ChatRequest], object]


class Workflow(ChatClient):
    """A client that runs `function(run, request)` as one call, with one handle and one terminal callback.

    For `stream` and `stream_chat`, the function runs on one executor worker. For `chat`, it runs on the caller's
    thread. Cancelling the workflow cancels every call that was started inside the function.

    Args:
        function: A synchronous function that takes a `Run` and the `ChatRequest`. It produces output through the
            `Run`, or by returning a string or a `ChatResult`. A `ChatError` that it raises becomes the error of the
            call, and any other exception becomes a `CallbackError`.
        executor: The executor for streaming calls. Default: the process-wide executor.
        observers: Functions that receive a `CallRecord` after each call of the workflow.

    Attributes:
        name: The name of `function`, which identifies the workflow in results, logs and telemetry.

    Raises:
        ConfigError: `function` is not callable, is async or is a generator function, or another argument is invalid.
    """

    def __init__(
        self,
        function: WorkflowFunction,
        *,
        executor: StreamAsyncExecutor | None = None,
        observers: Iterable[Observer] = (),
    ) -> None:
        check_plain_function("a workflow", function)
        super().__init__(executor, observers)
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self._function = function
        load_call_modules()

    def do_chat(self, request: ChatRequest) -> ChatResult:
        """Run the workflow function with `request` on the calling thread, and return the result once it has finished.

        Args:
            request: The request to pass to the function.

        Returns:
            The combined result of the workflow's output.

        Raises:
            ChatError: The workflow failed or was cancelled.
        """
        return self._create_workflow_call(request, None).run_in_current_thread()

    def do_stream_chat(self, request: ChatRequest, callback: StreamCallback) -> CancellationHandle:
        """Submit the workflow function to the executor with `request` and `callback`, and return a handle immediately.

        Args:
            request: The request to pass to the function.
            callback: The consumer of the workflow's output.

        Returns:
            The handle with which to cancel the call or to wait for its result.

        Raises:
            BusyError: The executor's queue is full.
            ClosedError: The workflow or the executor is closed.
        """
        callback = coerce_callback(callback)
        return self._start_call(self._create_workflow_call(request, callback), callback)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name})"

    def _create_workflow_call(self, request: ChatRequest, callback: StreamCallback | None) -> Call:
        enclosing_group = current_call_group.get()
        check_approvals(request, enclosing_group.answered_call_ids if enclosing_group else ())
        return _WorkflowCall(
            self.name, self._function, request, callback, self.observers, self._create_cancellation_token()
        )


class _WorkflowCall(Call):
    """A call that executes a workflow function. The calls that the function starts belong to `_child_call_group`."""

    def __init__(
        self,
        name: str,
        function: WorkflowFunction,
        request: ChatRequest,
        callback: StreamCallback | None,
        observers: Sequence[Observer],
        cancellation: CancellationToken,
    ) -> None:
        super().__init__(request, request.timeouts or Timeouts(), callback, observers, cancellation)
        self._name = name
        self._function = function
        self._output = WorkflowOutput(callback)
        self._parsed_output: object = None
        tracers: Sequence[Observer] = list(filter(is_tracer, observers))
        if not tracers and self._parent_call_group:
            tracers = self._parent_call_group.tracers
        self._child_call_group = CallGroup(cancellation, self.handles, tracers, request)

    def reserve_capacity(self, wake: Callable[[], object]) -> bool:
        """Return True, because a workflow needs no provider capacity: each child call acquires its own.

        `wake` is unused.
        """
        return True

    def _execute_call(self) -> bool:
        self._record_start_time()
        self.cancellation.attach_interrupt(self._cancel_child_calls)
        self.cancellation.set_deadline(self._total_deadline)
        self.cancellation.enforce_deadline()
        with ExitStack() as exit_stack:
            for tracer in self._child_call_group.tracers:
                call_and_log_errors("an observer", self._start_trace, tracer, exit_stack)
            exit_stack.enter_context(current_call_group.set(self._child_call_group))
            exit_stack.enter_context(current_read_batch.set(ReadBatch(self.cancellation)))
            # On a worker, the function gets a separate AppScope and thus a separate database session. Otherwise a
            # commit in the terminal callback would also commit the partial changes of a tool that failed.
            scope = AppScope()
            if self.completion.thread_id:
                exit_stack.enter_context(scope)
            try:
                self._run_function()
            except BaseException as error:
                scope.error = error.__cause__ if isinstance(error, CallbackError) else error
                raise
        return True

    def _cancel_child_calls(self) -> None:
        self._child_call_group.calls.cancel_all_tokens(is_shutdown=self.cancellation.is_shutdown)

    def _start_trace(self, tracer: Any, exit_stack: ExitStack) -> None:
        exit_stack.enter_context(tracer.trace_workflow(self._name, self.tenant))

    def _run_function(self) -> None:
        """Run the workflow function and validate its output. Then close `_child_call_group` and `_output`."""
        run = Run(self._output, self._child_call_group, self.cancellation, self._timeouts, self._request)
        has_failed = True
        try:
            self._invoke_function(run)
            run.check()
            self._validate_typed_output()
            has_failed = False
        finally:
            self._child_call_group.close_group(cancel=has_failed)
            self._output.close_output(runs_tools=run.runs_tools)
        if self._output.consumer_error:  # from `on_message`, for the last message
            raise self._output.consumer_error

    def _invoke_function(self, run: Run) -> None:
        """Call the workflow function with `run` and the request, and emit its return value.

        Any exception other than a ChatError or an interrupt is raised as a CallbackError.
        """
        try:
            emit_return_value(self._function(run, self._request), run, self._output)
        except ChatError as error:
            self._output.transcript.preserve_tool_messages(error.partial)
            if isinstance(error, StreamCancelled) and not self.cancellation.reason:
                # Only a child call was cancelled, for example because its client is closing.
                self.cancellation.cancel(is_shutdown=error.partial.is_shutdown)
            run.check()
            raise
        except BaseException as cause:
            if is_interrupt(cause):
                raise
            raise self._output.consumer_error or wrap_function_error(cause, f"the workflow {self._name}") from cause

    def _validate_typed_output(self) -> None:
        """Validate the output and store the parsed value in `_parsed_output`, if `response_format` is a class.

        No step has validated the text if the function produced it directly, for example from a cache.
        """
        response_format = self._request.response_format
        if not isinstance(response_format, TypedFormat):
            return
        result = self._output.transcript.build_result(self._start_time, has_failed=False)
        if result.tool_calls:
            return
        if result.parsed is None:
            self._parsed_output = response_format.validate_result(result)
        else:
            self._parsed_output = result.parsed

    def _release_resources(self) -> None:
        """Do nothing, because a workflow holds no lease."""

    def _build_result(self, queued: float, total: float, *, has_failed: bool) -> ChatResult:
        result = self._output.transcript.build_result(self._start_time + queued, has_failed=has_failed)
        if self._parsed_output is not None and not has_failed:
            result = replace(result, parsed=self._parsed_output)
        stats = replace(result.stats, queued=queued, total=total, attempts=self._child_call_group.list_attempts())
        stats = replace(stats, dropped_message_count=self._child_call_group.compute_max_dropped_message_count())
        return replace(
            result,
            provider=result.provider or self._name,
            stats=stats,
            total_usage=self._child_call_group.compute_total_usage(),
            schema=get_validation_schema(self._request.response_format) or result.schema,
        )

    def _get_record_fields(self, result: ChatResult) -> dict[str, Any]:
        return {
            "provider": self._name,
            "vendor": WORKFLOW_VENDOR,
            "requested_model": "",
            "usage": None,
            "total_usage": result.total_usage,
        }
