"""The base class of the response decoders."""

from abc import ABC, abstractmethod
from typing import ClassVar

from .._framing.chunk_template import Envelope, PlainDelta
from .._types.output import Json
from .answer import Answer


class Decoder(ABC):
    """The base class for converting the payloads of one streaming or non-streaming response to calls on an `Answer`.

    The library creates one instance for each attempt, and never calls it from two threads at once. `decode` may run on
    the selector thread, which serves many streams, so it must not block.

    Args:
        answer: The accumulator for the output of the attempt.

    Attributes:
        answer: The `answer` argument.
        envelope: A class attribute that describes the fields around the text of a delta, such as a counter or padding.
        has_complete_message: Whether a non-streaming message has been decoded. A subclass sets this. If that message is
            the only JSON document in the body, the response needs no end marker.
    """

    envelope: ClassVar[Envelope] = Envelope()

    def __init__(self, answer: Answer) -> None:
        self.answer = answer
        self.has_complete_message = False

    @abstractmethod
    def decode(self, payload: Json) -> PlainDelta | None:
        """Decode `payload`, and add its output to `self.answer`.

        If this method raises TypeError, AttributeError, LookupError or ValueError, the payload is skipped and recorded
        as malformed.

        Args:
            payload: One parsed JSON object from the framing.

        Returns:
            None, or a `(field_name, deliver)` tuple that enables a fast path. A later payload that differs from
            `payload` only in the text of the field `field_name` (a bytes object) then bypasses the decoder, and its
            text is passed to `deliver`. Return the tuple only if such a payload needs no other processing.

        Raises:
            ErrorFrame: The payload reports an error.
        """

    def get_final_extra(self) -> Json:
        """Return the fields for `ChatResult.extra` that are complete only at the end of the response.

        Returns:
            The fields by name. The default is an empty dict.
        """
        return {}

    def state(self, call_ids: set[str]) -> Json:
        """Return the provider state, such as reasoning signatures, for the response and the tool calls in `call_ids`.

        The vendor requires this state in later requests.

        Args:
            call_ids: The ids of the tool calls that are complete and are included in the result.

        Returns:
            The fields to store in `result.message`, where `own_state` reads them. Fields with an empty value are
            dropped. The default is an empty dict.
        """
        return {}
