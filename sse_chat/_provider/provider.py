"""`ChatProvider`, the abstract base class with the template methods and the hooks that vendor classes override."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from inspect import isabstract
from typing import ClassVar, TypedDict, Unpack
from urllib.parse import SplitResult, parse_qsl

from .._client.client import ChatClient
from .._concurrency.cancellation import CancellationToken, Deadline, build_deadline
from .._concurrency.per_process import PerProcess
from .._executor.callback import StreamCallback, coerce_callback
from .._framing.event_stream import ServerSentEvent
from .._framing.framings import Framing
from .._framing.json_framing import JsonFraming
from .._http.network_settings import NetworkSettings, Verify
from .._http.request import HttpRequest, encode_url
from .._http.transport_loader import load_transport_class
from .._limits.limiter import ConcurrencyLimit, Limiter
from .._limits.rate_limit import BaseRateLimit
from .._protocols.decoder import Decoder
from .._protocols.format_with_tools import check_unenforced_format, has_format_conflict, separate_format_from_tools
from .._protocols.history_normalization import HistoryRules, normalize_history
from .._protocols.history_trimming import trim_history
from .._protocols.message_helpers import hash_state_scope
from .._types.exceptions import APIError, ClosedError, ConfigError, MalformedError
from .._types.headers import normalize_request_headers
from .._types.output import Json
from .._types.request import ChatRequest, copy_request
from .._types.results import ChatResult
from .._types.secrets import Redactor, find_secret_values
from .._types.settings import RetryPolicy, Timeouts
from .._types.validation import check_type, describe_unknown_name, is_method_overridden
from .call_modules import load_call_modules
from .credential_lookup import CredentialLookups
from .endpoint import Endpoint, build_api_key_getter, check_same_origin, parse_base_url, parse_origin
from .extra_body import apply_extra_body
lazy from .._client.attempt import AttemptContext, AttemptOutcome, BuiltRequest, Recovery
lazy from .._client.candidate import Candidate
lazy from .._client.response_reader import ResponseReader
lazy from .._executor.executor import StreamAsyncExecutor
lazy from .._executor.handle import CancellationHandle
lazy from .._protocols.error_classification import VendorError, classify_vendor_error
lazy from .._protocols.overlap_trimmer import Prefill
lazy from .._types.call_record import Observer
lazy from .attempt_result import AttemptResultBuilder
lazy from .recovery import RequestHooks, apply_recovery_strategies, build_continuation, encode_body
lazy from .sibling_request import build_sibling_request, fetch_json
lazy from .tool_attachments import list_tool_attachments, omit_attachments, select_unsupported_attachments

BOOLEAN_ARGUMENTS = ("think_tags", "skip_malformed", "accept_bare_eof")


class ProviderArguments(TypedDict, total=False):
    """The keyword arguments that every provider's constructor accepts. All are optional.

    Attributes:
        api_key: The API key, or a function that returns it. A function is called for each attempt, on a separate
            thread. Defaults to the value of the environment variable that the class's `api_key_env` names.
        base_url: The base URL of the API, with or without a trailing slash or the endpoint's path. Defaults to the
            class's `default_base_url`.
        name: The name that identifies this provider in results, errors and routers. Defaults to the vendor's name.
        executor: The executor that runs this provider's streams. Defaults to an executor shared by the process.
        timeouts: The timeouts of calls that do not pass their own. Defaults to `Timeouts()`.
        retry: The retry policy. Defaults to `RetryPolicy()`.
        max_concurrency: The maximum number of concurrent requests, or a `ConcurrencyLimit` that several providers
            share. Defaults to no limit.
        rate_limit: A limit on requests and tokens per period, such as a `RateLimit`. Defaults to none.
        headers: HTTP headers to add to each request. They replace the library's headers of the same name,
            case-insensitively. A value of None removes a header.
        verify: How to verify TLS certificates: True, False, the path of a CA file or directory, or an
            `ssl.SSLContext`. Defaults to True, which uses the path in `REQUESTS_CA_BUNDLE`, `CURL_CA_BUNDLE`,
            `SSL_CERT_FILE` or `SSL_CERT_DIR`, or else certifi's bundle.
        proxies: The URL of an HTTP or HTTPS proxy, a requests-style dict of URLs, or `{}` for no proxy. Defaults to
            the proxy environment variables, which are read once and are not applied to loopback addresses.
        observers: Functions that each receive a `CallRecord` when a call ends.
        think_tags: Whether to treat a leading `<think>`, `<thinking>` or `<thought>` block in the content as
            reasoning. Defaults to the class's `think_tags`.
        skip_malformed: Whether to drop payloads that cannot be parsed, instead of ending the call with
            `MalformedError`. Defaults to False.
        accept_bare_eof: Whether a response that ends cleanly after some output succeeds even without a finish reason
            or an end marker, instead of ending the call with `TruncatedError`. Defaults to False.
    """

    api_key: str | Callable[[], str] | None
    base_url: str | None
    name: str | None
    executor: "StreamAsyncExecutor | None"  # noqa: UP037  # quoted, because TypedDict would resolve the lazy import
    timeouts: Timeouts | None
    retry: RetryPolicy | None
    max_concurrency: int | ConcurrencyLimit | None
    rate_limit: BaseRateLimit | None
    headers: Mapping[str, str | None] | None
    verify: Verify
    proxies: Mapping[str, str] | str | None
    observers: "Iterable[Observer]"  # noqa: UP037
    think_tags: bool
    skip_malformed: bool
    accept_bare_eof: bool


class ChatProvider(ChatClient):
    """The abstract base class of clients for one model at one vendor.

    Applications instantiate a subclass from `sse_chat.providers`, and call `chat`, `stream`, `stream_chat` or `map`.
    The constructor opens no connection. An instance is thread-safe.

    To support a new protocol, define a subclass with `path`, `decoder` and `build_request_body`, and override other
    hooks as needed. The base class provides retries, timeouts, cancellation and limits. Many threads call the hooks
    concurrently, so store per-call state in local variables. For a server that implements OpenAI's Chat Completions
    API, subclass `OpenAIStyleProvider` instead. See docs/writing-a-provider.md.

    Args:
        model: The name of the model, as the vendor's API expects it.
        **arguments: The options that `ProviderArguments` describes.

    Attributes:
        model: The name of the model, without surrounding whitespace.
        vendor: The `name` of the class, or else the class name in lowercase. The `name` argument does not change it.
        timeouts: The timeouts of calls that do not pass their own.
        retry: The retry policy.
        skip_malformed: Whether payloads that cannot be parsed are dropped.
        accept_bare_eof: Whether a response can succeed without a finish reason or an end marker.

    Raises:
        ConfigError: An argument is unknown or invalid, a required API key or `base_url` is missing, or the subclass
            lacks a valid `path`, `decoder` or `framing`.
    """

    name: str = ""
    """On the class, the vendor name that `create` accepts. On an instance, the `name` argument, or else `vendor`."""
    think_tags: bool = False
    """The default of the `think_tags` argument. Set it if the vendor's models may write reasoning into the content."""
    aliases: ClassVar[tuple[str, ...]] = ()
    """Additional vendor names that `create` accepts."""
    default_base_url: ClassVar[str | None] = None
    """The default of the `base_url` argument. If it is None, the argument is required."""
    api_key_env: ClassVar[str | tuple[str, ...] | None] = None
    """The environment variable to read if `api_key` is not passed, or several variables to try in order."""
    requires_api_key: ClassVar[bool] = True
    """Whether the constructor raises `ConfigError` if it finds no API key. Defaults to True."""
    path: ClassVar[str]
    """The chat endpoint's path, which is appended to the base URL. Required unless `endpoint_url` is overridden."""
    bare_host_path: ClassVar[str] = ""
    """The base path to use if `base_url` has no path, such as "/v1"."""
    request_id_headers: ClassVar[tuple[str, ...]] = ("x-request-id", "request-id")
    """The response headers that may contain the request ID. The first one that is present is used.

    Defaults to "x-request-id" and "request-id".
    """
    error_codes: ClassVar[Mapping[str, type[APIError]]] = {}
    """The error class for each vendor error code or type, in lowercase, that the common rules would misclassify."""
    history_rules: ClassVar[HistoryRules] = HistoryRules()
    """The vendor's constraints on the message history. `ChatRequest.messages` is normalized to satisfy them."""
    framing: ClassVar[type[Framing]] = JsonFraming
    """The class that splits a streaming response into payloads.

    Defaults to `JsonFraming`, which is also used for every non-streaming response.
    """
    decoder: ClassVar[type[Decoder]]
    """The class that decodes the payloads of a response. Required."""
    prefill: ClassVar[Prefill] = "exact"
    """How the vendor continues the assistant message in the body that `as_prefill` returns.

    With "exact" (the default), the response continues the unmodified text. With "echoed", the response first repeats
    the text. With "trimmed", `as_prefill` removes the text's trailing whitespace.
    """
    supports_format_with_tools: bool = False
    """Whether the model can call tools while the vendor enforces a JSON `response_format`. Defaults to False."""
    _model_accepts_prefill = True  # set to False on the instance once the vendor rejects a prefill for its model

    def __init__(self, model: str, **arguments: Unpack[ProviderArguments]) -> None:
        self._check_class_attributes()
        _check_argument_names(arguments)
        super().__init__(arguments.get("executor"), arguments.get("observers") or ())
        if not isinstance(model, str) or not model.strip():
            raise ConfigError("model must be a non-empty string, such as 'qwen-plus'")
        self.model = model.strip()
        self.vendor = type(self).name or type(self).__name__.lower()
        self.name = arguments.get("name") or self.vendor
        self.timeouts = arguments.get("timeouts") or Timeouts()
        self.retry = arguments.get("retry") or RetryPolicy()
        check_type("name", self.name, str, "a string")
        check_type("timeouts", self.timeouts, Timeouts, "a Timeouts, such as Timeouts(total=60)")
        check_type("retry", self.retry, RetryPolicy, "a RetryPolicy, such as RetryPolicy(attempts=1)")
        self.think_tags = arguments.get("think_tags", self.think_tags)
        self.skip_malformed = arguments.get("skip_malformed", False)
        self.accept_bare_eof = arguments.get("accept_bare_eof", False)
        for argument_name in BOOLEAN_ARGUMENTS:
            check_type(argument_name, getattr(self, argument_name), bool, "True or False")
        self.limiter = Limiter(arguments.get("max_concurrency"), arguments.get("rate_limit"))
        self._configure_endpoint(arguments)

    def _configure_endpoint(self, arguments: ProviderArguments) -> None:
        """Create `_transport` and `_endpoint` from the URL, TLS, proxy, header and API key settings in `arguments`.

        Raises ConfigError if one of these settings is invalid, or if a required `base_url` or API key is missing.
        """
        base_url = arguments.get("base_url")
        if base_url is None:
            base_url = self._get_default_base_url()
        url_parts = self.endpoint_url(parse_base_url(base_url))
        url = encode_url(url_parts.geturl())
        network_settings = NetworkSettings(url, arguments.get("verify", True), arguments.get("proxies"))
        self._network_settings = network_settings
        self._transport = PerProcess(lambda: load_transport_class()(network_settings))
        api_key = arguments.get("api_key")
        self._endpoint = Endpoint(
            url=url,
            stream_url=encode_url(self.stream_url(url_parts).geturl()),
            get_api_key=build_api_key_getter(api_key, self.api_key_env, self.name, is_required=self.requires_api_key),
            provider_headers=normalize_request_headers(arguments.get("headers") or {}),
            extra_secrets=[network_settings.proxy_password, *find_secret_values(parse_qsl(url_parts.query))],
        )
        self._has_api_key_function = callable(api_key)
        self._credential_lookups = CredentialLookups()
        self.server_origin = parse_origin(url)
        check_same_origin("stream_url", self._endpoint.stream_url, self.server_origin)

    # Template methods

    def do_chat(self, request: ChatRequest) -> ChatResult:
        """Build the body for `request`, and run the call with retries on the current thread. Blocks until it ends.

        `chat` calls this method. A `Router` rejects a provider that overrides it; override `prepare_request` instead.

        Args:
            request: The prompt and the options of the call.

        Returns:
            The result of the call.

        Raises:
            ChatError: The request is invalid (`ConfigError`), or the call failed or was cancelled.
        """
        # 1. Prepare: trim the history, run `prepare_request`, normalize the history, and encode the body.
        request, dropped_history = trim_history(request)
        candidates = self._build_direct_route(request, stream=False)
        call = self._create_model_call(candidates, request, dropped_history, callback=None)
        # 2. Retry: call `run_attempt` until an attempt succeeds or the retry policy is exhausted.
        error = call.execute_in_current_thread()
        # 3. Finish: release the limits, notify the observers, and return the result or raise the error.
        return call.finish_in_current_thread(error)

    def do_stream_chat(self, request: ChatRequest, callback: StreamCallback) -> CancellationHandle:
        """Build the body for `request` on the current thread, and submit a call that streams to `callback`.

        The call runs on the executor, and this method does not wait for it.

        `stream` and `stream_chat` call this method. A `Router` rejects a provider that overrides it; override
        `prepare_request` instead.

        Args:
            request: The prompt and the options of the call.
            callback: The consumer of the stream. Exactly one of its terminal callbacks runs, unless this method raises.

        Returns:
            The handle of the call.

        Raises:
            ConfigError: The request is invalid.
            BusyError: The executor has no capacity for the call.
            ClosedError: The provider has been closed, or its executor has been shut down.
        """
        # 1. Prepare, on the current thread, as in `do_chat`.
        request, dropped_history = trim_history(request)
        candidates = self._build_direct_route(request, stream=True)
        callback = coerce_callback(callback)
        call = self._create_model_call(candidates, request, dropped_history, callback)
        # 2. Submit: a worker of the executor runs the attempts, and then exactly one terminal callback.
        return self._start_call(call, callback)

    def run_attempt(self, context: AttemptContext) -> AttemptOutcome:
        """Send `context.built_request` as one HTTP request, and block until the response has been read.

        The retry loop calls this method for each attempt of a direct or routed call. It is not a hook. The steps are:

            build → sign → send → check the status → read → result

        Args:
            context: The encoded request body, the consumer and the cancellation tokens.

        Returns:
            The response, or the exception together with the output that preceded it.

        Raises:
            ChatError: The HTTP request could not be built or signed, so nothing was sent.
        """
        transport = self._transport.get()  # may import the HTTP libraries, so it precedes the attempt's timeouts
        built = context.built_request
        timeouts = built.request.timeouts or self.timeouts
        total_deadline = build_deadline(context.call_start_time, timeouts.total, "total")
        http_request, redactor = self._build_http_request(context)
        http_request, redactor = self._sign_http_request(
            http_request, redactor, context.cancellation, timeouts, total_deadline
        )
        framing = self.framing if built.is_streaming else JsonFraming
        reader = ResponseReader(context, timeouts, framing, self.decoder, think_tags=self.think_tags)
        result_builder = AttemptResultBuilder(self, built, reader, redactor)
        event_hook = self.read_events if is_method_overridden(self, ChatProvider, "read_events") else None
        error = None
        try:
            with transport.send_request(
                http_request, context.cancellation, reader.record_connection, redactor
            ) as response:
                context.on_response(response.status_code, response.headers)
                result_builder.check_status(response)
                reader.read_response(response, event_hook)
            result = result_builder.validate_response(context.iter_used_call_ids())
            self.check_reply(built.request, result, partial(self._fetch_sibling_json, context))
            if self._is_format_unenforced(built.request):
                check_unenforced_format(result)
        except BaseException as exception:
            error = result_builder.convert_exception(exception)
        if isinstance(error, MalformedError) and error.is_format_violation:
            error.is_format_unenforced = self._is_format_unenforced(built.request) and not error.has_invalid_tool_call
        if self._is_closed:
            self.close_idle_connections()
        return result_builder.build_outcome(error)

    # Methods for the retry loop

    def needs_credential_lookup(self, built: BuiltRequest | None) -> bool:
        """Return whether application code must run to determine the credential of the request `built`. Not a hook.

        Args:
            built: The built request, or None if `prepare_request`, which may add a credential, has not run yet.

        Returns:
            True if `api_key` is a function, or if an overridden `prepare_request` has yet to run.
        """
        if self._has_api_key_function:
            return True
        return built is None and is_method_overridden(self, ChatProvider, "prepare_request")

    def resolve_api_key(
        self, cancellation: CancellationToken, timeouts: Timeouts, total_deadline: Deadline
    ) -> str | None:
        """Call the `api_key` function on a separate thread, and block until it returns. Not a hook.

        Args:
            cancellation: A token that ends the wait when it is triggered.
            timeouts: The call's timeouts. `timeouts.first_token` limits the wait.
            total_deadline: The deadline of the entire call, which also limits the wait.

        Returns:
            The API key, or None if `api_key` is not a function.

        Raises:
            ConfigError: The function raised an exception, or returned an invalid key.
            StreamCancelled: The call was cancelled.
            DeadlineError: A timeout expired.
            BusyError: 256 lookups are still blocked after their calls have ended, or no thread could start.
        """
        if not self._has_api_key_function:
            return None
        return self._credential_lookups.run_lookup(self._endpoint.get_api_key, cancellation, timeouts, total_deadline)

    def prepare_and_build_request(self, request: ChatRequest, stream: bool) -> BuiltRequest:
        """Run `prepare_request` on a copy of `request`, and build and encode the request body. Not a hook.

        Args:
            request: The call's request, which is not modified.
            stream: Whether the call is a streaming call.

        Returns:
            The prepared request and its encoded body.

        Raises:
            ConfigError: The request is invalid, or `prepare_request` did not return a `ChatRequest`.
        """
        # A router passes the same request to several providers, so each provider's hooks get a copy.
        request = self.prepare_request(copy_request(request))
        check_type("the result of prepare_request", request, ChatRequest, "a ChatRequest")
        if is_method_overridden(self, ChatProvider, "prepare_request"):
            request = replace(request)  # validates the hook's result, and makes a copy that is safe to modify
        return self._encode_request(request, stream)

    def build_continuation(self, built: BuiltRequest, previous_result: ChatResult | None) -> BuiltRequest:
        """Build a request that makes the model continue the interrupted response `previous_result`. Not a hook.

        Args:
            built: The request of the previous attempt at this provider, which supplies the prompt and the options.
            previous_result: The response to continue, or None if the consumer has discarded it.

        Returns:
            The continuation, or the original request if `previous_result` is None.
        """
        return build_continuation(self._get_request_hooks(), built, previous_result)

    def find_recovery(self, context: AttemptContext, outcome: AttemptOutcome) -> Recovery | None:
        """Return a Recovery with a modified request to send after a failed attempt, or None. Not a hook.

        Args:
            context: The context of the failed attempt. `context.built_request` is the request to modify.
            outcome: The outcome of that attempt. `outcome.exception` determines the recovery strategy.

        Returns:
            The request for the next attempt, or None if no recovery strategy applies.
        """
        recovery = apply_recovery_strategies(self._get_request_hooks(), context, outcome)
        if recovery and recovery.is_prefill_unsupported:
            self._model_accepts_prefill = False
        return recovery

    # The steps of an attempt

    def _build_direct_route(self, request: ChatRequest, *, stream: bool) -> list[Candidate]:
        """Build `request`, and return a list that contains one Candidate, for this provider.

        The request body asks for a streaming response if `stream` is True.

        `request` is built on the calling thread, so that ConfigError is raised immediately if it is invalid or sets
        `tier` or `prefer`.
        """
        if request.tier is not None or request.prefer is not None:
            raise ConfigError("tier and prefer are options of a Router; omit them when calling a provider directly")
        load_call_modules()
        return [Candidate(self, built_request=self.prepare_and_build_request(request, stream))]

    def _get_request_hooks(self) -> RequestHooks:
        can_repair = is_method_overridden(self, ChatProvider, "repair_request_body")
        can_prefill = self._model_accepts_prefill and is_method_overridden(self, ChatProvider, "as_prefill")
        return RequestHooks(
            encode_request=self._encode_request,
            repair_request_body=self.repair_request_body if can_repair else None,
            as_prefill=self.as_prefill if can_prefill else None,
            prefill=self.prefill,
        )

    def _encode_request(self, request: ChatRequest, stream: bool) -> BuiltRequest:
        """Normalize `request.messages` in place, run the hooks that build the body, and encode the body as JSON.

        The body requests a streaming response if `stream` or `needs_streaming(request)` is True.
        """
        attachments = list_tool_attachments(request.messages)
        normalized_messages = normalize_history(
            request.messages, self.history_rules, self.state_owner, self.state_scope, request.tools
        )
        object.__setattr__(request, "messages", tuple(normalized_messages))
        is_streaming = stream or self.needs_streaming(request)
        try:
            body = self._build_vendor_body(request, is_streaming)
        except ConfigError:
            unsupported_attachments = select_unsupported_attachments(request, attachments, self._build_vendor_body)
            if not unsupported_attachments:
                raise
            request, attachments = omit_attachments(request, attachments, unsupported_attachments)
            body = self._build_vendor_body(request, is_streaming)
        body = self.customize_request_body(body, request) or body
        apply_extra_body(body, request.extra_body or {})
        return BuiltRequest(request, is_streaming, encode_body(body), tool_attachments=attachments)

    def _build_vendor_body(self, request: ChatRequest, stream: bool) -> Json:
        vendor_request = request if self.supports_format_with_tools else separate_format_from_tools(request)
        return self.build_request_body(vendor_request, stream)

    def _build_http_request(self, context: AttemptContext) -> tuple[HttpRequest, Redactor]:
        """Return the unsigned HTTP request for `context.built_request`, and a redactor for its secrets."""
        if self._is_closed:
            raise ClosedError("The provider has been closed")
        built = context.built_request
        if self._has_api_key_function and context.resolved_key:
            api_key = context.resolved_key.key
        else:
            api_key = self._endpoint.get_api_key()
        http_request, redactor = self._endpoint.build_http_request(built, api_key, self.build_headers(api_key))
        if built.prefill:
            http_request = HttpRequest(self.prefill_url(http_request.url), http_request.body, http_request.headers)
            check_same_origin("prefill_url", http_request.url, self.server_origin)
        return http_request, redactor

    def _sign_http_request(
        self,
        http_request: HttpRequest,
        redactor: Redactor,
        cancellation: CancellationToken,
        timeouts: Timeouts,
        total_deadline: Deadline,
    ) -> tuple[HttpRequest, Redactor]:
        """Sign `http_request` with the `sign_request` hook, and return the signed request and a Redactor.

        The Redactor is a copy of `redactor` that also redacts the secrets in the signed headers.

        If `needs_signing()` is False, `http_request` and `redactor` are returned unchanged. `cancellation`,
        `timeouts.first_token` and `total_deadline` limit the wait for `sign_request`.
        """
        if not self.needs_signing():
            return http_request, redactor
        self._credential_lookups.run_lookup(
            partial(self.sign_request, http_request), cancellation, timeouts, total_deadline
        )
        headers = {
            name: value for name, value in normalize_request_headers(http_request.headers).items() if value is not None
        }
        signed_request = HttpRequest(http_request.url, http_request.body, headers, http_request.method)
        return signed_request, redactor.copy_with_secrets(find_secret_values(headers.items()))

    def _fetch_sibling_json(self, context: AttemptContext, relative_path: str) -> Json | None:
        """Send a signed GET request for `relative_path`, and return its JSON object, or None after a transient failure.

        The request uses the headers and the timeouts of `context`. This method is the `fetch` argument of
        `check_reply`.
        """
        chat_request, redactor = self._build_http_request(context)
        timeouts = context.built_request.request.timeouts or self.timeouts
        total_deadline = build_deadline(context.call_start_time, timeouts.total, "total")
        sibling_request = build_sibling_request(chat_request, relative_path)
        sibling_request, redactor = self._sign_http_request(
            sibling_request, redactor, context.call_cancellation, timeouts, total_deadline
        )
        return fetch_json(self._transport.get(), sibling_request, redactor, context.call_cancellation, total_deadline)

    def _is_format_unenforced(self, request: ChatRequest) -> bool:
        """Return whether the model may give a final response to `request` with no enforced `response_format`.

        This is the case if `supports_format_with_tools` is False, and `request` has `tools`, a JSON `response_format`
        and a `tool_choice` of None or "auto".
        """
        return not self.supports_format_with_tools and has_format_conflict(request)

    # Hooks

    def prepare_request(self, request: ChatRequest) -> ChatRequest:
        """Return the request to send in place of `request`, for example with personal data removed from its prompt.

        Runs once for each provider that a call tries, not for each retry. In a direct call it runs on the caller's
        thread, and in a routed call on the thread that runs the attempts.

        Args:
            request: A copy of the call's request. Changes to it do not affect other providers.

        Returns:
            The request to build the body from. The default implementation returns `request`.
        """
        return request

    @abstractmethod
    def build_request_body(self, request: ChatRequest, stream: bool) -> Json:
        """Translate `request` into the JSON body of the vendor's protocol. Subclasses must implement this method.

        Args:
            request: The result of `prepare_request`, with its messages normalized according to `history_rules`.
            stream: Whether the body must request a streaming response.

        Returns:
            The body, as a JSON-serializable dict.
        """

    def customize_request_body(self, body: Json, request: ChatRequest) -> Json | None:
        """Modify or replace `body`, which was built for `request`. `request.extra_body` is applied afterwards.

        Args:
            body: The result of `build_request_body`, which may be modified in place.
            request: The prepared request.

        Returns:
            A replacement body, or None to send `body`. The default implementation returns None.
        """
        return None

    def repair_request_body(self, body: Json, error: APIError) -> Json | None:
        """Return a corrected version of `body`, which the vendor rejected with `error`, or None if no fix is known.

        Runs after an attempt fails with an `APIError` before any output. If the returned body differs from the
        rejected body, it is sent without a backoff, and counts toward `RetryPolicy.attempts`.

        Args:
            body: A copy of the rejected body, which may be modified and returned.
            error: The vendor's error.

        Returns:
            The body for the next attempt, or None to leave the body unchanged. The default implementation returns None.
        """
        return None

    def check_reply(self, request: ChatRequest, result: ChatResult, fetch: Callable[[str], Json | None]) -> None:
        """Validate `result`, the fully received response to `request`. The default implementation does nothing.

        Runs on the thread that runs the attempt, after the deltas have been delivered.

        Args:
            request: The prepared request.
            result: The result of the attempt.
            fetch: A blocking function that sends a GET request to a path relative to the endpoint, as in
                `fetch("version")`. It returns the response's JSON object, `{}` if the body is not a JSON object, or
                None after a transient failure or a timeout of 2 seconds.

        Raises:
            ChatError: An override raises this to fail the attempt.
        """

    def as_prefill(self, body: Json) -> Json | None:
        """Convert `body` into a prefill request, which makes the model continue the last assistant message.

        Runs when `continue_on_cut` resumes an interrupted response, unless the request enables `thinking`. Set
        `prefill` to describe how the vendor continues the message.

        Args:
            body: A copy of a request body whose last message is the interrupted assistant message. The body may be
                modified and returned.

        Returns:
            The body to send, or None to request the continuation with an instruction instead. The default
            implementation returns None.
        """
        return None

    def prefill_url(self, url: str) -> str:
        """Return the URL that replaces `url` for a request whose body is from `as_prefill`.

        Args:
            url: The URL that the request would be sent to without a prefill.

        Returns:
            A URL with the same scheme, host and port. The default implementation returns `url`.
        """
        return url

    def needs_streaming(self, request: ChatRequest) -> bool:
        """Return whether `request` must be sent as a streaming request, even in a non-streaming call (`chat`).

        Args:
            request: The prepared request.

        Returns:
            True to stream the response; `chat` still returns a single result. The default implementation returns False.
        """
        return False

    def endpoint_url(self, base: SplitResult) -> SplitResult:
        """Return the URL of the chat endpoint for the base URL `base`. Runs once, in the constructor.

        Args:
            base: The parsed base URL, without a trailing slash.

        Returns:
            The parsed endpoint URL. The default implementation appends `path` to the path of `base`, or to
            `bare_host_path` if `base` has no path.
        """
        return base._replace(path=(base.path or self.bare_host_path) + self.path)

    def stream_url(self, endpoint: SplitResult) -> SplitResult:
        """Return the URL for streaming requests, derived from `endpoint`. Runs once, in the constructor.

        Args:
            endpoint: The result of `endpoint_url`.

        Returns:
            A parsed URL with the same scheme, host and port. The default implementation returns `endpoint`.
        """
        return endpoint

    def build_headers(self, api_key: str | None) -> dict[str, str]:
        """Return the vendor's HTTP headers, including authentication with `api_key`.

        Runs for each attempt, on the thread that runs the attempt.

        The `headers` argument of the provider and the `headers` option of the call override these headers.

        Args:
            api_key: The API key for this attempt, or None if the provider has no key.

        Returns:
            The headers. The default implementation returns `Authorization: Bearer <api_key>` if there is a key.
        """
        return {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def sign_request(self, http: HttpRequest) -> None:
        """Sign the request `http` by modifying `http.headers`. The default implementation does nothing.

        Runs for each attempt, after all other hooks that build the request, if `needs_signing` returns True. It runs
        on a separate thread with a copy of the caller's `contextvars`, and may block: a cancellation,
        `Timeouts.first_token` or `Timeouts.total` ends the call's wait for it.

        Args:
            http: The request, with its final `method`, `url` and `body`.
        """

    def needs_signing(self) -> bool:
        """Return whether each attempt must call `sign_request`, which requires a new thread.

        Returns:
            True to sign the request. The default implementation returns whether `sign_request` is overridden.
        """
        return is_method_overridden(self, ChatProvider, "sign_request")

    def classify_error(self, error: VendorError) -> type[APIError]:
        """Return the exception class for the vendor error `error`. The class determines retry and failover behavior.

        Args:
            error: The parsed error response or error frame. It is not redacted, so it may contain an echoed API key.

        Returns:
            `APIError` or a subclass. The default implementation looks up each of `error.labels` in `error_codes`, and
            otherwise applies the rules that are common to all vendors.
        """
        for label in error.labels:
            if label in self.error_codes:
                return self.error_codes[label]
        return classify_vendor_error(error)

    def read_events(self, events: Iterator[ServerSentEvent]) -> Iterable[ServerSentEvent]:
        """Filter, rewrite or reorder `events`, the server-sent events of a response, before they are decoded.

        This hook adds no overhead unless it is overridden. If it is, the response must follow the SSE standard, with
        a blank line after each event. A response that is a single JSON document bypasses the hook.

        Args:
            events: The events of one response. Advancing the iterator blocks until the next event arrives.

        Returns:
            The events to decode, usually from a generator. The default implementation returns `events`.
        """
        return events

    @property
    def state_owner(self) -> str:
        """The identifier that is stored with a message's provider state, such as its reasoning. Defaults to `vendor`.

        Stored state is sent only to a provider with the same `state_owner`.
        """
        return self.vendor

    @property
    def state_scope(self) -> str:
        """The scope in which the signatures in stored provider state are valid. Defaults to a hash of host and port.

        Stored state that names a different scope is not sent.
        """
        return hash_state_scope(*self.server)

    # Connections and configuration

    @property
    def server(self) -> tuple[str, int]:
        """The host and the port of the endpoint. An IPv6 address has no brackets."""
        host, _, port = self._network_settings.host_and_port.rpartition(":")
        return host.strip("[]"), int(port)

    def close_idle_connections(self) -> None:
        """Close the pooled connections that no call is using. The provider remains usable."""
        if transport := self._transport.get_if_created():
            transport.close_idle_connections()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r}, at {self._network_settings.display_address})"

    def _check_class_attributes(self) -> None:
        """Raise ConfigError if the subclass lacks a valid `path`, `decoder` or `framing`."""
        provider_class = type(self)
        class_name = provider_class.__name__
        uses_path = provider_class.endpoint_url is ChatProvider.endpoint_url
        if uses_path and not isinstance(getattr(provider_class, "path", None), str):
            raise ConfigError(f"{class_name} must define `path`, the endpoint's path below base_url, such as '/chat'")
        for attribute_name, base_class in (("decoder", Decoder), ("framing", Framing)):
            component_class = getattr(provider_class, attribute_name, None)
            if not (isinstance(component_class, type) and issubclass(component_class, base_class)):
                raise ConfigError(
                    f"{class_name} must define `{attribute_name}` as a subclass of {base_class.__name__}; "
                    "see sse_chat.protocol"
                )
            if isabstract(component_class):
                missing_methods = ", ".join(sorted(component_class.__abstractmethods__))
                raise ConfigError(
                    f"{component_class.__name__}, the {attribute_name} of {class_name}, "
                    f"must implement these abstract methods: {missing_methods}"
                )

    def _get_default_base_url(self) -> str:
        """Return `default_base_url`, for use if the `base_url` argument is omitted. Raise ConfigError if it is None."""
        if self.default_base_url is None:
            raise ConfigError(f"{self.name} needs base_url, such as base_url='http://localhost:8000/v1'")
        return self.default_base_url


def _check_argument_names(arguments: ProviderArguments) -> None:
    unknown_names = arguments.keys() - ProviderArguments.__optional_keys__
    if unknown_names:
        known_names = list(ProviderArguments.__annotations__)
        raise ConfigError(describe_unknown_name("argument", next(iter(unknown_names)), known_names))
