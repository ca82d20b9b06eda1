"""Stream a model's response to standard output."""

import argparse
import os
import stat
import sys
import threading

from .._client.client import ChatClient
from .._executor.handle import CancellationHandle
from .._types.exceptions import CallbackError, ChatError, ConfigError, StreamCancelled
from .._types.output import Json
from .._types.request import ChatOptions
from .._types.results import ChatResult
from .model_options import add_model_arguments, build_chat_options, open_client
from .printer import OutputFormat, ResponsePrinter

_STDIN_PROMPT = "-"
_STDIN_NOTICE_DELAY_SECONDS = 3
_INTERRUPT_POLL_INTERVAL_SECONDS = 0.2
_CANCEL_TIMEOUT_SECONDS = 1


class _ResponseInterrupt(KeyboardInterrupt):
    """A KeyboardInterrupt that cancelled a response. `partial_result` holds the output received before cancellation."""

    def __init__(self, partial_result: ChatResult) -> None:
        super().__init__()
        self.partial_result = partial_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="*", metavar="PROMPT", help="the prompt; piped input is appended to it")
    add_model_arguments(parser)
    output_group = parser.add_argument_group("output")
    format_group = output_group.add_mutually_exclusive_group()
    format_group.add_argument("--json", action="store_true", help="print the result as one JSON object")
    format_group.add_argument("--raw", action="store_true", help="print each event on arrival, with the elapsed time")
    output_group.add_argument("--stats", action="store_true", help="print timings to standard error")


def run_command(arguments: argparse.Namespace) -> int:
    """Send the prompt in `arguments` or on stdin, print the response, and return the exit status 0.

    If `arguments.prompt` is empty and stdin is a terminal, run an interactive conversation instead.
    """
    options = build_chat_options(arguments)
    with open_client(arguments) as client:
        prompt_argument = " ".join(arguments.prompt)
        if not prompt_argument and sys.stdin and sys.stdin.isatty():
            _run_conversation(client, options, arguments)
        else:
            messages = [{"role": "user", "content": _build_prompt(prompt_argument)}]
            _stream_response(client, messages, options, arguments)
    return 0


def _build_prompt(prompt_argument: str) -> str:
    """Return `prompt_argument` followed by the piped input. Raise ConfigError if both are blank."""
    parts = []
    if prompt_argument not in ("", _STDIN_PROMPT):
        parts.append(prompt_argument)
    piped_text = _read_piped_text(prompt_argument)
    if piped_text:
        parts.append(piped_text)
    prompt = "\n\n".join(parts)
    if not prompt.strip():
        raise ConfigError("the prompt is empty; pass it as an argument or on standard input")
    return prompt


def _read_piped_text(prompt_argument: str) -> str:
    if sys.stdin is None:
        return ""
    # If there is a prompt argument, read only a pipe or a file. ssh or a job runner may leave stdin as an open socket,
    # which never reaches EOF.
    if prompt_argument not in ("", _STDIN_PROMPT) and not _is_stdin_pipe_or_file():
        return ""
    notice_timer = threading.Timer(_STDIN_NOTICE_DELAY_SECONDS, _print_stdin_notice)
    if prompt_argument:
        notice_timer.start()
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError:
        raise ConfigError("standard input is not valid UTF-8; convert the prompt to UTF-8") from None
    finally:
        notice_timer.cancel()


def _print_stdin_notice() -> None:
    print("sse-chat: waiting for the end of standard input", file=sys.stderr)


def _is_stdin_pipe_or_file() -> bool:
    file_mode = os.fstat(sys.stdin.fileno()).st_mode
    return stat.S_ISFIFO(file_mode) or stat.S_ISREG(file_mode)


def _get_output_format(arguments: argparse.Namespace) -> OutputFormat:
    if arguments.json:
        return "json"
    if arguments.raw:
        return "raw"
    return "text"


def _stream_response(
    client: ChatClient, messages: list[Json], options: ChatOptions, arguments: argparse.Namespace
) -> ChatResult:
    """Send `messages` with `options` to `client`, print the response as it arrives, and return the ChatResult.

    `arguments.json`, `arguments.raw` and `arguments.stats` select the output. On Ctrl-C, cancel the call and raise
    _ResponseInterrupt.
    """
    printer = ResponsePrinter(_get_output_format(arguments), prints_stats=arguments.stats)
    handle = client.stream_chat(messages, printer, **options)
    try:
        # Poll, because Ctrl-C does not interrupt a wait on a lock on Windows.
        while not handle.wait(_INTERRUPT_POLL_INTERVAL_SECONDS):
            pass
        result = handle.result()
    except KeyboardInterrupt:
        partial_result = _cancel_call(handle)
        printer.print_summary(partial_result, StreamCancelled("cancelled"))
        raise _ResponseInterrupt(partial_result) from None
    except CallbackError as error:
        raise error.__cause__ or error from None  # the printer's exception, such as BrokenPipeError
    except ChatError as error:
        printer.print_summary(error.partial, error)
        raise
    printer.print_summary(result)
    return result


def _cancel_call(handle: CancellationHandle) -> ChatResult:
    """Cancel the call of `handle`, wait for it to finish, and return its complete or partial result.

    Return an empty ChatResult if the call does not finish within `_CANCEL_TIMEOUT_SECONDS` (1 s).
    """
    handle.cancel()
    try:
        if handle.wait(_CANCEL_TIMEOUT_SECONDS):
            return handle.result()
    except ChatError as error:
        return error.partial
    return ChatResult()


def _run_conversation(client: ChatClient, options: ChatOptions, arguments: argparse.Namespace) -> None:
    """Run an interactive conversation with `client` until stdin reaches EOF.

    Each non-blank line is sent as the next user message, with the request options `options`. Each response is printed
    in the format that `arguments` selects.
    """
    print("Ctrl-C cancels a response. Ctrl-D exits.", file=sys.stderr)
    history: list[Json] = []
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            print(file=sys.stderr)
            return
        if not line.strip():
            continue
        user_message = {"role": "user", "content": line.strip()}
        try:
            result = _stream_response(client, [*history, user_message], options, arguments)
            history += [user_message, result.message]
        except _ResponseInterrupt as interrupt:
            if interrupt.partial_result.content:
                history += [user_message, interrupt.partial_result.message]
        except ChatError as error:
            print(f"sse-chat: {error}", file=sys.stderr)
