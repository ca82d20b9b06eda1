"""Normalization of the ids and names of tool calls in a history, so that every vendor accepts them."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

from .._framing.lenient_json import coerce_dict, coerce_str
from .._types.output import Json

_INVALID_NAME_CHARACTER_PATTERN = re.compile("[^A-Za-z0-9_-]")
_MAX_NAME_LENGTH = 64


class ToolCallIdAllocator:
    """An allocator of unique tool call ids, which takes amortized constant time per id.

    An id depends only on the earlier ids. Appending to a history therefore preserves its prefix, and does not
    invalidate the vendor's prompt cache.
    """

    def __init__(self) -> None:
        self._allocated_ids: set[str] = set()
        self._occurrence_counts: Counter[str] = Counter()

    def allocate_id(self, preferred_id: str) -> str:
        """Return `preferred_id`, with a numeric suffix if it is empty or already allocated."""
        while True:
            self._occurrence_counts[preferred_id] += 1
            occurrence_count = self._occurrence_counts[preferred_id]
            if preferred_id and occurrence_count == 1:
                call_id = preferred_id
            else:
                call_id = f"{preferred_id or 'call'}_{occurrence_count}"
            if call_id not in self._allocated_ids:
                self._allocated_ids.add(call_id)
                return call_id


def get_tool_names(tools: Iterable[Json]) -> set[str]:
    """Return the names in `tools`, whose entries are nested ({"type": t, t: {"name": ...}}) or flat."""
    declarations = [coerce_dict(tool.get(tool["type"], tool)) for tool in tools]
    return {coerce_str(declaration.get("name")) for declaration in declarations} - {""}


def sanitize_tool_name(name: str, declared_names: Collection[str]) -> str:
    """Return `name` converted to match [A-Za-z0-9_-]{1,64}, or unchanged if it is in `declared_names`.

    A model can generate a name that its vendor rejects in a history. A declared name is not converted, because the
    model must call the tool by exactly that name.
    """
    if name in declared_names:
        return name
    return _INVALID_NAME_CHARACTER_PATTERN.sub("_", name[:_MAX_NAME_LENGTH]) or "unnamed_tool"
