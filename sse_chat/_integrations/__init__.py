"""Integrations with web frameworks, WSGI servers, ORMs and vcrpy, which implement hooks that the core defines."""

from . import frameworks, orm_records, vcrpy, wsgi_servers


def register_integrations() -> None:
    """Call `register_hooks` of each integration module. No third-party package is imported, and no thread starts."""
    for integration in (frameworks, orm_records, vcrpy, wsgi_servers):
        integration.register_hooks()
