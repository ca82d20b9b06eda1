"""Assembly of streamed `reasoning_details` fragments into the complete entries that later requests must include."""

from dataclasses import dataclass
from typing import Any

from ..._types.output import Json
from ..answer import Answer, required_text

_TEXT_FIELDS = ("text", "summary", "thinking")


@dataclass(slots=True)
class _ReasoningDetail:
    """One entry of `reasoning_details`."""

    fields: Json
    text_field: str
    """The key in `fields` whose value is streamed."""
    text_fragments: list[str]

    def build_json_object(self) -> Json:
        if not self.text_fragments:
            return self.fields
        return {**self.fields, self.text_field: "".join(self.text_fragments)}


class ReasoningDetailsAssembler:
    """The assembler for the `reasoning_details` of one response."""

    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self._details: list[_ReasoningDetail] = []
        self._was_received_as_object = False

    def read_details(self, details: Any, *, is_complete_message: bool) -> str:
        """Read `details`, one `reasoning_details` object or a list of them, and return the concatenated text.

        If `is_complete_message` is True, each object starts a new entry.
        """
        self._was_received_as_object = isinstance(details, dict)
        fragments = [details] if self._was_received_as_object else details
        return "".join([self._read_fragment(fragment, is_complete_message) for fragment in fragments])

    def _read_fragment(self, fragment: Json, is_complete_message: bool) -> str:
        """Add `fragment` to the last entry of `_details` or start a new entry with it, and return its text.

        If `is_complete_message` is True, `fragment` always starts a new entry.
        """
        for text_field in _TEXT_FIELDS:
            if text_field in fragment:
                break
        else:
            text_field = "text"
        if is_complete_message or not self._continues_last_detail(fragment):
            fields = dict(self._answer.track_state_size(fragment))
            self._details.append(_ReasoningDetail(fields, text_field, text_fragments=[]))
        elif fragment.get("signature"):
            self._details[-1].fields["signature"] = self._answer.track_state_size(fragment["signature"])
        text = required_text(fragment.get(text_field))
        if text:
            self._details[-1].text_fragments.append(text)
            self._answer.state_size += len(text)
        return text

    def _continues_last_detail(self, fragment: Json) -> bool:
        """Return whether `fragment` continues the last entry of `_details`, which requires equal `type` and `index`.

        A `signature` field ends an entry, and a `data` field starts a new entry.
        """
        if not self._details or "data" in fragment:
            return False
        last_fields = self._details[-1].fields
        if last_fields.get("signature"):
            return False
        return (last_fields.get("type"), last_fields.get("index")) == (fragment.get("type"), fragment.get("index"))

    def build_json_object(self) -> Json | list[Json]:
        """Return the complete entries in the form that the gateway used: one object, or a list."""
        details = [detail.build_json_object() for detail in self._details]
        if self._was_received_as_object and len(details) == 1:
            return details[0]
        return details
