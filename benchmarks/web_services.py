"""The web services that the load test compares, and the functions that run their processes."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from .clients import parse_ai_sdk_text, parse_relay_text
from .databases import run_database
from .load_generator import create_listener

_REPOSITORY_ROOT = Path(__file__).parent.parent


@dataclass(frozen=True)
class Service:
    """A web service to measure.

    Attributes:
        command: The arguments after `python -m`. `{fd}` is replaced with the descriptor of the listening socket.
        parse_text: A function that returns the text of a response body.
        server_count: The number of servers. If 2, a client starts its stream on the first, and reads it on the second.
        uses_redis: Whether the hub stores its streams in Redis.
        database: "sqlite" or "postgresql" if the service stores conversations, and /ask takes the POST of `useChat`.
    """

    command: list[str]
    parse_text: Callable[[bytes], str] = parse_relay_text
    server_count: int = 1
    uses_redis: bool = False
    database: str | None = None


_GUNICORN_COMMAND = ["gunicorn", "--log-level=error", "--bind=fd://{fd}"]
_UVICORN_COMMAND = ["uvicorn", "--log-level=error", "--fd={fd}", "--factory"]
_HUB_COMMAND = [*_GUNICORN_COMMAND, "benchmarks.web_apps:create_sse_chat_app(uses_hub=True)"]
_FLASK_CONVERSATION_COMMAND = [*_GUNICORN_COMMAND, "benchmarks.web_apps:create_flask_conversation_app()"]
_DJANGO_CONVERSATION_COMMAND = [*_GUNICORN_COMMAND, "benchmarks.web_apps:create_django_conversation_app()"]
SERVICES = {
    "relay": Service([*_GUNICORN_COMMAND, "benchmarks.web_apps:create_sse_chat_app(uses_hub=False)"]),
    "hub": Service(_HUB_COMMAND, parse_ai_sdk_text),
    "hub-two-workers": Service(_HUB_COMMAND, parse_ai_sdk_text, server_count=2),
    "hub-redis": Service(_HUB_COMMAND, parse_ai_sdk_text, server_count=2, uses_redis=True),
    "flask-sqlite": Service(_FLASK_CONVERSATION_COMMAND, parse_ai_sdk_text, database="sqlite"),
    "flask-postgresql": Service(_FLASK_CONVERSATION_COMMAND, parse_ai_sdk_text, database="postgresql"),
    "django-postgresql": Service(_DJANGO_CONVERSATION_COMMAND, parse_ai_sdk_text, database="postgresql"),
    "fastapi-aiohttp": Service([*_UVICORN_COMMAND, "benchmarks.web_apps:create_fastapi_aiohttp_app"]),
    "fastapi-openai": Service([*_UVICORN_COMMAND, "benchmarks.web_apps:create_fastapi_openai_app"]),
}


class Server(NamedTuple):
    """A running web server with one worker, which runs `service`."""

    port: int
    pid: int
    service: Service

    def find_worker_process(self):
        """Return a `psutil.Process` for the first child of the server, or for the server if it has no child."""
        process = psutil.Process(self.pid)
        return next(iter(process.children()), process)


@contextmanager
def _run_process(command, **popen_arguments):
    """Start `command` with `popen_arguments`, yield the Popen object, and terminate the process on exit."""
    with subprocess.Popen(command, **popen_arguments) as process:
        try:
            yield process
        finally:
            process.terminate()


def run_module(*arguments, **popen_arguments):
    """Return a context manager that runs `python -m` with `arguments` in the repository root, until it exits."""
    return _run_process([sys.executable, "-m", *arguments], cwd=_REPOSITORY_ROOT, **popen_arguments)


@contextmanager
def _run_redis_server():
    """Run Redis on a temporary Unix socket, and yield its URL."""
    with tempfile.TemporaryDirectory() as directory:
        socket_path = f"{directory}/redis"
        command = ["redis-server", "--port", "0", "--unixsocket", socket_path, "--save", ""]
        with _run_process(command, stdout=subprocess.DEVNULL, cwd=directory):
            yield f"unix://{socket_path}"


def _build_environment(model_url, ca_file):
    """Return the environment of a service that connects directly to `model_url`, and trusts the CA in `ca_file`."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.upper().endswith(("_PROXY", "_CA_BUNDLE")) and name not in ("REDIS_URL", "STORE_NAME")
    }
    return environment | {"MODEL_URL": model_url, "SSL_CERT_FILE": str(ca_file)}


@contextmanager
def run_service(service, model_url, ca_file):
    """Run `service` for the model at `model_url`, whose CA certificate is `ca_file`, and yield a list of `Server`."""
    environment = _build_environment(model_url, ca_file)
    servers = []
    with ExitStack() as stack:
        if service.database:
            environment["DATABASE_URL"] = stack.enter_context(run_database(service.database))
        if service.uses_redis:
            environment["REDIS_URL"] = stack.enter_context(_run_redis_server())
        elif service.server_count > 1:
            # The store needs an explicit name, because the workers belong to different gunicorn servers.
            environment["STORE_NAME"] = "benchmark"
        for _ in range(service.server_count):
            # Only the server keeps the listener open, so connections are refused if it fails to start.
            with create_listener() as listener:
                arguments = [argument.format(fd=listener.fileno()) for argument in service.command]
                process = stack.enter_context(run_module(*arguments, env=environment, pass_fds=[listener.fileno()]))
                servers.append(Server(listener.getsockname()[1], process.pid, service))
        yield servers
