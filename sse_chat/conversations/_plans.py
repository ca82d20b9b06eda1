"""Pure functions that decide how a request changes a branch, or why it conflicts with the branch."""

from dataclasses import dataclass, field, replace
from http import HTTPStatus

from .._client.continuation import build_continuation_instruction
from .._framing.lenient_json import serialize_json
from .._protocols.history_normalization import CORRECTION_KEY
from .._types.output import Json
from ..wsgi._start_event import build_decision_event
from ._branch import Branch
from ._errors import RequestRejected
from ._history import build_history
from ._messages import Message, Question, Response
from ._posts import QuestionPost, ToolPost
from ._responses import has_visible_output, list_pending_approvals, list_pending_browser_calls

_CONTINUABLE_STATUSES = ("stopped", "truncated", "failed", "interrupted")


@dataclass(frozen=True, slots=True)
class RunPlan:
    """The input of one run.

    Attributes:
        response: The message that the run extends, with the status "running".
        earlier_messages: The messages that precede `response`.
        instructions: History messages that follow `response` in the prompt, and are not stored.
        new_question: The question to store, if the request has one.
        previous_response: `response` as it was before the request, if it existed.
        approvals: The `approvals` option.
    """

    response: Response
    earlier_messages: list[Message]
    instructions: list[Json] = field(default_factory=list)
    new_question: Question | None = None
    previous_response: Response | None = None
    approvals: dict[str, bool] = field(default_factory=dict)

    def build_prompt(self, *, omit_rejected_turns: bool = False) -> list[Json]:
        """Return the messages for the model. For `omit_rejected_turns`, see `build_history`."""
        history = build_history([*self.earlier_messages, self.response], omit_rejected_turns=omit_rejected_turns)
        return [*history, *self.instructions]


def build_conflict_rejection(message: str) -> RequestRejected:
    return RequestRejected(message, HTTPStatus.CONFLICT)


def plan_post(post: QuestionPost | ToolPost, branch: Branch) -> RunPlan:
    """Return the run that `post` requests on `branch`. Raises RequestRejected (409) for a repeated or outdated post."""
    return _plan_question(post, branch) if isinstance(post, QuestionPost) else _plan_tool_post(post, branch)


def plan_continuation(branch: Branch) -> RunPlan:
    """Return a run that continues the last response of `branch`. Raises RequestRejected (409) if none is incomplete."""
    response = _get_last_response(branch)
    if response is None or response.status not in _CONTINUABLE_STATUSES:
        raise build_conflict_rejection(
            f"Only a last message that is one of these can be continued: {', '.join(_CONTINUABLE_STATUSES)}"
        )
    plan = _plan_extension(branch, response, response, approvals={})
    match response.history[-1:]:
        case [{"role": "assistant", "content": str(text)} as message] if "tool_calls" not in message:
            instruction = {"role": "user", "content": build_continuation_instruction(text), CORRECTION_KEY: True}
            return replace(plan, instructions=[instruction])
    return plan


def _plan_question(post: QuestionPost, branch: Branch) -> RunPlan:
    if post.last_message_id not in (None, branch.messages[-1].id if branch.messages else ""):
        raise build_conflict_rejection("The conversation has changed; reload it")
    ui_id = post.question.ui_id
    index = branch.find_question_index(ui_id)
    # An unknown question is new whatever the trigger, because the post that first contained it may have been rejected.
    if index is None:
        if branch.has_replaced_question(ui_id):
            raise build_conflict_rejection(
                "An edit or a regeneration has replaced this message; reload the conversation"
            )
        return _plan_new_question(branch.messages, post.question)
    stored_question = branch.messages[index]
    assert isinstance(stored_question, Question)
    if post.is_regeneration:
        if post.target_id in branch.other_rows:
            raise build_conflict_rejection("This response has already been replaced; reload the conversation")
        replaces_output = any(
            isinstance(message, Question) or has_visible_output(message) for message in branch.messages[index + 1 :]
        )
        fallback_id = branch.messages[-1].id if post.should_restore_on_failure and replaces_output else ""
        response = Response(parent_id=stored_question.id, fallback_id=fallback_id)
        return RunPlan(response, branch.messages[: index + 1])
    if post.target_id != ui_id or post.question.parts == stored_question.parts:
        raise build_conflict_rejection(
            "This message has already been posted; reload the conversation, or regenerate the response"
        )
    return _plan_new_question(branch.messages[:index], post.question)


def _plan_new_question(earlier_messages: list[Message], question: Question) -> RunPlan:
    question = replace(question, parent_id=earlier_messages[-1].id if earlier_messages else "")
    return RunPlan(Response(parent_id=question.id), [*earlier_messages, question], new_question=question)


def _plan_tool_post(post: ToolPost, branch: Branch) -> RunPlan:
    response = _get_last_response(branch)
    if response is None or response.id != post.message_id:
        raise build_conflict_rejection("Only the tool calls of the conversation's last message can be answered")
    approvals = {}
    events = list(response.events)
    history = list(response.history)
    for call in list_pending_approvals(response):
        if decision := post.decisions.get(call.id):
            approvals[call.id] = decision.is_approved
            events.append(build_decision_event(call.id, decision.is_approved, decision.reason))
    for call in list_pending_browser_calls(response):
        if call.id in post.outputs:
            output, is_error = post.outputs[call.id]
            events.append(("browser_result", {"id": call.id, "output": output, "is_error": is_error}))
            content = output if isinstance(output, str) else serialize_json(output)
            history.append({"role": "tool", "tool_call_id": call.id, "content": content, "is_error": is_error})
    if len(events) == len(response.events):
        raise build_conflict_rejection(
            "The message has no pending tool call that this post answers; it may be answered already"
        )
    return _plan_extension(branch, response, replace(response, events=events, history=history), approvals)


def _plan_extension(branch: Branch, previous: Response, response: Response, approvals: dict[str, bool]) -> RunPlan:
    """Return a run with `approvals` that extends `response`, which replaces the last message `previous` of `branch`."""
    response = replace(response, status="running", rejection_cause=None)
    return RunPlan(response, branch.messages[:-1], previous_response=previous, approvals=approvals)


def _get_last_response(branch: Branch) -> Response | None:
    last_message = branch.messages[-1] if branch.messages else None
    return last_message if isinstance(last_message, Response) else None
