"""The creation and caching of TLS contexts."""

import functools
import os
import ssl
import threading

from requests.utils import DEFAULT_CA_BUNDLE_PATH

from .._concurrency.descriptors import is_descriptor_shortage
from .._concurrency.per_process import PerProcess
from .._types.exceptions import BusyError, ConfigError
from .network_settings import CaBundle, check_ca_path
from .tls_transport import wrap_socket

# Serializes loading, so that concurrent calls load the certificates only once.
_certificate_load_lock = PerProcess(lambda: threading.Lock())


def create_tls_context(ca_bundle: CaBundle, *, uses_tls_transport: bool) -> ssl.SSLContext:
    """Return a client TLS context that trusts `ca_bundle`.

    Contexts are cached and shared between providers, because loading certificates takes tens of milliseconds.
    If `uses_tls_transport` is true, the context's connections are `TlsTransport` objects. A context that the
    application passed as `ca_bundle` is returned unmodified.

    Raises:
        ConfigError: The certificates at `ca_bundle` cannot be loaded.
        BusyError: No file descriptor is free.
    """
    if isinstance(ca_bundle, ssl.SSLContext):
        return ca_bundle
    if ca_bundle is True:
        ca_bundle = DEFAULT_CA_BUNDLE_PATH
        check_ca_path("certifi's CA bundle", ca_bundle)
    with _certificate_load_lock.get():
        try:
            file_mtime_ns = os.stat(ca_bundle).st_mtime_ns if ca_bundle and os.path.isfile(ca_bundle) else None
            return _load_tls_context(ca_bundle, file_mtime_ns, ssl.SSLContext, uses_tls_transport)
        except OSError as error:
            if is_descriptor_shortage(error):
                raise BusyError(f"No file descriptor is free to load CA certificates ({error.strerror})") from None
            raise ConfigError(f"Cannot load CA certificates from {ca_bundle!r}: {error}") from None


@functools.lru_cache(maxsize=16)
def _load_tls_context(
    path: str | None, file_mtime_ns: int | None, context_class: type[ssl.SSLContext], uses_tls_transport: bool
) -> ssl.SSLContext:
    """Return a `context_class` instance that trusts the CA file or directory at `path`.

    `path` is a directory if `file_mtime_ns` is None. If `path` is None, certificate verification is disabled.
    `uses_tls_transport` selects `TlsTransport` instead of `ssl.SSLSocket`.

    The cache key includes `file_mtime_ns`, so that a modified file is reloaded, and `context_class`, because gevent
    replaces `ssl.SSLContext`.
    """
    context = context_class(ssl.PROTOCOL_TLS_CLIENT)
    if path is None:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif file_mtime_ns is None:
        context.load_verify_locations(capath=path)
    else:
        context.load_verify_locations(cafile=path)
    if uses_tls_transport:
        context.wrap_socket = functools.partial(wrap_socket, context)  # type: ignore[method-assign,assignment]
    return context
