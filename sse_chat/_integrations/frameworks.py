"""The Flask, Django and Flask-SQLAlchemy implementations of the hooks in `_concurrency.app_scope`.

A module in `sys.modules` may be partially initialized, so the hooks also test for an attribute that it defines.
"""

import sys
from functools import partial

from .._concurrency import app_scope
from . import django_database, django_request, flask_context, sqlalchemy_sessions
from .wsgi_servers import get_uwsgi_module


def register_hooks() -> None:
    """Add each framework's hooks to the tables in `app_scope`, each paired with the name of its required module."""
    app_scope.install_listener_hooks.append(("flask", _install_flask_listeners))
    app_scope.snapshot_request_hooks.append(("flask", flask_context.snapshot_request))
    app_scope.open_context_hooks.append(("flask", _open_flask_context))

    app_scope.install_listener_hooks.append(("django.conf", _install_django_listeners))
    app_scope.snapshot_request_hooks.append(("django.conf", _snapshot_django_request))
    app_scope.release_connection_hooks.append(("django.db", _release_django_connections))
    app_scope.close_connection_hooks.append(("django.db", django_database.close_all_connections))

    app_scope.install_listener_hooks.append(("flask_sqlalchemy", _install_sqlalchemy_listeners))
    app_scope.release_connection_hooks.append(("flask_sqlalchemy", _release_sqlalchemy_connections))


def _install_flask_listeners() -> None:
    if get_uwsgi_module() and hasattr(sys.modules.get("flask"), "request_started"):
        flask_context.install_listeners()


def _open_flask_context() -> app_scope.Teardown | None:
    context = flask_context.push_app_context()
    if context is None:
        return None
    return partial(flask_context.pop_app_context, context)


def _is_django_loaded() -> bool:
    return hasattr(sys.modules.get("django.conf"), "settings")


def _install_django_listeners() -> None:
    if _is_django_loaded():
        django_request.install_listeners()
        django_database.install_listeners()


def _snapshot_django_request() -> object | None:
    return django_request.snapshot_request() if _is_django_loaded() else None


def _release_django_connections() -> None:
    if _is_django_loaded():
        django_database.install_listeners()
        django_database.release_idle_connections()


def _is_flask_sqlalchemy_loaded() -> bool:
    return hasattr(sys.modules.get("flask_sqlalchemy"), "SQLAlchemy")


def _install_sqlalchemy_listeners() -> None:
    if _is_flask_sqlalchemy_loaded():
        sqlalchemy_sessions.install_listeners()


def _release_sqlalchemy_connections() -> None:
    if _is_flask_sqlalchemy_loaded():
        sqlalchemy_sessions.install_listeners()
        if extension := flask_context.get_extension("sqlalchemy"):
            sqlalchemy_sessions.release_idle_connections(extension.session)
