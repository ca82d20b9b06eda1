"""The description of the response that a client requests from the load server."""

from dataclasses import asdict, dataclass, replace
from typing import Self

ENGLISH_TOKENS = (" the", " quick", " brown", " fox", " jumps", " over", " a", " lazy", " dog", ".", "\n", ' "yes"')


@dataclass(frozen=True, slots=True)
class Workload:
    """The `token_count` and `interval` of a response. Both are encoded in the URL, so any client can request them."""

    token_count: int = 300
    interval: float = 0.01
    """The delay before each token, including the first, in seconds."""

    def build_tokens(self) -> list[str]:
        """Return `token_count` tokens, by repeating `ENGLISH_TOKENS` in order."""
        return self._cycle_vocabulary(ENGLISH_TOKENS)

    def build_path(self) -> str:
        """Return the path of a base URL that encodes the fields, such as `/token_count=300,interval=0.01/v1`."""
        encoded_fields = ",".join(f"{name}={value}" for name, value in asdict(self).items())
        return f"/{encoded_fields}/v1"

    @classmethod
    def parse_path(cls, path: str) -> Self:
        """Parse the workload in the first segment of the request path `path`."""
        defaults = cls()
        field_values = {}
        for encoded_field in path.split("/")[1].split(","):
            name, value = encoded_field.split("=")
            field_type = type(getattr(defaults, name))
            field_values[name] = field_type(value)
        return replace(defaults, **field_values)

    def _cycle_vocabulary(self, vocabulary: tuple[str, ...]) -> list[str]:
        """Return `token_count` tokens, by repeating `vocabulary` in order."""
        return [vocabulary[index % len(vocabulary)] for index in range(self.token_count)]
