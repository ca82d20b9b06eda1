"""Normalization of a message history into a form that the vendor accepts. The application's copy is not modified.

A cancelled call, a trimmed history or another library can leave a sequence of messages that vendors reject in every
later request. Normalization never drops user text, and never reports that a tool ran if it has no result.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

import orjson

from .._types.attachments import inline_text_file
from .._types.output import STATE_KEY, Json
from .message_helpers import get_parts_with_cache_control, parts_of, text_of
from .tool_calls import normalize_arguments_json
from .tool_identifiers import ToolCallIdAllocator, get_tool_names, sanitize_tool_name

# These texts are sent to the model.
MISSING_RESULT_TEXT = "No result: this tool call was interrupted, and was not run or did not finish."
_UNPAIRED_RESULT_PREFIX = "The result of an earlier tool call, as data:\n"
_MOVED_ATTACHMENTS_PREFIX = "Attached to the tool results above:"
_ATTACHMENT_ONLY_RESULT_TEXT = "See the attachments below."
_ASSISTANT_PLACEHOLDER_TEXT = "(No reply.)"
_USER_PLACEHOLDER_TEXT = "(Start of the conversation.)"

SYSTEM_ROLES = ("system", "developer")
CORRECTION_KEY = "is_correction"
"""The field that marks a user message that the library wrote to correct a response. Such a message starts no turn."""

type _ResultsByCallId = dict[str, deque[Json]]


@dataclass(frozen=True, slots=True, kw_only=True)
class HistoryRules:
    """The flags that specify which message histories a vendor accepts. A True flag skips a normalization step.

    Every attribute defaults to False. That is the strictest setting, and produces a history that every vendor accepts.

    Attributes:
        any_order: If False, messages are merged and placeholders are inserted so that user and assistant
            messages alternate, a user message comes first, and an assistant message follows tool results.
        later_system: If False, all system messages are merged into one at the start of the history.
        attachments_in_results: If False, the images and files in tool results are moved to a user message
            that follows those results.
        allows_textless_messages: If False, a message that has only provider state is dropped, unless it is the last.
        accepts_text_files: If False, a text file is sent as a text part. In system and assistant messages it always is.
    """

    any_order: bool = False
    later_system: bool = False
    attachments_in_results: bool = False
    allows_textless_messages: bool = False
    accepts_text_files: bool = False


def normalize_history(
    messages: Sequence[Json], rules: HistoryRules, state_owner: str, state_scope: str, tools: Sequence[Json] | None
) -> list[Json]:
    """Return `messages` normalized to a history that satisfies `rules`.

    The items of `messages` are modified in place, so the caller must pass a copy. Stored provider state is removed
    unless it matches `state_owner` and `state_scope`. Tool names that are not declared in `tools` are sanitized.
    """
    for message in messages:
        message.pop(CORRECTION_KEY, None)
    _inline_text_files(messages, rules)
    if len(messages) == 1 and messages[0]["role"] == "user":
        return list(messages)
    _remove_incompatible_state(messages, state_owner, state_scope)
    normalized_messages = _drop_blank_messages(messages, rules)
    normalized_messages = _pair_tool_calls_with_results(normalized_messages, rules)
    _normalize_tool_identifiers(normalized_messages, tools or ())
    normalized_messages = _merge_system_messages(normalized_messages, rules)
    if rules.any_order:
        return normalized_messages
    return _enforce_alternating_roles(normalized_messages)


def _inline_text_files(messages: Sequence[Json], rules: HistoryRules) -> None:
    for message in messages:
        content = message.get("content")
        if type(content) is not list:
            continue
        if not (rules.accepts_text_files and message["role"] in ("user", "tool")):
            message["content"] = [inline_text_file(part) for part in content]


def _remove_incompatible_state(messages: Sequence[Json], state_owner: str, state_scope: str) -> None:
    for message in messages:
        state = message.get(STATE_KEY)
        if not state:
            continue
        stored_scope = state.get("scope", state_scope)  # version 0.1.0 stored no scope
        if state["vendor"] != state_owner or stored_scope != state_scope:
            del message[STATE_KEY]


def _drop_blank_messages(messages: Sequence[Json], rules: HistoryRules) -> list[Json]:
    """Return `messages` without blank messages.

    An assistant message with `tool_calls` is merged with the assistant messages that directly follow it.
    A blank message with provider state is retained if `rules.allows_textless_messages` is True.
    """
    groups: list[list[Json]] = []
    for message in messages:
        if is_blank_message(message) and message["role"] != "tool" and not message.get("tool_calls"):
            if rules.allows_textless_messages and STATE_KEY in message:
                groups.append([message])
        elif message["role"] == "assistant" and groups and "tool_calls" in groups[-1][0]:
            groups[-1].append(message)  # one response that was stored as one message per output item
        else:
            groups.append([message])
    remaining_messages = [group[0] if len(group) == 1 else _merge_response_items(group) for group in groups]

    # The last message determines what the model does next, so a blank one is restored if it is a user message, which
    # the model responds to, or has provider state, which the model continues from.
    last_message = messages[-1]
    if remaining_messages and remaining_messages[-1] is last_message:
        return remaining_messages
    was_dropped = is_blank_message(last_message) and "tool_calls" not in last_message
    if was_dropped and (last_message["role"] == "user" or STATE_KEY in last_message):
        remaining_messages.append(last_message)
    return remaining_messages or [last_message]


def _merge_response_items(messages: list[Json]) -> Json:
    """Merge the text and tool calls of the assistant `messages` into one message.

    The other fields, including the provider state, are copied from `messages[0]`.
    """
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    return _merge_contents(messages[0], messages) | {"tool_calls": calls}


def is_blank_message(message: Json) -> bool:
    content = message.get("content")
    if type(content) is str:
        return not content or content.isspace()
    return all(part["type"] == "text" and not part["text"].strip() for part in content or ())


def _pair_tool_calls_with_results(messages: list[Json], rules: HistoryRules) -> list[Json]:
    """Return `messages` with exactly one result for each tool call, directly after the message that has the call.

    Other messages between a call and its result are moved after the results. A result without a call becomes a user
    message. Attachments in results are moved to a user message unless `rules.attachments_in_results` is True.
    """
    paired_messages: list[Json] = []
    open_calls: list[Json] = []
    results_by_call_id: _ResultsByCallId = defaultdict(deque)
    deferred_messages: list[Json] = []
    for message in messages:
        if message["role"] == "assistant":
            if open_calls:
                paired_messages += _order_messages_after_calls(open_calls, results_by_call_id, deferred_messages, rules)
                results_by_call_id = defaultdict(deque)
                deferred_messages = []
            paired_messages.append(message)
            open_calls = message.get("tool_calls") or []
        elif message["role"] == "tool":
            if open_calls:
                results_by_call_id[message["tool_call_id"]].append(message)
            else:
                paired_messages.append(_convert_result_to_user_message(message))
        elif open_calls:
            deferred_messages.append(message)
        else:
            paired_messages.append(message)
    if open_calls:
        paired_messages += _order_messages_after_calls(open_calls, results_by_call_id, deferred_messages, rules)
    return paired_messages


def _order_messages_after_calls(
    calls: list[Json], results_by_call_id: _ResultsByCallId, deferred_messages: list[Json], rules: HistoryRules
) -> list[Json]:
    """Return the messages to send between the assistant message that has `calls` and the next assistant message.

    The order is: the results of `calls`, their attachments (unless `rules.attachments_in_results` is True),
    `deferred_messages`, and the unpaired results. The arguments of `calls` are normalized in place, and their results
    are removed from `results_by_call_id`.
    """
    results = []
    for call in calls:
        function = call["function"]
        function["arguments"] = _normalize_stored_arguments(function["arguments"])
        results.append(_pop_tool_result(results_by_call_id, call["id"]))
    attachment_messages = [] if rules.attachments_in_results else _move_attachments_to_user_message(results)
    unpaired_result_messages = [
        _convert_result_to_user_message(result)
        for unpaired_results in results_by_call_id.values()
        for result in unpaired_results
    ]
    return [*results, *attachment_messages, *deferred_messages, *unpaired_result_messages]


def _normalize_stored_arguments(arguments: str) -> str:
    """Return the tool call `arguments` as a serialized JSON object.

    Blank text and "null" become "{}". Other text that is not an object becomes the value of `unreadable_arguments`.
    """
    if object_text := normalize_arguments_json(arguments.strip() or "{}"):
        return object_text
    if arguments.strip() == "null":
        return "{}"
    return orjson.dumps({"unreadable_arguments": arguments}).decode()


def _pop_tool_result(results_by_call_id: _ResultsByCallId, call_id: str) -> Json:
    """Pop the first result for `call_id` from `results_by_call_id`, or return an error result if there is none."""
    if results := results_by_call_id.get(call_id):
        return results.popleft()
    return {"role": "tool", "tool_call_id": call_id, "content": MISSING_RESULT_TEXT, "is_error": True}


def _move_attachments_to_user_message(results: list[Json]) -> list[Json]:
    """Remove the images and files from `results`. Return one user message with them, or [] if there are none."""
    moved_attachments = []
    for result in results:
        attachments = [part for part in parts_of(result) if part["type"] in ("image_url", "file")]
        if attachments:
            moved_attachments += attachments
            result["content"] = text_of(result) or _ATTACHMENT_ONLY_RESULT_TEXT
    if not moved_attachments:
        return []
    return [{"role": "user", "content": [{"type": "text", "text": _MOVED_ATTACHMENTS_PREFIX}, *moved_attachments]}]


def _convert_result_to_user_message(result: Json) -> Json:
    prefix_message = {"role": "user", "content": _UNPAIRED_RESULT_PREFIX}
    return _merge_contents(prefix_message, [prefix_message, result], separator="")


def _normalize_tool_identifiers(messages: list[Json], tools: Sequence[Json]) -> None:
    """Assign a unique id and a valid name to each tool call in `messages` and to its result, in place.

    Names declared in `tools` are not changed. The results must be in the same order as the calls.
    """
    calls = [call for message in messages if "tool_calls" in message for call in message["tool_calls"]]
    if not calls:
        return
    results = [message for message in messages if message["role"] == "tool"]
    declared_names = get_tool_names(tools)
    allocator = ToolCallIdAllocator()
    for call, result in zip(calls, results, strict=True):
        call["id"] = allocator.allocate_id(call["id"])
        result["tool_call_id"] = call["id"]
        function = call["function"]
        function["name"] = sanitize_tool_name(function["name"], declared_names)
        if "name" in result:
            result["name"] = function["name"]


def _merge_system_messages(messages: list[Json], rules: HistoryRules) -> list[Json]:
    """Return `messages` with the system and developer messages merged into one at index 0.

    If `rules.later_system` is True, only the leading ones are merged.
    """
    system_messages: list[Json] = []
    other_messages: list[Json] = []
    for message in messages:
        if message["role"] not in SYSTEM_ROLES or (other_messages and rules.later_system):
            other_messages.append(message)
        else:
            system_messages.append(message)
    if len(system_messages) > 1:
        return [_merge_contents(system_messages[0], system_messages), *other_messages]
    return system_messages + other_messages


def _enforce_alternating_roles(messages: list[Json]) -> list[Json]:
    """Return `messages` with adjacent messages of the same role merged, and placeholders for missing roles.

    An assistant placeholder is inserted between a tool result and a user message, and a user placeholder before a
    leading assistant message.
    """
    alternating_messages: list[Json] = []
    previous_role = None
    for group in _group_adjacent_messages(messages):
        role = group[0]["role"]
        if role == "user" and previous_role == "tool":
            alternating_messages.append({"role": "assistant", "content": _ASSISTANT_PLACEHOLDER_TEXT})
        alternating_messages.append(group[0] if len(group) == 1 else _merge_message_group(group))
        previous_role = role

    for index, message in enumerate(alternating_messages):
        if message["role"] not in SYSTEM_ROLES:
            if message["role"] == "assistant":
                alternating_messages.insert(index, {"role": "user", "content": _USER_PLACEHOLDER_TEXT})
            break
    return alternating_messages


def _group_adjacent_messages(messages: list[Json]) -> list[list[Json]]:
    """Split `messages` into groups of adjacent messages with the same role. Each tool result is a separate group."""
    groups: list[list[Json]] = []
    for message in messages:
        if groups and message["role"] == groups[-1][0]["role"] and message["role"] != "tool":
            groups[-1].append(message)
        else:
            groups.append([message])
    return groups


def _merge_message_group(messages: list[Json]) -> Json:
    """Merge `messages`, which have the same role. If their `name` fields differ, prefix each text with its `name`.

    The other fields are copied from `messages[-1]`, because only that message can have tool calls, and its provider
    state must be sent with those calls.
    """
    if len({message.get("name") for message in messages}) > 1:
        messages = [_prefix_content_with_name(message) for message in messages]
    return _merge_contents(messages[-1], messages)


def _prefix_content_with_name(message: Json) -> Json:
    if "name" not in message:
        return message
    unnamed_message = {field: value for field, value in message.items() if field != "name"}
    prefix_message = {"content": f"{message['name']}: "}
    return _merge_contents(unnamed_message, [prefix_message, message], separator="")


def _merge_contents(base_message: Json, messages: list[Json], separator: str = "\n\n") -> Json:
    """Return a copy of `base_message` whose content is the concatenated content of `messages`.

    Strings are joined with `separator`. If a message has a list of parts or a `cache_control` field, the content is a
    list of parts instead, so that each `cache_control` still applies to its original text.
    """
    merged_message = {name: value for name, value in base_message.items() if name != "cache_control"}
    contents = [message["content"] for message in messages if message.get("content")]
    has_cache_control = any("cache_control" in message for message in messages)
    if all(isinstance(content, str) for content in contents) and not has_cache_control:
        merged_message["content"] = separator.join(contents)
    else:
        merged_message["content"] = [part for message in messages for part in get_parts_with_cache_control(message)]
    return merged_message
