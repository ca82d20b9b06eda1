"""Conversion and filtering of the client-executed tool calls of the Responses API that are not function calls.

The input of a custom tool is free text. Its call is represented as a function call with the arguments
`{"input": text}`, so that results, histories and other vendors need no second call type. This library cannot send an
output for the remaining call types.
"""

from collections.abc import Sequence

from ..._framing.lenient_json import coerce_dict, coerce_str, parse_lenient_json, serialize_json
from ..._types.output import Json
from ..answer import required_text

_CUSTOM_CALL_ID_PREFIX = "ctc_"
_ITEM_TYPES_REQUIRING_OUTPUT = (
    "apply_patch_call",
    "computer_call",
    "custom_tool_call",
    "local_shell_call",
    "mcp_approval_request",
    "shell_call",
    "tool_search_call",
)


def convert_custom_call(item: Json) -> Json:
    """Convert `item` to a `function_call` item if its type is `custom_tool_call`, or else return it unchanged."""
    if item.get("type") != "custom_tool_call":
        return item
    fields = {name: value for name, value in item.items() if name != "input"}
    arguments = serialize_json({"input": required_text(item.get("input"))})
    return {**fields, "type": "function_call", "arguments": arguments}


def restore_custom_calls(items: list[Json], tools: Sequence[Json] | None) -> list[Json]:
    """Return the input `items`, with the calls and outputs of custom tools converted back to their wire format.

    A call is custom if `tools` declares its name as a custom tool, or if its id starts with `_CUSTOM_CALL_ID_PREFIX`.
    """
    custom_tool_names = {coerce_str(tool.get("name")) for tool in tools or () if tool["type"] == "custom"}
    custom_call_ids: set[str] = set()
    restored_items = []
    for item in items:
        if item.get("type") == "function_call" and _is_custom_call(item, custom_tool_names):
            custom_call_ids.add(item["call_id"])
            restored_items.append(_build_custom_call(item))
        elif item.get("type") == "function_call_output" and item.get("call_id") in custom_call_ids:
            custom_call_ids.remove(item["call_id"])
            restored_items.append({**item, "type": "custom_tool_call_output"})
        else:
            restored_items.append(item)
    return restored_items


def _is_custom_call(item: Json, custom_tool_names: set[str]) -> bool:
    """Return whether `item` has a name in `custom_tool_names`, or an id that starts with `_CUSTOM_CALL_ID_PREFIX`."""
    return item["name"] in custom_tool_names or coerce_str(item.get("id")).startswith(_CUSTOM_CALL_ID_PREFIX)


def _build_custom_call(item: Json) -> Json:
    fields = {name: value for name, value in item.items() if name != "arguments"}
    input_text = coerce_dict(parse_lenient_json(item["arguments"])).get("input")
    if not isinstance(input_text, str):
        input_text = item["arguments"]
    return {**fields, "type": "custom_tool_call", "input": input_text}


def find_calls_without_output(items: list[Json]) -> set[int]:
    """Return the indexes of the client-executed calls in `items` that have no matching `*_output` item.

    `items` contains the items of one response.
    """
    call_ids_with_output = {
        coerce_str(item.get("call_id")) for item in items if coerce_str(item.get("type")).endswith("_output")
    }
    indexes = set()
    for index, item in enumerate(items):
        is_client_call = item.get("type") in _ITEM_TYPES_REQUIRING_OUTPUT and item.get("execution") != "server"
        call_id = item.get("call_id")
        if is_client_call and (not call_id or coerce_str(call_id) not in call_ids_with_output):
            indexes.add(index)
    return indexes


def drop_calls_without_output(items: list[Json]) -> list[Json]:
    """Return `items` without the calls that lack an output and without trailing reasoning. The API rejects both."""
    dropped_indexes = find_calls_without_output(items)
    remaining_items = [item for index, item in enumerate(items) if index not in dropped_indexes]
    remove_trailing_thinking(remaining_items)
    return remaining_items


def remove_trailing_thinking(items: list[Json]) -> None:
    """Remove trailing `reasoning` items from `items`, in place.

    The API rejects a `reasoning` item that is not followed by the output item that was generated with it.
    """
    while items and items[-1].get("type") == "reasoning":
        items.pop()
