"""Selection of the proxy and the CA certificates. The environment is read once, when a provider is constructed."""

import ipaddress
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal
from urllib.parse import urlsplit
lazy import socket
lazy import ssl

lazy from requests import utils

from .._concurrency.import_guard import guard_import
from .._types.exceptions import ConfigError
from .._types.validation import check_type

type Verify = bool | str | os.PathLike[str] | ssl.SSLContext
"""The type of a provider's `verify` argument."""
type CaBundle = str | Literal[True] | ssl.SSLContext | None
"""A CA file or directory, True for certifi's file, the application's own context, or None for no verification."""

_CA_BUNDLE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR")


class NetworkSettings:
    """The proxy and the CA certificates for `url`, selected by a provider's `verify` and `proxies` arguments.

    Raises ConfigError if `verify`, `proxies` or an environment variable that replaces them is invalid.
    """

    __slots__ = ("ca_bundle", "display_address", "host_and_port", "proxy_password", "proxy_url", "url", "uses_tls")

    def __init__(self, url: str, verify: Verify, proxies: Mapping[str, str] | str | None) -> None:
        self.url = url
        self.proxy_url = resolve_proxy(url, proxies)
        self.host_and_port = _format_host_and_port(url)
        """The server, as "host:port"."""
        self.display_address = self.host_and_port
        """The server and the proxy, without credentials, for error messages."""
        if self.proxy_url:
            self.display_address += f" through the proxy {_format_host_and_port(self.proxy_url)}"
        proxy_parts = urlsplit(self.proxy_url or "")
        self.proxy_password = proxy_parts.password or ""
        self.uses_tls = "https" in (urlsplit(url).scheme, proxy_parts.scheme)
        self.ca_bundle = resolve_ca_bundle(verify) if self.uses_tls or verify is not True else None


def get_default_port(scheme: str) -> int:
    return 443 if scheme == "https" else 80


def _format_host_and_port(url: str) -> str:
    """Return "host:port" for `url`, without any user name or password."""
    parts = urlsplit(url)
    authority = parts.netloc.rpartition("@")[2]
    return authority if parts.port else f"{authority}:{get_default_port(parts.scheme)}"


def resolve_proxy(url: str, proxies: Mapping[str, str] | str | None) -> str | None:
    """Return the URL of the proxy to use for `url`, or None for a direct connection.

    If `proxies` is None, the proxy comes from the environment, except for a loopback host. Any other value replaces
    the environment's settings, so `{}` means no proxy.

    Raises:
        ConfigError: `proxies` has the wrong type, or the selected proxy is not a valid HTTP or HTTPS URL.
    """
    if proxies is None:
        proxies = _read_environment_proxies(url)
    check_type("proxies", proxies, (Mapping, str), "a URL, or a dict such as {'https': 'http://proxy:3128'}")
    if not proxies:
        return None
    with guard_import():
        proxy_url = proxies if isinstance(proxies, str) else utils.select_proxy(url, dict(proxies))
    if not proxy_url:
        return None
    proxy_url = proxy_url.strip()
    if "://" not in proxy_url:
        proxy_url = f"http://{proxy_url}"
    with suppress(ValueError):
        parts = urlsplit(proxy_url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return proxy_url
    raise ConfigError(
        "The proxy URL must have the form http://host:port (SOCKS is not supported); "
        "check proxies= and HTTP_PROXY, HTTPS_PROXY and ALL_PROXY, or pass proxies={} for no proxy"
    )


def _read_environment_proxies(url: str) -> dict[str, str]:
    """Return the environment's proxies for `url`. requests is imported only if a proxy may be configured."""
    has_system_settings = sys.platform in ("darwin", "win32")
    has_proxy_variable = any(name.endswith("_proxy") and name != "no_proxy" for name in map(str.lower, os.environ))
    if not (has_system_settings or has_proxy_variable) or _is_loopback_host(urlsplit(url).hostname or ""):
        return {}
    with guard_import():
        return utils.get_environ_proxies(url)


def _is_loopback_host(host: str) -> bool:
    """Return whether `host` is `localhost`, a subdomain of it, a loopback address or an unspecified address."""
    with guard_import(), suppress(OSError):
        host = socket.inet_ntoa(socket.inet_aton(host))  # expands short IPv4 forms, such as 127.1
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def resolve_ca_bundle(verify: Verify) -> CaBundle:
    """Return the `CaBundle` that `verify` selects.

    Raises ConfigError if `verify` has an unsupported type, or if the selected path does not exist.
    """
    if verify is False:
        return None
    if verify is True:
        setting_name = next(filter(os.environ.get, _CA_BUNDLE_VARIABLES), None)
        if setting_name is None:
            return True
        path = os.environ[setting_name]
    elif isinstance(verify, str | os.PathLike):
        setting_name = "verify"
        path = os.path.expanduser(verify)
    else:
        check_type("verify", verify, ssl.SSLContext, "True, a CA path or an SSLContext")
        return verify
    if setting_name != "SSL_CERT_DIR":  # which may be a list of directories
        check_ca_path(setting_name, path)
    return path


def check_ca_path(setting_name: str, path: str) -> None:
    """Raise a ConfigError that names `setting_name` if `path` does not exist."""
    if not os.path.exists(path):
        raise ConfigError(f"{setting_name} is {path!r}, which does not exist; set it to a CA file or directory")
