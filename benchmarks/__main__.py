"""Compare sse_chat with other clients, and print Markdown tables. Requires [benchmarks] and an idle machine."""

import argparse
import os
import platform
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from sse_chat._bench.processes import raise_open_file_limit, run_load_server

from .runner import Runner
from .suites import SUITES

_SERVER_MODULE = "benchmarks.load_server"
_PEER_DISTRIBUTIONS = (
    "openai",
    "anthropic",
    "litellm",
    "requests",
    "aiohttp",
    "flask",
    "gunicorn",
    "fastapi",
    "uvicorn",
    "ollama",
    "google-genai",
    "boto3",
    "pydantic-ai-slim",
    "sqlalchemy",
    "psycopg",
    "django",
    "mcp",
)


def _parse_arguments():
    suite_descriptions = "\n".join(f"  {name:13} {run_suite.__doc__}" for name, run_suite in SUITES.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=suite_descriptions,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="the suites to run (default: all)")
    parser.add_argument("--runs", type=int, default=3, help="report the median of this many runs (default: 3)")
    arguments = parser.parse_args()
    unknown_suites = set(arguments.suites) - set(SUITES)
    if unknown_suites:
        parser.error(f"unknown suite: {', '.join(unknown_suites)}")
    return arguments


def _print_environment():
    peer_versions = ", ".join(f"{name} {version(name)}" for name in _PEER_DISTRIBUTIONS)
    print(f"Python {platform.python_version()}, {platform.system()}, {os.cpu_count()} cores; {peer_versions}\n")


def main():
    """Run the selected suites, and return the exit status: 1 if a target was missed, else 0."""
    arguments = _parse_arguments()
    raise_open_file_limit()
    _print_environment()
    with tempfile.TemporaryDirectory() as directory:
        ca_file = str(Path(directory, "ca.pem"))
        with (
            run_load_server(_SERVER_MODULE) as origin,
            run_load_server(_SERVER_MODULE, ca_file, scheme="https") as tls_origin,
        ):
            runner = Runner(origin, tls_origin, ca_file, arguments.runs)
            for name in arguments.suites or SUITES:
                run_suite = SUITES[name]
                print(f"## {run_suite.__doc__.removesuffix('.')}\n", flush=True)
                run_suite(runner)
    print(*(f"Missed: {target}" for target in runner.missed_targets), sep="\n")
    return 1 if runner.missed_targets else 0


if __name__ == "__main__":
    sys.exit(main())
