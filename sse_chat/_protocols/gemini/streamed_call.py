"""Assembly of a tool call whose arguments Vertex AI streams as `partialArgs`: pairs of a JSON path and a value."""

import json
import re
from typing import Any

from ..._framing.lenient_json import coerce_str
from ..._types.output import Json
from ..answer import Answer, required_text

_MAX_PATH_DEPTH = 128
_PATH_SEGMENT_PATTERN = re.compile(
    r"""\.(?P<name>[^.\[]++)
    | \[(?P<index>\d++)\]
    | \[(?P<quoted_name>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")\]""",
    re.VERBOSE,
)
_ESCAPE_OR_QUOTE_PATTERN = re.compile(r'\\.|"')
_JSON_STRING_REPLACEMENTS = {"\\'": "'", '"': '\\"'}

type _JsonPath = tuple[str | int, ...]


class StreamedCallAssembler:
    """The assembler for one tool call, which is marked as truncated until a fragment without `willContinue` arrives."""

    def __init__(self, answer: Answer, function: Json) -> None:
        self._answer = answer
        self.tool_call = answer.add_call(coerce_str(function.get("id")), coerce_str(function.get("name")))
        self.tool_call.is_truncated = True
        self.part: Json = {"functionCall": {name: function[name] for name in ("id", "name") if name in function}}
        """The equivalent non-streaming part, for the history."""
        self._initial_arguments: Json = {}
        self._values_by_path: dict[_JsonPath, Any] = {}  # A string is stored as a list of its fragments.
        self._is_string_open = False
        self._is_closed = False

    def accepts_fragment(self, function: Json) -> bool:
        """Return whether `function`, the `functionCall` field of a part, is the next fragment of this tool call."""
        if self._is_closed:
            return False
        call_id = function.get("id")
        if call_id and call_id != self.tool_call.id:
            return False
        name = function.get("name")
        return not name or (name == self.tool_call.name and "partialArgs" in function)

    def read_fragment(self, part: Json) -> None:
        """Add the arguments in `part["functionCall"]` to this tool call, and complete the call after its last fragment.

        Raises ValueError, LookupError or TypeError if a `jsonPath` field is invalid.
        """
        function = part["functionCall"]
        if signature := part.get("thoughtSignature"):
            self.part["thoughtSignature"] = self._answer.track_state_size(signature)
        # Closed until the fragment has been read, so that a call with an invalid fragment never completes.
        self._is_closed = True
        if arguments := function.get("args"):
            self._initial_arguments |= self._answer.track_state_size(arguments)
        for partial_argument in function.get("partialArgs") or ():
            self._read_partial_argument(partial_argument)
        if function.get("willContinue") or (function.get("partialArgs") and self._is_string_open):
            self._is_closed = False
        else:
            self._complete_call()

    def _read_partial_argument(self, partial_argument: Json) -> None:
        path = _parse_json_path(partial_argument["jsonPath"])
        value = partial_argument.get("numberValue")
        if value is None:
            value = partial_argument.get("boolValue")
        if partial_argument.get("stringValue") is not None:
            value = required_text(partial_argument["stringValue"])
            self._values_by_path.setdefault(path, []).append(value)
        elif value is not None or "nullValue" in partial_argument:
            self._values_by_path[path] = value
        self._is_string_open = bool(partial_argument.get("willContinue"))
        # A placeholder for the final arguments, so that the fragment counts as progress and toward the size limit.
        self._answer.add_arguments(self.tool_call, {partial_argument["jsonPath"]: value})

    def _complete_call(self) -> None:
        arguments = self._initial_arguments
        for path, value in self._values_by_path.items():
            _set_nested_value(arguments, path, "".join(value) if isinstance(value, list) else value)
        self.part["functionCall"]["args"] = arguments
        self.tool_call.fragments.clear()
        self._answer.add_arguments(self.tool_call, arguments)
        self.tool_call.is_truncated = False


def _parse_json_path(json_path: str) -> _JsonPath:
    """Split `json_path`, a singular RFC 9535 path such as `$.items[0]['unit price']`, into keys and array indexes.

    Raises ValueError if `json_path` is not such a path with 1 to `_MAX_PATH_DEPTH` (128) segments.
    """
    keys: list[str | int] = []
    offset = len("$")
    while len(keys) < _MAX_PATH_DEPTH and (segment := _PATH_SEGMENT_PATTERN.match(json_path, offset)):
        offset = segment.end()
        if segment["index"]:
            keys.append(int(segment["index"]))
        else:
            keys.append(segment["name"] or _unquote_name(segment["quoted_name"]))
    if not json_path.startswith("$") or not keys or offset != len(json_path):
        raise ValueError(f"jsonPath must be a singular path with 1 to {_MAX_PATH_DEPTH} segments")
    return tuple(keys)


def _unquote_name(quoted_name: str) -> str:
    """Return the value of `quoted_name`, a single-quoted or double-quoted path segment, parsed as a JSON string."""
    escaped_name = _ESCAPE_OR_QUOTE_PATTERN.sub(
        lambda match: _JSON_STRING_REPLACEMENTS.get(match[0], match[0]), quoted_name[1:-1]
    )
    return coerce_str(json.loads(f'"{escaped_name}"', strict=False))


def _set_nested_value(arguments: Json, path: _JsonPath, value: object) -> None:
    """Store `value` at `path` in `arguments`, and create the missing parent containers.

    An array index in `path` must not exceed the length of the array.
    """
    container: Any = arguments
    for depth, key in enumerate(path, start=1):
        if isinstance(key, int) != isinstance(container, list):
            raise TypeError("jsonPath uses an array index on an object, or a name on an array")
        if isinstance(key, int):
            is_missing = key == len(container)
            if is_missing:
                container.append(None)
        else:
            is_missing = key not in container
        if depth == len(path):
            container[key] = value
        elif is_missing:
            next_key = path[depth]
            container[key] = [] if isinstance(next_key, int) else {}
        container = container[key]
