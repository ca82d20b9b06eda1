"""The output of `sse-chat ask`: the response on stdout, and thinking, warnings and statistics on stderr."""

import re
import sys
import time
from dataclasses import asdict
from typing import Any, Literal, TextIO

from .._executor.callback import StreamCallback
from .._framing.lenient_json import serialize_json
from .._types.exceptions import APIError, ChatError
from .._types.results import Attempt, ChatResult

type OutputFormat = Literal["text", "json", "raw"]

_CONTROL_CHARACTER_PATTERN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all except tab and line feed
_MILLISECONDS_PER_SECOND = 1000
_WARNINGS_BY_FINISH_REASON = {
    "length": "the response was truncated by the token limit",
    "content_filter": "the model or the vendor's content filter declined the request",
    "pause_turn": "the vendor paused the response before it was complete",
}


class _TextWriter:
    """A wrapper for the stream `file`, which flushes each write and tracks whether the last line is terminated.

    On a terminal, control characters are removed, so that a model's text cannot send escape sequences.
    """

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._is_terminal = file.isatty()
        self._has_unterminated_line = False

    def write_text(self, text: str) -> None:
        self._file.write(_CONTROL_CHARACTER_PATTERN.sub("", text) if self._is_terminal else text)
        self._file.flush()
        self._has_unterminated_line = not text.endswith("\n")

    def terminate_line(self) -> None:
        if self._has_unterminated_line:
            self.write_text("\n")

    def write_line(self, text: str) -> None:
        """Write `text` on a separate line."""
        self.terminate_line()
        self.write_text(text + "\n")


class ResponsePrinter(StreamCallback):
    """A callback that prints one response in `output_format`."""

    def __init__(self, output_format: OutputFormat, *, prints_stats: bool) -> None:
        self._output_format = output_format
        self._prints_stats = prints_stats
        self._stdout = _TextWriter(sys.stdout)
        self._stderr = _TextWriter(sys.stderr)
        self._start_time = time.monotonic()

    def on_content(self, text: str) -> None:
        if self._output_format == "text":
            self._stderr.terminate_line()
            self._stdout.write_text(text)

    def on_thinking(self, text: str) -> None:
        if self._output_format == "text":
            self._stderr.write_text(text)

    def on_chunk(self, payload: dict[str, Any]) -> None:
        if self._output_format == "raw":
            self._print_raw_event(serialize_json(payload))

    def on_retry(self, attempt: Attempt) -> None:
        if sys.stderr.isatty():  # a script expects a single line on stderr, with the final error
            cause = attempt.error.summary if attempt.error else "empty response"
            self._stderr.write_line(f"sse-chat: {attempt.provider}: {cause}; retrying in {attempt.wait:.1f} s")

    def on_error(self, error: ChatError) -> None:
        """Ignore `error`, which the command prints itself. This override prevents the library from also logging it."""

    def print_summary(self, result: ChatResult, error: ChatError | None = None) -> None:
        """Print the final output for a stream that ended with `result` and, if it failed, with `error`.

        The "json" format prints both as one JSON object. The "raw" format prints `error.body` for an APIError. Any
        warning about `result` is printed to stderr, followed by the statistics if `_prints_stats` is true.
        """
        self._stdout.terminate_line()
        self._stderr.terminate_line()
        if self._output_format == "json":
            self._stdout.write_line(serialize_json(_build_json_output(result, error)))
        elif self._output_format == "raw" and isinstance(error, APIError) and error.body:
            self._print_raw_event(" ".join(error.body.split()))
        warning = _get_warning(result, error)
        if warning:
            self._stderr.write_line(f"sse-chat: {warning}")
        if self._prints_stats:
            self._stderr.write_line(_format_stats(result))

    def _print_raw_event(self, text: str) -> None:
        elapsed_seconds = time.monotonic() - self._start_time
        self._stdout.write_line(f"{elapsed_seconds:8.3f}  {text}")


def _get_warning(result: ChatResult, error: ChatError | None) -> str | None:
    if result.finish_reason in _WARNINGS_BY_FINISH_REASON:
        return _WARNINGS_BY_FINISH_REASON[result.finish_reason]
    if error:
        return None
    if not (result.content or result.tool_calls or result.extra.get("images")):
        return "the response is empty"
    if not result.is_whole:
        return f"the response may be incomplete (finish_reason={result.finish_reason!r:.100})"
    return None


def _build_json_output(result: ChatResult, error: ChatError | None) -> dict[str, Any]:
    return {
        "content": result.content,
        "thinking": result.thinking,
        "finish_reason": result.finish_reason,
        "provider": result.provider,
        "model": result.model,
        "tool_calls": [{"id": call.id, "name": call.name, "arguments": call.arguments} for call in result.tool_calls],
        "citations": [asdict(citation) for citation in result.citations],
        "images": result.extra.get("images", []),
        "is_whole": result.is_whole and error is None,
        "usage": asdict(result.total_usage) if result.total_usage.total_tokens else None,
        "request_id": result.request_id,
        "stats": result.stats.figures(),
        "error": {"type": type(error).__name__, "message": str(error)} if error else None,
    }


def _format_stats(result: ChatResult) -> str:
    stats = result.stats
    durations = {"connect": stats.connect, "first token": stats.first_token, "total": stats.total}
    parts = [
        f"{label} {seconds * _MILLISECONDS_PER_SECOND:.0f} ms"
        for label, seconds in durations.items()
        if seconds is not None
    ]
    usage = result.total_usage
    estimate_prefix = "about " if usage.estimated else ""
    parts.append(f"{estimate_prefix}{usage.completion_tokens} tokens")
    if stats.tokens_per_second:
        parts.append(f"{stats.tokens_per_second:.1f} tokens/s")
    return f"{result.provider}/{result.model}: {', '.join(parts)}"
