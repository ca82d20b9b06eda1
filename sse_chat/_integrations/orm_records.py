"""Conversion of Django, SQLAlchemy and sqlite3 objects in tool results. None of these libraries is imported."""

import re
import sys
from collections.abc import Iterator
from typing import Any

from .._types.output import Json
from .._workflows.optional_types import is_named_instance
from .._workflows.tool_results import register_value_converter

_QUERY_RESULT_CLASS_NAMES = (
    "django.db.models.query.QuerySet",
    "django.db.models.query.RawQuerySet",
    "sqlalchemy.engine.Result",
    "sqlalchemy.engine.ScalarResult",
    "sqlalchemy.engine.MappingResult",
    "sqlalchemy.orm.Query",
)
_CREDENTIAL_COLUMN_PATTERN = re.compile(
    r"passw(or)?d|secret|(^|_)(token|(api|private|session)_?key)(_hash|_digest)?$", re.IGNORECASE
)


def register_hooks() -> None:
    """Register the converter for ORM objects in tool results."""
    register_value_converter(_convert_orm_value)


def _convert_orm_value(value: Any) -> Json | list[Any] | str | Iterator[Any] | None:
    """Return the data in `value` if it is a model instance, row, file field, lazy string or query result; else None."""
    if is_named_instance(value, "django.db.models.Model"):
        return _redact_credentials(_read_django_columns(value))
    if hasattr(type(value), "__mapper__") and "sqlalchemy" in sys.modules:
        return _redact_credentials(_read_sqlalchemy_columns(value))
    # A join can repeat a column name. Such a row becomes a list, because a dict would lose a column.
    if is_named_instance(value, "sqlalchemy.engine.Row"):
        columns = value._asdict()
        return columns if len(columns) == len(value) else list(value)
    if is_named_instance(value, "sqlite3.Row"):
        has_unique_names = len(set(value.keys())) == len(value)
        return dict(value) if has_unique_names else list(value)
    if is_named_instance(value, "django.db.models.fields.files.FieldFile", "django.utils.functional.Promise"):
        return str(value)
    if is_named_instance(value, *_QUERY_RESULT_CLASS_NAMES):
        rows: Iterator[Any] = iter(value)
        return rows
    return None


def _read_django_columns(instance: object) -> Json:
    """Return the loaded columns and the query annotations of the Django model `instance`, without running a query."""
    instance = vars(instance).get("_wrapped", instance)  # `request.user` is a lazy proxy
    return {name: value for name, value in vars(instance).items() if not name.startswith("_")}


def _read_sqlalchemy_columns(instance: object) -> Json:
    """Return the loaded columns of the SQLAlchemy model `instance`, and reload those that a commit expired.

    Deferred columns and relationships are not loaded.
    """
    state = sys.modules["sqlalchemy"].inspect(instance)
    return {
        column.key: getattr(instance, column.key)
        for column in state.mapper.column_attrs
        if column.key in state.dict or (column.key in state.expired_attributes and not column.deferred)
    }


def _redact_credentials(columns: Json) -> Json:
    """Return a copy of `columns` in which each name that matches `_CREDENTIAL_COLUMN_PATTERN` maps to "[redacted]".

    A model instance has columns that the application did not select explicitly, and a tool result is sent to the
    vendor and to the browser.
    """
    return {name: "[redacted]" if _CREDENTIAL_COLUMN_PATTERN.search(name) else value for name, value in columns.items()}
