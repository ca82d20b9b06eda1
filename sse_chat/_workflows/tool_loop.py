"""`ToolLoop`, a workflow that executes a model's tool calls and sends the results back to the model."""

from collections.abc import Callable, Iterable

from .._client.call_group import current_call_group
from .._client.client import ChatClient
from .._executor.executor import StreamAsyncExecutor
from .._protocols.history_normalization import CORRECTION_KEY
from .._types.call_record import Observer, is_tracer
from .._types.exceptions import ConfigError, MalformedError, TooManyTurnsError
from .._types.output import Json
from .._types.request import ChatRequest, replace_fields_without_validation
from .._types.results import ChatResult
from .._types.validation import check_count, check_type
from .run import Run
from .tool_base import BaseTool, Toolset
from .tool_runner import Authorization, ToolRunner
from .tools import FunctionTool
from .workflow import Workflow

_AUTHORIZATIONS_BY_DECISION = {True: Authorization.APPROVED, False: Authorization.DENIED, None: Authorization.UNDECIDED}
_FORMAT_INSTRUCTION = "Give that answer as JSON in the required format, with no other text."


class ToolLoop(Workflow):
    """A workflow that calls a model and executes its tool calls, until a response contains no tool call.

    By default, tools run one at a time, on the workflow's thread: an executor worker for a stream, and the caller's
    thread for `chat`. A `ToolError`, invalid arguments and an unknown tool name are reported to the model. Any other
    exception from a tool ends the call with a `CallbackError`. Function tools require the extra `sse-chat[pydantic]`.

    If a call requires approval, the loop runs the other calls of that response, and then ends with the call in
    `ChatResult.pending_approvals`. To continue, pass the history again with the `approvals` option.

    Args:
        client: The provider or `Router` to call.
        tools: The tools to offer. A function is described to the model by its signature and its docstring. An item
            may also be a `FunctionTool`, an `McpToolset`, or a dict that declares a tool that the vendor executes.
        max_turns: The maximum number of model responses in one call. If the last one still requires another turn,
            its tool calls are not executed, and the call fails with `TooManyTurnsError`. Default: 8.
        max_concurrent_tools: The maximum number of calls of one response that run at once. Above 1, each call runs
            on a separate thread, with the caller's context variables and its own database session. Default: 1.
        executor: The executor for streaming calls. Default: the executor of `client`.
        observers: Functions that receive a `CallRecord` after each call of the loop.

    Raises:
        ConfigError: An argument is invalid, two tools have the same name, or a function has no JSON schema.
    """

    def __init__(
        self,
        client: ChatClient,
        tools: Iterable[Callable[..., object] | BaseTool | Toolset | Json],
        max_turns: int = 8,
        *,
        max_concurrent_tools: int = 1,
        executor: StreamAsyncExecutor | None = None,
        observers: Iterable[Observer] = (),
    ) -> None:
        check_type("client", client, ChatClient, "a provider or a Router")
        check_type("tools", tools, Iterable, "a list of functions")
        check_count("max_turns", max_turns)
        check_count("max_concurrent_tools", max_concurrent_tools)
        super().__init__(self._run_loop, executor=executor, observers=observers)
        self.name = "tool_loop"
        self._client = client
        self._max_turns = max_turns
        self._max_concurrent_tools = max_concurrent_tools
        self._tool_items = [_normalize_tool_item(tool) for tool in tools]
        _index_tools(self._tool_items)

    @property
    def executor(self) -> StreamAsyncExecutor:
        """The executor that runs streaming calls: the `executor` argument, or else the executor of `client`."""
        return self._executor or self._client.executor

    def _list_tool_items(self, run: Run) -> list[BaseTool | Json]:
        """Return `_tool_items` with each toolset replaced by its current tools."""
        items: list[BaseTool | Json] = []
        for item in self._tool_items:
            if isinstance(item, Toolset):
                cancellation = run.cancellation.create_child()
                try:
                    items += item.list_tools(cancellation)
                finally:
                    cancellation.mark_finished()
            else:
                items.append(item)
        return items

    def _create_runner(self, run: Run, tools: dict[str, BaseTool], tenant: str | int | None) -> ToolRunner:
        call_group = current_call_group.get()
        assert call_group is not None
        tracers = call_group.tracers or list(filter(is_tracer, self._client.observers))
        return ToolRunner(run, tools, self._max_concurrent_tools, tracers, tenant)

    def _run_loop(self, run: Run, request: ChatRequest) -> None:
        run.runs_tools = True
        decisions = request.approvals or {}
        resumed_calls = [(call, _AUTHORIZATIONS_BY_DECISION[decisions.get(call.id)]) for call in run.unanswered_calls]
        try:
            items = [*self._list_tool_items(run), *map(_validate_vendor_tool, request.tools or ())]
            tools = _index_tools(items)
        except Exception:  # without a result, a stored decision would mean that the call may have run
            self._create_runner(run, {}, request.tenant).skip_calls(resumed_calls)
            raise
        declarations = [item.schema if isinstance(item, BaseTool) else item for item in items]
        runner = self._create_runner(run, tools, request.tenant)
        history = [*request.messages, *runner.run_calls(resumed_calls)]
        tool_choice = request.tool_choice
        for turn_number in range(1, self._max_turns + 1):
            if runner.has_pending_approvals:
                return
            is_last_turn = turn_number == self._max_turns
            if (turn_number > 1 or decisions) and tool_choice != "none":
                tool_choice = None  # a value that forces a tool call would otherwise prevent the loop from ending
            # `run.answer` validates and copies the request.
            turn_request = replace_fields_without_validation(
                request, messages=history, tools=declarations or None, tool_choice=tool_choice, approvals=None
            )
            try:
                result = run.answer(self._client, turn_request)
            except MalformedError as error:
                if error.is_format_unenforced and not is_last_turn:
                    # The stream could not restart with the format enforced, so use another turn, without tool calls.
                    correction = _FORMAT_INSTRUCTION
                    tool_choice = "none"
                elif error.has_invalid_tool_call:
                    correction = f"No tool was run: {error}"
                else:
                    raise
                history += error.partial.messages
                history.append({"role": "user", "content": correction, CORRECTION_KEY: True})
                continue
            if _is_final_response(result):
                return
            if not is_last_turn:  # after the last turn, the model would never receive the tool results
                history += result.messages
                history += runner.run_calls([(call, Authorization.NEW) for call in result.tool_calls])
        raise TooManyTurnsError(f"the model gave no final response in {self._max_turns} turns; increase max_turns")


def _normalize_tool_item(item: Callable[..., object] | BaseTool | Toolset | Json) -> BaseTool | Toolset | Json:
    if isinstance(item, dict):
        return _validate_vendor_tool(item)
    return item if isinstance(item, BaseTool | Toolset) else FunctionTool(item)


def _index_tools(items: Iterable[object]) -> dict[str, BaseTool]:
    """Return the `BaseTool` objects in `items` by name. Raise ConfigError if two have the same name."""
    tools: dict[str, BaseTool] = {}
    for item in items:
        if isinstance(item, BaseTool):
            if item.name in tools:
                raise ConfigError(f"two tools are named {item.name}; each tool must have a unique name")
            tools[item.name] = item
    return tools


def _is_final_response(result: ChatResult) -> bool:
    if result.finish_reason == "content_filter":
        return True
    return not result.tool_calls and result.finish_reason != "pause_turn"


def _validate_vendor_tool(declaration: Json) -> Json:
    """Return `declaration`. Raise ConfigError if it declares a function instead of a tool that the vendor executes."""
    if declaration.get("type", "function") == "function":
        raise ConfigError(
            'a ToolLoop cannot execute a tool dict of type "function"; pass the function itself in ToolLoop(tools=...)'
        )
    return declaration
