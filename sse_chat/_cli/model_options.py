"""The command-line options for the model and the request, which several subcommands share."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from .._client.client import ChatClient
from .._provider.registry import create, import_modules
from .._routing.router import Router
from .._types.exceptions import ConfigError
from .._types.request import EFFORTS, ChatOptions, build_request
from .._types.secrets import read_key_from_environment
from .._types.settings import RetryPolicy, Timeouts

_THINKING_SWITCH_VALUES = {"on": True, "off": False}


def add_provider_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """Add `--model`, `--base-url`, `--api-key-env` and `--import` to `parser`, and return their argument group."""
    group = parser.add_argument_group("model")
    group.add_argument("-m", "--model", metavar="VENDOR/MODEL", help="the model, such as ollama/qwen3 or openai/gpt-5")
    group.add_argument("--base-url", metavar="URL", help="the base URL of the API (default: the vendor's URL)")
    group.add_argument(
        "--api-key-env",
        metavar="NAME",
        help="the environment variable that holds the API key (default: the vendor's standard variable)",
    )
    group.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="import a module that registers a provider; can be repeated",
    )
    return group


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the model and request options to `parser`. `open_client` and `build_chat_options` read their values."""
    model_group = add_provider_arguments(parser)
    model_group.add_argument("--config", metavar="FILE", help="a router's TOML configuration file, instead of -m")
    model_group.add_argument("--tier", help="the tier to use; requires --config")
    model_group.add_argument("--demo", action="store_true", help="use a simulated model, without a key or a network")
    model_group.add_argument("--think-tags", action="store_true", help="treat a leading <think> block as thinking")
    model_group.add_argument("--attempts", type=int, metavar="N", help="the maximum number of attempts (default: 3)")
    request_group = parser.add_argument_group("request")
    request_group.add_argument("-s", "--system", metavar="TEXT", help="the system prompt")
    request_group.add_argument("-t", "--temperature", type=float, metavar="X")
    request_group.add_argument("--top-p", type=float, metavar="X")
    request_group.add_argument("--top-k", type=int, metavar="N")
    request_group.add_argument("--max-tokens", type=int, metavar="N")
    request_group.add_argument("--stop", action="append", metavar="TEXT", help="a stop sequence; can be repeated")
    request_group.add_argument("--thinking", choices=(*_THINKING_SWITCH_VALUES, *EFFORTS), metavar="on|off|EFFORT")
    request_group.add_argument("--timeout", type=float, metavar="SECONDS", help="the total timeout of each call")


def build_chat_options(arguments: argparse.Namespace) -> ChatOptions:
    """Return the `ChatOptions` built from the request options in `arguments`.

    Raises ConfigError if `Timeouts` or `build_request` rejects a value.
    """
    options: ChatOptions = {
        "system": arguments.system,
        "temperature": arguments.temperature,
        "top_p": arguments.top_p,
        "top_k": arguments.top_k,
        "max_tokens": arguments.max_tokens,
        "stop": arguments.stop,
        "thinking": _THINKING_SWITCH_VALUES.get(arguments.thinking, arguments.thinking),
        "tier": arguments.tier,
        "timeouts": None if arguments.timeout is None else Timeouts(total=arguments.timeout),
    }
    build_request("check", options)  # validate the options at startup instead of at the first message
    return options


@contextmanager
def open_client(arguments: argparse.Namespace) -> Iterator[ChatClient]:
    """Yield the client that `arguments.model`, `arguments.config` or `arguments.demo` selects, and close it on exit."""
    _check_option_combination(arguments)
    import_modules(arguments.imports)
    if arguments.demo:
        from ..testing import FakeServer
        from .demo import build_demo_reply

        print("sse-chat: demo: the model is simulated, and no request leaves this machine", file=sys.stderr)
        with (
            FakeServer(build_demo_reply, record=False) as server,
            server.provider(model="simulated", name="demo") as client,
        ):
            yield client
    elif arguments.config:
        with Router.from_toml(arguments.config) as router:
            yield router
    else:
        with create(
            arguments.model,
            base_url=arguments.base_url,
            api_key=read_key_from_environment(arguments.api_key_env) if arguments.api_key_env else None,
            retry=None if arguments.attempts is None else RetryPolicy(attempts=arguments.attempts),
        ) as provider:
            if arguments.think_tags:  # without the flag, the vendor's default applies
                provider.think_tags = True
            yield provider


def _check_option_combination(arguments: argparse.Namespace) -> None:
    """Raise ConfigError unless `arguments` select exactly one client, and only options that apply to that client."""
    selected_clients = [value for value in (arguments.model, arguments.config, arguments.demo) if value]
    if len(selected_clients) != 1:
        raise ConfigError("specify exactly one of -m vendor/model (such as -m ollama/qwen3), --config FILE and --demo")
    if arguments.config and arguments.timeout is not None:
        raise ConfigError("--timeout cannot be used with --config; set total in the file's [timeouts] table")
    if arguments.tier and not arguments.config:
        raise ConfigError("--tier requires --config")
    has_attempts = arguments.attempts is not None
    has_provider_options = any((arguments.base_url, arguments.api_key_env, has_attempts, arguments.think_tags))
    if has_provider_options and not arguments.model:
        raise ConfigError("--base-url, --api-key-env, --attempts and --think-tags require -m")
