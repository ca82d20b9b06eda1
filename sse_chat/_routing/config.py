"""The parser of a router's TOML configuration file.

docs/routing.md describes the format. Users store these files, so every change must be backward compatible.
"""

import inspect
import os
import tomllib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from .._executor.executor import StreamAsyncExecutor
from .._http.network_settings import resolve_ca_bundle, resolve_proxy
from .._limits.limiter import Limiter
from .._limits.rate_limit import BaseRateLimit, RateLimit
from .._provider.endpoint import parse_base_url
from .._provider.provider import BOOLEAN_ARGUMENTS
from .._provider.registry import parse_model_spec
from .._types.exceptions import ConfigError
from .._types.headers import normalize_request_headers
from .._types.output import Json
from .._types.secrets import read_key_from_environment
from .._types.settings import BreakerPolicy, RetryPolicy, Timeouts
from .._types.validation import check_number, check_type, describe_unknown_name
from ..providers import ChatProvider

_TOP_LEVEL_KEYS = (
    "default",
    "thinking",
    "providers",
    "tiers",
    "timeouts",
    "retry",
    "breaker",
    "executor",
    "hedge",
    "continue_on_cut",
    "rate_limits",
)
_PROVIDER_KEYS = (
    "model",
    "base_url",
    "api_key_env",
    "max_concurrency",
    "headers",
    "verify",
    "proxies",
    "timeouts",
    "retry",
    "rate_limit",
    *BOOLEAN_ARGUMENTS,
)
_RATE_LIMIT_KEYS = ("requests", "tokens", "per", "redis_url_env")
_EXECUTOR_KEYS = ("max_workers", "max_queue", "max_per_tenant", "use_selector")
_INHERITED_SETTINGS_CLASSES = {"timeouts": Timeouts, "retry": RetryPolicy}
"""The settings class of each top-level table whose values every provider inherits and may override."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RouterConfig:
    """The arguments for `Router` that a configuration file specifies."""

    tiers: dict[str, list[ChatProvider]]
    default: str | None
    thinking: str | None
    breaker: BreakerPolicy
    executor: StreamAsyncExecutor | None
    hedge: float | None
    continue_on_cut: bool


def read_config(path: str | os.PathLike[str]) -> RouterConfig:
    """Parse the TOML file at `path`, and return its RouterConfig.

    Raises ConfigError if the file is unreadable or invalid. A single exception lists all validation errors.
    """
    check_type("path", path, (str, os.PathLike), "the path of a TOML file")
    config_path = Path(os.path.expanduser(path))
    try:
        document = tomllib.loads(config_path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"can't read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
    parser = _ConfigParser(config_path.parent)
    config = parser.parse_document(document)
    validation_errors = parser.validation_errors
    if validation_errors:
        summary = "1 error" if len(validation_errors) == 1 else f"{len(validation_errors)} errors"
        raise ConfigError("\n  ".join([f"{path} has {summary}:", *validation_errors]))
    return config


class _ConfigParser:
    """A parser that records each invalid value in `validation_errors`, and continues without that value.

    Each error starts with the key path of the value, such as `providers.local.base_url`.
    """

    def __init__(self, config_directory: Path) -> None:
        self._config_directory = config_directory
        self.validation_errors: list[str] = []
        self._inherited_settings: dict[str, Json] = {}
        self._shared_rate_limits: dict[str, BaseRateLimit | None] = {}  # None if the table is invalid

    def parse_document(self, document: Json) -> RouterConfig:
        document = self._parse_table("", document, _TOP_LEVEL_KEYS)
        for key, settings_class in _INHERITED_SETTINGS_CLASSES.items():
            self._inherited_settings[key] = self._parse_settings(key, document.get(key, {}), settings_class)
        for name, table in self._parse_table("rate_limits", document.get("rate_limits", {})).items():
            self._shared_rate_limits[name] = self._parse_rate_limit(f"rate_limits.{name}", name, table)

        hedge = document.get("hedge")
        if hedge is not None:
            with self._capture_error("hedge"):
                check_number("hedge", hedge, allow_zero=False)
        continue_on_cut = document.get("continue_on_cut", False)
        with self._capture_error("continue_on_cut"):
            check_type("continue_on_cut", continue_on_cut, bool, "true or false")

        providers = self._parse_providers(document.get("providers", {}))
        tiers = self._parse_tiers(document.get("tiers", {}), providers)
        for key in ("default", "thinking"):
            if key in document:
                self._check_reference(key, "tier", document[key], tiers)

        breaker_settings = self._parse_settings("breaker", document.get("breaker", {}), BreakerPolicy)
        executor_settings = self._parse_settings("executor", document.get("executor", {}), StreamAsyncExecutor)
        return RouterConfig(
            tiers=tiers,
            default=document.get("default"),
            thinking=document.get("thinking"),
            breaker=BreakerPolicy(**breaker_settings),
            executor=StreamAsyncExecutor(**executor_settings) if executor_settings else None,
            hedge=hedge,
            continue_on_cut=continue_on_cut,
        )

    def _parse_rate_limit(self, key_path: str, name: str, table: object) -> BaseRateLimit | None:
        initial_error_count = len(self.validation_errors)
        settings = self._parse_table(key_path, table, _RATE_LIMIT_KEYS)
        with self._capture_error(key_path):
            if "redis_url_env" in settings:
                url_variable = settings.pop("redis_url_env")
                return _create_redis_rate_limit(url_variable, name, settings)
            if len(self.validation_errors) == initial_error_count:
                return RateLimit(**settings)
        return None

    def _parse_provider_rate_limit(self, key_path: str, provider_name: str, value: object) -> BaseRateLimit | None:
        """Return the rate limit for `value`, the `rate_limit` setting of the provider `provider_name`, or None.

        `value` is a table, or the name of a shared table in `rate_limits`. Errors are recorded under `key_path`.
        """
        if isinstance(value, str):
            self._check_reference(key_path, "rate limit", value, self._shared_rate_limits)
            return self._shared_rate_limits.get(value)
        return self._parse_rate_limit(key_path, provider_name, value)

    def _parse_providers(self, table: object) -> dict[str, ChatProvider | None]:
        """Parse the `[providers]` table `table`, and return the providers by name, with None for each invalid one."""
        provider_tables = self._parse_table("providers", table)
        if not provider_tables:
            self._record_error(
                "providers", 'at least one provider is required, such as [providers.local] with model = "ollama/qwen3"'
            )
        return {name: self._parse_provider(name, provider_table) for name, provider_table in provider_tables.items()}

    def _parse_provider(self, name: str, table: object) -> ChatProvider | None:
        key_path = f"providers.{name}"
        initial_error_count = len(self.validation_errors)
        if isinstance(table, dict) and table.pop("api_key", None) is not None:
            self._record_error(
                f"{key_path}.api_key", "do not store a key in this file; name an environment variable in api_key_env"
            )
        vendor_keys = _list_vendor_keys(table)
        settings = self._parse_table(key_path, table, (*_PROVIDER_KEYS, *vendor_keys))
        arguments = self._parse_provider_arguments(key_path, name, settings, vendor_keys)
        if "model" not in settings and isinstance(table, dict):
            self._record_error(f"{key_path}.model", 'this key is required, in the format "vendor/model"')
        if "model" not in arguments:
            return None

        provider_class, model = arguments.pop("model")
        # Use placeholders for invalid values, so that the constructor does not report those values again, and still
        # validates the other arguments.
        if "api_key_env" in settings:
            arguments.setdefault("api_key", "-")
        if "base_url" in settings:
            arguments.setdefault("base_url", "http://localhost")
        with self._capture_error(key_path):
            provider: ChatProvider = provider_class(model, **arguments)
            if len(self.validation_errors) == initial_error_count:
                return provider
        return None

    def _parse_provider_arguments(self, key_path: str, name: str, settings: Json, vendor_keys: list[str]) -> Json:
        """Return the constructor arguments for the valid values in `settings`, the table of the provider `name`.

        The values of `vendor_keys` are not validated here. Errors are recorded under `key_path`.
        """
        arguments: Json = {"name": name}
        if "rate_limit" in settings:
            arguments["rate_limit"] = self._parse_provider_rate_limit(
                f"{key_path}.rate_limit", name, settings["rate_limit"]
            )
        for key, value in settings.items():
            if key in vendor_keys:
                arguments[key] = value  # the provider's constructor validates it
            elif key != "rate_limit" and key not in _INHERITED_SETTINGS_CLASSES:
                with self._capture_error(f"{key_path}.{key}"):
                    argument_name = "api_key" if key == "api_key_env" else key
                    arguments[argument_name] = self._parse_provider_value(key, value)
        for key, settings_class in _INHERITED_SETTINGS_CLASSES.items():
            overrides = self._parse_settings(f"{key_path}.{key}", settings.get(key, {}), settings_class)
            arguments[key] = settings_class(**(self._inherited_settings[key] | overrides))
        return arguments

    def _parse_provider_value(self, key: str, value: Any) -> Any:
        """Convert `value`, the value of `key` in a provider's table, to a constructor argument.

        If `key` is "model", the result is a tuple of the provider class and the model name. Raises ConfigError if
        `value` is invalid.
        """
        match key:
            case "api_key_env":
                return read_key_from_environment(value)
            case "model":
                return parse_model_spec(value)
            case "base_url":
                parse_base_url(value)
            case "max_concurrency":
                Limiter(value)
            case "headers":
                if isinstance(value, dict):
                    value = {name: _convert_false_to_none(header_value) for name, header_value in value.items()}
                normalize_request_headers(value)
            case "verify":
                if isinstance(value, str):
                    value = self._config_directory / os.path.expanduser(value)
                resolve_ca_bundle(value)
            case "proxies":
                resolve_proxy("https://localhost", value)
            case _:
                check_type(key, value, bool, "true or false")
        return value

    def _parse_tiers(self, table: object, providers: dict[str, ChatProvider | None]) -> dict[str, list[ChatProvider]]:
        """Resolve the provider names in the `[tiers]` table `table` against `providers`, and return the tiers by name.

        If `table` is empty, the result is one tier, "default", with all valid `providers` in file order.
        """
        tier_table = self._parse_table("tiers", table)
        if not tier_table:
            return {"default": [provider for provider in providers.values() if provider]}
        return {
            name: self._parse_tier(f"tiers.{name}", provider_names, providers)
            for name, provider_names in tier_table.items()
        }

    def _parse_tier(
        self, key_path: str, provider_names: object, providers: dict[str, ChatProvider | None]
    ) -> list[ChatProvider]:
        if not isinstance(provider_names, list) or not provider_names:
            self._record_error(key_path, 'must be a non-empty list of provider names, such as ["local"]')
            return []
        tier = []
        for provider_name in provider_names:
            self._check_reference(key_path, "provider", provider_name, providers)
            provider = providers.get(str(provider_name))
            if provider:
                tier.append(provider)
        return tier

    def _parse_settings(self, key_path: str, table: object, settings_class: Any) -> Json:
        """Return the items of `table` that are valid keyword arguments for `settings_class`.

        An error is recorded under `key_path` for each other item.
        """
        allowed_keys: Collection[str]
        if settings_class is StreamAsyncExecutor:
            allowed_keys = _EXECUTOR_KEYS
        else:
            allowed_keys = [field.name for field in fields(settings_class)]
        valid_settings = {}
        for key, value in self._parse_table(key_path, table, allowed_keys).items():
            if settings_class is Timeouts:
                value = _convert_false_to_none(value)
            with self._capture_error(f"{key_path}.{key}"):
                settings_class(**{key: value})  # the constructor validates the value
                valid_settings[key] = value
        return valid_settings

    def _parse_table(self, key_path: str, table: object, allowed_keys: Collection[str] | None = None) -> Json:
        """Return the items of `table` whose keys are in `allowed_keys`, or all items if `allowed_keys` is None.

        An error is recorded under `key_path` for each unknown key, or if `table` is not a dict.
        """
        if not isinstance(table, dict):
            self._record_error(key_path, f"must be a table, such as [{key_path}]")
            return {}
        allowed_items = {}
        for key, value in table.items():
            if allowed_keys is None or key in allowed_keys:
                allowed_items[key] = value
            else:
                item_path = f"{key_path}.{key}".lstrip(".")  # `key_path` is empty at the top level
                self._record_error(item_path, describe_unknown_name("key", key, allowed_keys))
        return allowed_items

    def _check_reference(self, key_path: str, description: str, name: object, defined_names: Collection[str]) -> None:
        """Record an error under `key_path` if `name` is not in `defined_names`.

        `description` is the noun for `name` in the error message, such as "tier" or "provider".
        """
        names = list(defined_names)  # a list, because `name` may be an unhashable TOML array or table
        if name not in names:
            self._record_error(key_path, describe_unknown_name(description, name, names))

    def _record_error(self, key_path: str, message: str) -> None:
        self.validation_errors.append(f"{key_path}: {message}")

    @contextmanager
    def _capture_error(self, key_path: str) -> Iterator[None]:
        """Suppress a ConfigError from the `with` block, and record it under `key_path`."""
        try:
            yield
        except ConfigError as error:
            self._record_error(key_path, str(error))


def _convert_false_to_none(value: object) -> object:
    """Return None if `value` is False, and otherwise `value`. TOML has no null, so the file uses `false` instead."""
    return None if value is False else value


def _list_vendor_keys(provider_table: Any) -> list[str]:
    """Return the vendor-specific keys that `provider_table` may contain, such as `region`."""
    try:
        provider_class, _ = parse_model_spec(provider_table["model"])
        parameters = inspect.signature(provider_class).parameters.values()
    except ConfigError, LookupError, TypeError:
        return []
    return [
        parameter.name
        for parameter in parameters
        if parameter.kind is parameter.KEYWORD_ONLY and parameter.name not in _PROVIDER_KEYS
    ]


def _create_redis_rate_limit(url_variable: object, name: str, settings: Json) -> BaseRateLimit:
    """Create a RedisRateLimit named `name`, with the keyword arguments `settings`.

    The Redis URL is read from the environment variable that `url_variable` names. Raises ConfigError if that variable
    is unset or empty, or if the `redis` package is not installed.
    """
    try:
        from ..redis import RedisRateLimit
    except ModuleNotFoundError as error:
        raise ConfigError(str(error)) from None
    redis_url = os.environ.get(str(url_variable))
    if not redis_url:
        raise ConfigError("the environment variable named by redis_url_env is not set")
    return RedisRateLimit(redis_url, name, **settings)
