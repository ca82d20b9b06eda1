"""`Router`, a client that fails over between several providers."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

from .._client.breaker import Breaker, ProviderHealth
from .._client.candidate import Candidate
from .._client.client import ChatClient
from .._client.hedge import HedgeBudget
from .._client.model_call import HedgeConfig, ModelCall
from .._concurrency.per_process import PerProcess
from .._executor.callback import StreamCallback, coerce_callback
from .._executor.executor import StreamAsyncExecutor
from .._executor.handle import CancellationHandle
from .._http.transport_loader import load_transport_class
from .._protocols.history_trimming import trim_history
from .._provider.call_modules import load_call_modules
from .._types.call_record import Observer
from .._types.exceptions import ConfigError
from .._types.request import ChatRequest
from .._types.results import ChatResult
from .._types.secrets import clear_traceback_locals, find_body_secret_values, find_secret_values
from .._types.settings import BreakerPolicy
from .._types.validation import check_number, check_type, describe_unknown_name, is_method_overridden
from ..providers import ChatProvider
from .config import read_config

_DEFAULT_THINKING_TIER_NAMES = ("thinking", "deep")
_BYPASSED_METHOD_NAMES = ("chat", "stream", "stream_chat", "do_chat", "do_stream_chat")


class Router(ChatClient):
    """A client that tries providers in order, with a circuit breaker for each provider.

    The consumer receives one stream, even if the call fails over. A call uses the tier in its `tier` option. Without
    that option, it uses the `thinking` tier if it requests thinking, and otherwise the `default` tier. A router is
    thread-safe.

    Args:
        providers: A list of providers in failover order, or a dict that maps tier names to such lists.
        default: The name of the default tier. Default: the first tier.
        thinking: The name of the tier for calls that request thinking. Default: the tier named "thinking" or "deep"
            if there is one, and otherwise the default tier.
        breaker: The policy of the circuit breakers. Default: `BreakerPolicy()`.
        hedge: The number of seconds without output after which a call also starts the next provider. The first
            provider to produce output is used. Default: None, which disables hedged requests.
        continue_on_cut: The default of the `continue_on_cut` option, which continues an interrupted stream with
            another request. Default: False.
        executor: The executor for streaming calls. Default: the executor of the default tier's first provider.
        observers: Functions that receive a `CallRecord` after each call.

    Raises:
        ConfigError: An argument is invalid, or a provider overrides a method that a router does not call, such as
            `chat` or `do_stream_chat`.
    """

    def __init__(
        self,
        providers: Sequence[ChatProvider] | Mapping[str, Sequence[ChatProvider]],
        *,
        default: str | None = None,
        thinking: str | None = None,
        breaker: BreakerPolicy | None = None,
        hedge: float | None = None,
        continue_on_cut: bool = False,
        executor: StreamAsyncExecutor | None = None,
        observers: Iterable[Observer] = (),
    ) -> None:
        tiers = providers if isinstance(providers, Mapping) else {"default": providers}
        if not tiers:
            raise ConfigError("providers must contain at least one provider")
        self._tiers = {name: _validate_tier(name, tier) for name, tier in tiers.items()}
        if default is None:
            default = next(iter(tiers))
        self._default_tier = self._get_tier(default)
        if thinking is None:
            thinking = next((name for name in _DEFAULT_THINKING_TIER_NAMES if name in tiers), default)
        self._thinking_tier = self._get_tier(thinking)
        unique_providers = list(dict.fromkeys(provider for tier in self._tiers.values() for provider in tier))
        self._labels_by_provider = _build_labels(unique_providers)

        breaker = breaker or BreakerPolicy()
        check_type("breaker", breaker, BreakerPolicy, "a BreakerPolicy")
        self._breakers = PerProcess(partial(_create_breakers, unique_providers, breaker))
        if hedge is not None:
            check_number("hedge", hedge, allow_zero=False)
        check_type("continue_on_cut", continue_on_cut, bool, "True or False")
        self._hedge_budget = None if hedge is None else PerProcess(partial(HedgeBudget, hedge, breaker))
        self._continues_by_default = continue_on_cut
        super().__init__(executor, observers)
        load_call_modules()
        if hedge is not None:
            load_transport_class()  # otherwise the import time would trigger a hedge in the first call

    @property
    def executor(self) -> StreamAsyncExecutor:
        """The executor for streams: the `executor` argument, or else that of the default tier's first provider."""
        return self._executor or self._default_tier[0].executor

    @classmethod
    @clear_traceback_locals
    def from_toml(cls, path: str | os.PathLike[str], *, observers: Iterable[Observer] = ()) -> Self:
        """Create a router from the TOML configuration file at `path`, whose format docs/routing.md describes.

        Args:
            path: The path of the UTF-8 file. A leading `~` is expanded.
            observers: Functions that receive a `CallRecord` after each call.

        Returns:
            A router with the providers and the settings in the file.

        Raises:
            ConfigError: The file is unreadable or invalid. The message lists every invalid value with its key path.
        """
        config = read_config(path)
        return cls(
            config.tiers,
            default=config.default,
            thinking=config.thinking,
            breaker=config.breaker,
            hedge=config.hedge,
            continue_on_cut=config.continue_on_cut,
            executor=config.executor,
            observers=observers,
        )

    def do_chat(self, request: ChatRequest) -> ChatResult:
        """Run `request` as a non-streaming call on the current thread, and block until the call has finished.

        Args:
            request: The request. Its `tier`, `thinking` and `prefer` options select the providers and their order.

        Returns:
            The result from the provider that succeeded.

        Raises:
            ConfigError: `tier` or `prefer` is unknown, or a failover could send a credential to another origin.
            ChatError: The call failed or was cancelled. If every provider failed, this is usually an
                `AllProvidersFailedError`.
        """
        return self._create_routed_call(request, None).run_in_current_thread()

    def do_stream_chat(self, request: ChatRequest, callback: StreamCallback) -> CancellationHandle:
        """Submit `request` to the executor as a call that streams to `callback`, and return without waiting for it.

        Args:
            request: The request. Its `tier`, `thinking` and `prefer` options select the providers and their order.
            callback: The consumer of the stream.

        Returns:
            The handle with which to cancel the call or to wait for its result.

        Raises:
            ConfigError: `tier` or `prefer` is unknown, or a failover could send a credential to another origin.
            BusyError: The executor's queue is full.
            ClosedError: The router or the executor is closed.
        """
        if self._continues_by_default and request.continue_on_cut is None:
            request = replace(request, continue_on_cut=True)
        callback = coerce_callback(callback)
        return self._start_call(self._create_routed_call(request, callback), callback)

    def health(self) -> dict[str, ProviderHealth]:
        """Return the state of each provider's circuit breaker in this process. Sends no request.

        Returns:
            A dict keyed by provider name. Providers that share a name have the key "name/model". If that is not
            unique either, the second and later ones have the suffix "#2", "#3" and so on.
        """
        breakers = self._breakers.get()
        return {self._labels_by_provider[provider]: breaker.get_health() for provider, breaker in breakers.items()}

    def __repr__(self) -> str:
        return f"Router({', '.join(self._labels_by_provider.values())})"

    def close_idle_connections(self) -> None:
        """Close the idle connections of every provider.

        The providers remain usable, even after `close`, because another router may share them.
        """
        for provider in self._labels_by_provider:
            provider.close_idle_connections()

    def _create_routed_call(self, request: ChatRequest, callback: StreamCallback | None) -> ModelCall:
        request, dropped_history = trim_history(request)
        candidates = self._select_candidates(request)
        return self._create_model_call(candidates, request, dropped_history, callback, self._get_hedge_settings())

    def _get_hedge_settings(self) -> HedgeConfig | None:
        if self._hedge_budget is None:
            return None
        return self._hedge_budget.get(), self.executor

    def _select_candidates(self, request: ChatRequest) -> list[Candidate]:
        """Return a Candidate for each provider in the tier that `request` selects, in failover order.

        `request.tier` or `request.thinking` selects the tier. The provider that `request.prefer` identifies is first.
        """
        if request.tier is not None:
            providers = self._get_tier(request.tier)
        elif request.thinking:
            providers = self._thinking_tier
        else:
            providers = self._default_tier
        if self._hedge_budget is not None:
            providers = tuple(self._hedge_budget.get().order_providers(providers))
        if request.prefer is not None:
            preferred_provider = self._get_preferred_provider(request.prefer, providers)
            other_providers = [provider for provider in providers if provider is not preferred_provider]
            providers = (preferred_provider, *other_providers)
        if request.headers or request.extra_body:
            _check_credential_origin(request, providers)
        breakers = self._breakers.get()
        return [Candidate(provider, breakers[provider]) for provider in providers]

    def _get_tier(self, name: str) -> tuple[ChatProvider, ...]:
        if name not in self._tiers:
            raise ConfigError(describe_unknown_name("tier", name, list(self._tiers)))
        return self._tiers[name]

    def _get_preferred_provider(self, preference: object, tier: Sequence[ChatProvider]) -> ChatProvider:
        """Return the provider that matches `preference`, which is the value of the `prefer` option.

        The providers in `tier` are searched first. Raises ConfigError if no provider of the router matches.
        """
        for provider in (*tier, *self._labels_by_provider):
            names = (
                self._labels_by_provider[provider],
                provider.name,
                provider.model,
                f"{provider.vendor}/{provider.model}",
            )
            if preference is provider or preference in names:
                return provider
        labels = list(self._labels_by_provider.values())
        raise ConfigError(describe_unknown_name("preferred provider", preference, labels))


def _check_credential_origin(request: ChatRequest, providers: Sequence[ChatProvider]) -> None:
    """Raise ConfigError if `request` contains a credential and `providers` have more than one `server_origin`."""
    if len({provider.server_origin for provider in providers}) == 1:
        return
    location = _find_credential_location(request)
    if location:
        raise ConfigError(
            f"{location} appears to be a credential, and a failover would send it to another host, port or scheme; "
            "set it on the provider that requires it, in headers= or prepare_request"
        )


def _find_credential_location(request: ChatRequest) -> str | None:
    """Return a description of the first credential in `request.headers` or `request.extra_body`, or None."""
    for name, value in (request.headers or {}).items():
        if value and find_secret_values([(name, value)]):
            return f"the header {name}"
    for name, value in (request.extra_body or {}).items():
        if find_body_secret_values({name: value}):
            return f"a value in extra_body[{name!r}]"
    return None


def _validate_tier(name: str, providers: Sequence[ChatProvider]) -> tuple[ChatProvider, ...]:
    """Validate the tier `name`, and return `providers` as a tuple without duplicates.

    Raises ConfigError if `name` is not a string, if `providers` is not a non-empty list or tuple of ChatProvider
    instances, or if a provider overrides one of `_BYPASSED_METHOD_NAMES`.
    """
    check_type("the name of a tier", name, str, "a string")
    if (
        not isinstance(providers, list | tuple)
        or not providers
        or not all(isinstance(provider, ChatProvider) for provider in providers)
    ):
        raise ConfigError(f"the tier {name!r} must be a non-empty list of providers, such as [Ollama('qwen3')]")
    for provider in providers:
        _check_method_overrides(provider)
    return tuple(dict.fromkeys(providers))


def _check_method_overrides(provider: ChatProvider) -> None:
    """Raise ConfigError if `provider` overrides one of `_BYPASSED_METHOD_NAMES`.

    A router bypasses these methods, because it runs attempts directly.
    """
    for method_name in _BYPASSED_METHOD_NAMES:
        if is_method_overridden(provider, ChatProvider, method_name):
            raise ConfigError(
                f"{type(provider).__name__} overrides {method_name}, which a Router does not call; "
                "modify the request in prepare_request instead, and receive results with observers="
            )


def _build_labels(providers: list[ChatProvider]) -> dict[ChatProvider, str]:
    """Return a dict that maps each of `providers` to a unique label.

    The label is the provider's `name`, or "name/model" if several providers have that name. A repeated label has the
    suffix "#2", "#3" and so on.
    """
    name_counts = Counter(provider.name for provider in providers)
    label_counts: Counter[str] = Counter()
    labels = {}
    for provider in providers:
        label = provider.name if name_counts[provider.name] == 1 else f"{provider.name}/{provider.model}"
        label_counts[label] += 1
        labels[provider] = label if label_counts[label] == 1 else f"{label}#{label_counts[label]}"
    return labels


def _create_breakers(providers: list[ChatProvider], policy: BreakerPolicy) -> dict[ChatProvider, Breaker]:
    return {provider: Breaker(policy) for provider in providers}
