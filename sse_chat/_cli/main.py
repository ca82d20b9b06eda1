"""The entry point of the `sse-chat` command: argument parsing, one-line error messages and exit statuses."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from .._types.exceptions import ChatError, ConfigError
from .._types.version import __version__
from . import ask, bench, serve

_EXIT_FAILURE = 1
_EXIT_USAGE_ERROR = 2
# A shell reports 128 plus the signal number for a process that a signal terminated.
_EXIT_SIGINT = 130
_EXIT_SIGPIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand in `argv` (default: `sys.argv[1:]`), and return the exit status."""
    arguments = _build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        exit_status: int = arguments.run_command(arguments)
        sys.stdout.flush()
        return exit_status
    except KeyboardInterrupt:
        return _EXIT_SIGINT
    except BrokenPipeError:
        # Redirect stdout, because the interpreter's flush at exit would otherwise report the broken pipe again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_SIGPIPE
    except (ChatError, OSError) as error:
        print(f"sse-chat: {error}", file=sys.stderr)
        return _EXIT_USAGE_ERROR if isinstance(error, ConfigError) else _EXIT_FAILURE


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sse-chat", description="Stream chat from an LLM.")
    parser.add_argument("--version", action="version", version=f"sse-chat {__version__}")
    subparsers = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    commands = (
        ("ask", ask.__doc__, ask.add_arguments, ask.run_command),
        ("serve", serve.__doc__, serve.add_arguments, serve.run_command),
        ("bench", bench.__doc__, bench.add_arguments, bench.run_command),
    )
    for name, description, add_arguments, run_command in commands:
        subparser = subparsers.add_parser(name, help=description, description=description)
        add_arguments(subparser)
        subparser.set_defaults(run_command=run_command)
    return parser
