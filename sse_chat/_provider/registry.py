"""The registry that maps vendor names to provider classes."""

import os
import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Unpack

from .._concurrency.import_guard import guard_import
from .._types.exceptions import ConfigError
from .._types.secrets import clear_traceback_locals
from .._types.validation import check_type, describe_unknown_name
from .provider import ChatProvider, ProviderArguments

_vendors: dict[str, type[ChatProvider]] = {}
_load_builtin_classes: Callable[[], list[type[ChatProvider]]] = list


def set_builtin_loader(loader: Callable[[], list[type[ChatProvider]]]) -> None:
    """Set `loader`, which imports and returns the built-in provider classes when the registry is first used."""
    global _load_builtin_classes
    _load_builtin_classes = loader


def load_vendors() -> dict[str, type[ChatProvider]]:
    """Return the registered provider classes, by normalized `name`. The first call imports the built-in classes."""
    with guard_import():
        if not _vendors:
            _vendors.update({_normalize_name(cls.name): cls for cls in _load_builtin_classes()})
    return _vendors


def _normalize_name(name: str) -> str:
    """Return `name` in lowercase, with only its letters and digits."""
    return "".join(filter(str.isalnum, name.lower()))


def register[ProviderClass: type[ChatProvider]](cls: ProviderClass) -> ProviderClass:
    """Register the provider class `cls`, so that `create`, router configuration files and the CLI can look it up.

    The class is registered under its `name` attribute, or under its class name if `name` is empty. Names are compared
    without letter case and punctuation. This function can be used as a class decorator.

    Args:
        cls: A subclass of `ChatProvider`.

    Returns:
        `cls`, unchanged.

    Raises:
        ConfigError: `cls` is not a subclass of `ChatProvider`, or its name is invalid or belongs to another class.
    """
    if not (isinstance(cls, type) and issubclass(cls, ChatProvider)):
        raise ConfigError("The argument of register must be a subclass of ChatProvider, not an instance or a name")
    name = cls.name or cls.__name__
    if not isinstance(name, str) or "/" in name or not _normalize_name(name):
        raise ConfigError(f"{cls.__name__} must define `name` as a string without a slash, such as 'acme'")
    vendors = load_vendors()
    registered_class = vendors.get(_normalize_name(name), cls)
    # Classes are compared by qualified name, so that a reloaded module can register its class again.
    if (registered_class.__module__, registered_class.__qualname__) != (cls.__module__, cls.__qualname__):
        raise ConfigError(
            f"The name {name!r} is already registered by {registered_class.__name__}; "
            f"set a different `name` on {cls.__name__}"
        )
    vendors[_normalize_name(name)] = cls
    return cls


def import_modules(module_names: Iterable[str]) -> None:
    """Import `module_names`, the values of the `--import` flag, so that the modules register their providers.

    The current directory is searched last. Raises ConfigError if `module_names` contains a module that cannot be
    imported.
    """
    for module_name in module_names:
        sys.path.append(os.getcwd())
        try:
            import_module(module_name.removesuffix(".py"))
        except (ImportError, ValueError, TypeError) as error:
            raise ConfigError(f"Cannot import {module_name!r}: {error}") from None


def parse_model_spec(spec: str) -> tuple[type[ChatProvider], str]:
    """Parse `spec`, a "vendor/model" string, and return the provider class and the model name.

    Raises ConfigError if `spec` is not a string, has no model name, or names an unknown vendor.
    """
    check_type("the model", spec, str, "a string such as 'ollama/qwen3'")
    vendor_name, _, model = spec.partition("/")
    vendors = load_vendors()
    vendor_names = sorted(provider_class.name or provider_class.__name__.lower() for provider_class in vendors.values())
    if not model.strip():
        raise ConfigError(
            "The model must have the form vendor/model, such as ollama/qwen3; "
            f"the vendors are: {', '.join(vendor_names)}"
        )
    provider_class = _find_provider_class(vendor_name)
    if provider_class is None:
        raise ConfigError(describe_unknown_name("vendor", vendor_name, vendor_names))
    return provider_class, model


def _find_provider_class(vendor_name: str) -> type[ChatProvider] | None:
    """Return the class registered as `vendor_name`, or else the first with that class name or alias, or None."""
    normalized_name = _normalize_name(vendor_name)
    vendors = load_vendors()
    if normalized_name in vendors:
        return vendors[normalized_name]
    for provider_class in vendors.values():
        if normalized_name in map(_normalize_name, (provider_class.__name__, *provider_class.aliases)):
            return provider_class
    return None


@clear_traceback_locals
def create(spec: str, **arguments: Unpack[ProviderArguments]) -> ChatProvider:
    """Create a provider from `spec`, a "vendor/model" string, and `arguments`. No connection is opened.

    Args:
        spec: The vendor's name and the model's name, separated by a slash, such as "ollama/qwen3". The vendor is the
            `name`, the class name or an alias of a registered class; letter case and punctuation are ignored. The
            model's name may contain more slashes.
        **arguments: The keyword arguments for the provider's constructor. See `ProviderArguments`.

    Returns:
        A new instance of the vendor's provider class.

    Raises:
        ConfigError: `spec` has no model or names an unknown vendor, or an argument is invalid.
    """
    provider_class, model = parse_model_spec(spec)
    return provider_class(model, **arguments)
