"""Ollama and llama.cpp servers, installed by .ci/install-models. Both serve a model named "smol"."""

import http.client
import os
from contextlib import closing, contextmanager
from pathlib import Path

from .calls import wait_until
from .network import find_free_port
from .programs import run_server_process, skip_or_fail_test


def _get_models_directory():
    """Return the directory that SSE_CHAT_MODELS names. Skip or fail the test if the variable is not set."""
    directory = os.environ.get("SSE_CHAT_MODELS")
    if not directory:
        skip_or_fail_test(
            "SSE_CHAT_MODELS is not set: run .ci/install-models DIRECTORY, and set SSE_CHAT_MODELS=DIRECTORY"
        )
    return Path(directory)


def _is_model_loaded(port):
    """Return whether the llama.cpp server on `port` responds to GET /health with status 200."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200


@contextmanager
def run_llama_cpp(slots=1):
    """Run llama.cpp with `slots` parallel slots of 1,024 tokens each, and yield its base URL and its process."""
    directory = _get_models_directory()
    port = find_free_port()
    command = [directory / "llama.cpp/bin/llama-server"]
    command += ["--model", directory / "smol.gguf", "--alias", "smol", "--offline"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--threads", "1", "--cache-ram", "0"]
    command += ["--parallel", str(slots), "--ctx-size", str(1024 * slots)]
    with run_server_process(command, port) as process:
        wait_until(lambda: _is_model_loaded(port), 60)
        yield f"http://127.0.0.1:{port}/v1", process


@contextmanager
def run_ollama(release="ollama"):
    """Run Ollama from the subdirectory `release` ("ollama" or "old-ollama"), and yield its base URL."""
    directory = _get_models_directory()
    port = find_free_port()
    environment = {"HOME": str(directory), "OLLAMA_HOST": f"127.0.0.1:{port}"}
    with run_server_process([directory / release / "bin/ollama", "serve"], port, environment):
        yield f"http://127.0.0.1:{port}/v1"
