"""The deferred import of `Transport`. With requests, urllib3 and ssl, it takes as long as the rest of the package."""

from functools import cache

from .._concurrency.import_guard import guard_import
lazy from .transport import Transport


@cache
def load_transport_class() -> type[Transport]:
    """Return `Transport`. The first call in a process blocks while it imports the HTTP libraries.

    Raises BusyError if no file descriptor is free for the import.
    """
    with guard_import():
        import ssl  # noqa: F401  # first, because http.client would suppress its ImportError and disable HTTPS

        return Transport
