"""`ChatClient`, the public interface that providers, routers and workflows share."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self, Unpack

from .._concurrency.app_scope import install_framework_listeners
from .._concurrency.cancellation import CancellationGroup, CancellationToken
from .._concurrency.import_guard import guard_import
from .._executor.callback import Callback, StreamCallback, coerce_callback
from .._executor.stream import ChatStream
from .._protocols.history_trimming import DroppedHistory
from .._types.exceptions import ChatError, ClosedError, ConfigError
from .._types.request import ChatOptions, ChatRequest, Prompt, build_request
from .._types.results import ChatResult
from .._types.secrets import clear_traceback_locals
from .._types.validation import check_count, check_type
from .call_group import current_call_group
lazy from .._executor.executor import StreamAsyncExecutor, get_default_executor
lazy from .._executor.handle import CancellationHandle
lazy from .._types.call_record import Observer
lazy from .batch import Batch, BatchTask
lazy from .call import Call
lazy from .candidate import Candidate
lazy from .model_call import HedgeConfig, ModelCall
lazy from .route import Route


class StepCallback(StreamCallback, ABC):
    """The callback of a workflow step.

    A stream with this callback runs on the workflow's thread instead of the executor. Otherwise workflows could occupy
    every worker and deadlock while they wait for their steps.
    """

    @abstractmethod
    def run_step(self, call: Call) -> None:
        """Run `call` to completion on the current thread."""


def _build_call_request(prompt: Prompt, options: ChatOptions, *, is_step: bool = False) -> ChatRequest:
    """Build a `ChatRequest` from `prompt` and `options`, and from the options of the enclosing workflow, if any.

    `is_step` is True for a call of `run.answer`.
    """
    request = build_request(prompt, options)
    call_group = current_call_group.get()
    return call_group.apply_inherited_options(request, is_step=is_step) if call_group else request


class ChatClient(ABC):
    """The base class of providers, `Router` and `Workflow`. An instance is safe to share between threads.

    Use `chat` for a blocking call, `stream` to iterate over a response, `stream_chat` to receive it in callbacks, and
    `map` for many prompts. Used as a context manager, a client calls `close` on exit.

    Args:
        executor: The executor that runs this client's streams, or None for the default executor.
        observers: Functions that are called with a `CallRecord` when a call finishes.

    Raises:
        ConfigError: `executor` is not a `StreamAsyncExecutor`, or an observer is not callable.
    """

    def __init_subclass__(cls, **class_arguments: Any) -> None:
        """Wrap the subclass's `__init__` with `clear_traceback_locals`, because its arguments may include an API key.

        `class_arguments` is passed unchanged to `super().__init_subclass__`.
        """
        super().__init_subclass__(**class_arguments)
        if "__init__" in vars(cls):
            cls.__init__ = clear_traceback_locals(cls.__init__)  # type: ignore[method-assign]

    def __init__(self, executor: StreamAsyncExecutor | None, observers: Iterable[Observer]) -> None:
        if executor is not None:
            check_type("executor", executor, StreamAsyncExecutor, "a StreamAsyncExecutor")
        self.observers = tuple(observers) if isinstance(observers, Iterable) else (observers,)
        if not all(map(callable, self.observers)):
            raise ConfigError("observers must be a list of functions that each take a CallRecord")
        self._executor = executor
        self._active_calls = CancellationGroup()
        install_framework_listeners()

    @property
    def _is_closed(self) -> bool:
        return self._active_calls.is_cancelled

    @property
    def executor(self) -> StreamAsyncExecutor:
        """The executor that runs this client's streams."""
        return self._executor or get_default_executor()

    @clear_traceback_locals
    def chat[T = Any](self, prompt: Prompt, **options: Unpack[ChatOptions[T]]) -> ChatResult[T]:
        """Send `prompt` with `options`, and block until the response has arrived. Runs on the calling thread.

        Every option is a keyword argument and defaults to None. An option that is None is not sent, so the vendor's
        default applies. The exception is `max_tokens` for Anthropic, which requires a value.

        Args:
            prompt: A string (one user message), a list of OpenAI-style message dicts, or a `ChatRequest`. The options
                override the fields of a `ChatRequest`.
            system: The system prompt, which is inserted as the first message.
            temperature: The sampling temperature, 0 or more.
            top_p: The nucleus sampling threshold, from 0 to 1.
            top_k: The number of most probable tokens to sample from.
            max_tokens: The maximum number of tokens to generate.
            max_history_tokens: The maximum size of the messages that are sent, as `estimate_tokens` counts it. The
                oldest turns are dropped to satisfy it. System messages and the last turn are always sent.
            stop: A stop sequence, or a list of them.
            thinking: True or False to enable or disable reasoning, or an effort: "minimal", "low", "medium", "high",
                "xhigh" or "max".
            tools: A list of tool definitions in OpenAI's format, `{"type": "function", "function": {...}}`.
            tool_choice: "auto", "none", "required", or `{"type": "function", "function": {"name": ...}}`.
            response_format: `{"type": "json_object"}`, `{"type": "json_schema", "json_schema": {...}}`, or a class
                such as a Pydantic model. With a class, `ChatResult.parsed` holds the validated instance.
            extra_body: Fields to add to or replace in the vendor's request body. A value of None removes the field.
            headers: HTTP headers to add or replace. A value of None removes the header.
            timeouts: A `Timeouts` that replaces the provider's timeouts for this call.
            tenant: A string or an integer that identifies the customer, for the executor's `max_per_tenant` and for
                `CallRecord.tenant`. Inside a workflow, it defaults to the workflow's tenant.
            metadata: A dict of application data, which is copied to `CallRecord.metadata` and is never sent. Inside a
                workflow, it is merged over the workflow's metadata.
            continue_on_cut: If True, a stream that is interrupted after partial text output is continued by the same
                or the next provider. `chat` restarts the response instead.
            tier: For a `Router` only: the name of the tier to use.
            prefer: For a `Router` only: the provider to try first, given as its name, its model or the object.
            approvals: For a `ToolLoop` or a `Workflow` only: a dict that maps the ID of each decided call in
                `ChatResult.pending_approvals` to True (approved) or False (denied).

        Returns:
            The `ChatResult`. An incomplete response, such as one that reached `max_tokens`, does not raise, so check
            `ChatResult.is_whole`.

        Raises:
            ConfigError: `prompt` or an option is invalid, or an option is unknown.
            ClosedError: The client is closed.
            StreamCancelled: The client was closed, or the enclosing workflow was cancelled, during the call.
            ChatError: The call failed after any retries, for example with `APIError`, `NetworkError`, `DeadlineError`,
                `ProtocolError` or `AllProvidersFailedError`. This is also the base class of the errors above. Its
                `partial` attribute holds the output received before the failure.
        """
        request = _build_call_request(prompt, options)
        del options  # its headers may hold an API key, which an error reporter would capture during the call
        return self.do_chat(request)

    @clear_traceback_locals
    def stream_chat[T = Any](
        self, prompt: Prompt, callback: Callback = None, **options: Unpack[ChatOptions[T]]
    ) -> CancellationHandle[T]:
        """Start streaming the response to `prompt` to `callback` on the executor, and return without waiting.

        Either this method raises, or exactly one terminal callback (`on_complete`, `on_error` or `on_cancel`) runs
        later, but never both. The callbacks run in order on the executor's threads, with the caller's `contextvars`.

        Args:
            prompt: A string, a list of OpenAI-style message dicts, or a `ChatRequest`.
            callback: A `StreamCallback`, or a function to use as its `on_content`. With None (the default), the
                response is available only from the handle.
            **options: `system`, `temperature`, `top_p`, `top_k`, `max_tokens`, `stop`, `thinking`, `tools`,
                `tool_choice`, `response_format`, `extra_body`, `headers`, `timeouts`, `tenant`, `continue_on_cut`,
                `max_history_tokens`, `metadata`, `tier`, `prefer` and `approvals`. See `chat` for their descriptions.

        Returns:
            A `CancellationHandle`. Its `cancel()` stops the call. Its `result()` waits for the call, and returns the
            `ChatResult` or raises the `ChatError`.

        Raises:
            ConfigError: `prompt`, `callback` or an option is invalid, or an option is unknown.
            BusyError: The executor's queue, or the tenant's share of it, is full.
            ClosedError: The client or its executor is closed.
        """
        request = _build_call_request(prompt, options, is_step=isinstance(callback, StepCallback))
        return self.do_stream_chat(request, coerce_callback(callback))

    @clear_traceback_locals
    def stream[T = Any](self, prompt: Prompt, **options: Unpack[ChatOptions[T]]) -> ChatStream[T]:
        """Start a streaming call for `prompt` on the executor, and return an iterator without waiting for the response.

        Args:
            prompt: A string, a list of OpenAI-style message dicts, or a `ChatRequest`.
            **options: `system`, `temperature`, `top_p`, `top_k`, `max_tokens`, `stop`, `thinking`, `tools`,
                `tool_choice`, `response_format`, `extra_body`, `headers`, `timeouts`, `tenant`, `continue_on_cut`,
                `max_history_tokens`, `metadata`, `tier`, `prefer` and `approvals`. See `chat` for their descriptions.

        Returns:
            A `ChatStream` that yields the text deltas, and blocks while none is available. If the call fails, the
            iteration raises the `ChatError` after the text received before it. Leaving the stream's `with` block,
            dropping the stream or calling its `cancel()` cancels the call.

        Raises:
            ConfigError: `prompt` or an option is invalid, or an option is unknown.
            BusyError: The executor's queue, or the tenant's share of it, is full.
            ClosedError: The client or its executor is closed.
        """
        return ChatStream(partial(self.do_stream_chat, _build_call_request(prompt, options)))

    @clear_traceback_locals
    def map[T = Any](
        self, prompts: Iterable[Prompt], concurrency: int = 32, **options: Unpack[ChatOptions[T]]
    ) -> Generator[ChatResult[T] | ChatError]:
        """Call `chat` concurrently for each of `prompts`, and yield the outcomes in input order.

        No call starts before iteration does. The calls run on dedicated threads, not on the executor, and wait for the
        provider's concurrency and rate limits without a queue timeout.

        Args:
            prompts: An iterable of prompts in any form that `chat` accepts. It is read at most `2 * concurrency` items
                ahead, so it may be infinite.
            concurrency: The maximum number of simultaneous calls. Defaults to 32.
            **options: `system`, `temperature`, `top_p`, `top_k`, `max_tokens`, `stop`, `thinking`, `tools`,
                `tool_choice`, `response_format`, `extra_body`, `headers`, `timeouts`, `tenant`, `continue_on_cut`,
                `max_history_tokens`, `metadata`, `tier`, `prefer` and `approvals`. They apply to every prompt.
                See `chat` for their descriptions.

        Returns:
            A generator that yields, for each prompt, the `ChatResult` that `chat` returns or the `ChatError` that it
            raises. The generator blocks until the next outcome is ready. Closing it cancels the remaining calls. An
            exception from `prompts` is raised after the outcomes of the earlier prompts.

        Raises:
            ConfigError: Immediately, if `prompts` is a string, a mapping or not iterable, or if `concurrency` or an
                option is invalid.
            StreamCancelled: During iteration, if the enclosing workflow is cancelled.
            BusyError: During iteration, if no thread can be started.
        """
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise ConfigError(f"prompts must be a list or an iterator of prompts, not {type(prompts).__name__}")
        check_count("concurrency", concurrency)
        build_request("placeholder prompt", options)  # validates the options before iteration starts
        with guard_import():
            batch_class = Batch  # the constructor may block on the request body, so it runs outside the guard
        return batch_class(concurrency).iter_results(self._build_batch_task(prompt, options) for prompt in prompts)

    @abstractmethod
    def do_chat(self, request: ChatRequest) -> ChatResult:
        """Run `request` as a blocking call on the calling thread. Subclasses implement this method for `chat`.

        Args:
            request: The validated prompt and options.

        Returns:
            The result of the call.

        Raises:
            ChatError: The call failed or was cancelled.
        """

    @abstractmethod
    def do_stream_chat(self, request: ChatRequest, callback: StreamCallback) -> CancellationHandle:
        """Start a streaming call for `request`. Subclasses implement this method for `stream_chat` and `stream`.

        Args:
            request: The validated prompt and options.
            callback: Receives the deltas, and then exactly one terminal callback.

        Returns:
            The handle of the call.

        Raises:
            ChatError: The call was not admitted (`ConfigError`, `BusyError` or `ClosedError`). No callback runs.
        """

    def close(self) -> None:
        """Cancel this client's running calls, including `chat` calls, and close its connections.

        Later calls raise `ClosedError`. Any thread may call this method, and it never blocks.
        """
        self._active_calls.cancel_all_tokens(is_shutdown=True)
        self.close_idle_connections()

    def close_idle_connections(self) -> None:  # noqa: B027
        """Close the idle keep-alive connections. The client remains usable."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    @clear_traceback_locals
    def _build_batch_task(self, prompt: Prompt, options: ChatOptions) -> BatchTask:
        """Return a function that calls `chat` with `prompt` and `options`.

        `prompt` is copied immediately, because the input iterator may reuse a list.
        """
        try:
            return partial(self.chat, build_request(prompt, options))
        except ConfigError:
            # `chat` raises the same error again, which `map` then yields at the index of this prompt.
            return partial(self.chat, prompt, **options)

    def _create_model_call(
        self,
        candidates: Sequence[Candidate],
        request: ChatRequest,
        dropped_history: DroppedHistory,
        callback: StreamCallback | None,
        hedge_config: HedgeConfig | None = None,
    ) -> ModelCall:
        """Return a `ModelCall` that sends `request` to `candidates` in order.

        `request` and `dropped_history` are from `trim_history`. `callback` is None for `chat`.
        `hedge_config`, if set, enables hedged requests.
        """
        if request.approvals and current_call_group.get() is None:
            raise ConfigError("approvals is an option of a ToolLoop or a Workflow; a provider runs no tools")
        route = Route(candidates, request)
        cancellation = self._create_cancellation_token()
        return ModelCall(route, request, dropped_history, callback, self.observers, cancellation, hedge_config)

    def _start_call(self, call: Call, callback: StreamCallback) -> CancellationHandle:
        """Submit `call` to the executor, and return its handle.

        If `callback` is a `StepCallback`, run `call` on the current thread instead.
        """
        if isinstance(callback, StepCallback):
            callback.run_step(call)
            return call.handle
        call.retain_web_request()
        try:
            return self.executor.submit(call)
        except ChatError:
            call.release_rejected_call()
            raise

    def _create_cancellation_token(self) -> CancellationToken:
        """Return a token for a new call, which `close` will cancel. Raise `ClosedError` if the client is closed."""
        cancellation = CancellationToken(self._active_calls)
        # Register before checking, so that a concurrent `close()` either cancels the token or is detected here.
        if self._is_closed:
            cancellation.mark_finished()
            raise ClosedError("This client has been closed; create a new one")
        return cancellation
