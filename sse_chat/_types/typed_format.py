"""Conversion of Python types to JSON schemas, and validation of responses against those types.

pydantic is an optional dependency, and is imported on first use.
"""

import functools
import re
from typing import TYPE_CHECKING, Any

from .exceptions import CallbackError, ConfigError, MalformedError, ModerationError, TruncatedError
from .messages import copy_json
from .output import Json
from .results import ChatResult, strip_code_fence

if TYPE_CHECKING:
    from pydantic import TypeAdapter, ValidationError

_MAX_REPORTED_ERRORS = 10
_MAX_SCHEMA_NAME_LENGTH = 64


def require_pydantic(feature: str) -> None:
    """Raise ConfigError if pydantic is not installed. The message states that `feature` requires pydantic."""
    try:
        import pydantic  # noqa: F401
    except ImportError:
        raise ConfigError(f"{feature} requires pydantic: install the extra sse-chat[pydantic]") from None


def build_adapter_and_schema(python_type: Any, name: str) -> tuple[TypeAdapter[Any], Json]:
    """Return a pydantic TypeAdapter and the JSON schema for `python_type`.

    Raises ConfigError if `python_type` has no JSON schema. `name` identifies the type in the error message.
    """
    from pydantic import TypeAdapter

    try:
        adapter = TypeAdapter(python_type)
        schema = adapter.json_schema()
    except (TypeError, RuntimeError, NameError) as error:
        raise ConfigError(f"{name} can't be described by a JSON schema: {str(error).splitlines()[0]}") from None
    return adapter, inline_root_reference(schema)


def inline_root_reference(schema: Json) -> Json:
    """Return `schema` with a top-level `$ref` into `$defs` replaced by its target.

    The root of the schema of a recursive type is only a reference, but vendors require an object schema there.
    """
    definition_name = str(schema.get("$ref")).removeprefix("#/$defs/")
    definitions = schema.get("$defs")
    target = definitions.get(definition_name) if isinstance(definitions, dict) else None
    if not isinstance(target, dict):
        return schema
    return {key: value for key, value in schema.items() if key != "$ref"} | target


def describe_validation_errors(error: ValidationError) -> str:
    """Format at most `_MAX_REPORTED_ERRORS` (10) errors from `error` as `path: message` pairs.

    The returned string is sent to the model in a correction request.
    """
    descriptions = []
    for details in error.errors(include_url=False, include_input=False)[:_MAX_REPORTED_ERRORS]:
        path = ".".join(map(str, details["loc"]))
        descriptions.append(f"{path:.100}: {details['msg']:.200}".removeprefix(": "))
    return "; ".join(descriptions)


class TypedFormat(dict[str, Any]):
    """A `json_schema` response format dict, with the TypeAdapter of its source class in `adapter`."""

    def __init__(self, response_format: Json, adapter: TypeAdapter[Any]) -> None:
        super().__init__(response_format)
        self.adapter = adapter

    @classmethod
    def create_format(cls, response_type: type) -> TypedFormat:
        """Build the response format for `response_type`, which is a Pydantic model, a dataclass or a TypedDict."""
        require_pydantic("a class as response_format")
        adapter, schema = _get_adapter_and_object_schema(response_type)
        schema_name = re.sub("[^A-Za-z0-9_-]", "_", getattr(response_type, "__name__", "response"))
        definition = {"name": schema_name[:_MAX_SCHEMA_NAME_LENGTH], "schema": copy_json("the schema", schema)}
        return cls({"type": "json_schema", "json_schema": definition}, adapter)

    def validate_result(self, result: ChatResult) -> Any:
        """Validate `result.last_text` with `adapter`, and return the resulting instance.

        An unknown or missing `result.finish_reason` does not prevent validation.

        Raises:
            TruncatedError: The response reached the token limit, or the vendor paused it.
            ModerationError: The model or the vendor refused the request.
            MalformedError: The text is not valid for the class.
            CallbackError: A validator of the class raised an exception other than a validation error.
        """
        from pydantic import ValidationError

        error: MalformedError | TruncatedError
        try:
            if not result.is_whole:
                result.json()  # raises the exception that corresponds to the finish reason
            return self.adapter.validate_json(strip_code_fence(result.last_text))
        except (TruncatedError, MalformedError) as json_error:
            error = json_error
        except ValidationError as validation_error:
            # This message is also sent to the model, in a request for a corrected response.
            details = describe_validation_errors(validation_error)
            error = MalformedError(f"the reply doesn't fit {self['json_schema']['name']}: {details}")
        except ModerationError:
            raise
        except Exception as cause:
            raise CallbackError(f"a validator of the response_format raised {type(cause).__name__}") from cause
        error.is_format_violation = True
        raise error


@functools.lru_cache(maxsize=256)
def _get_adapter_and_object_schema(response_type: type) -> tuple[TypeAdapter[Any], Json]:
    adapter, schema = build_adapter_and_schema(response_type, f"response_format={response_type!r}")
    if schema.get("type") != "object":
        expected_types = "a Pydantic model, a dataclass or a TypedDict"
        raise ConfigError(f"response_format must be {expected_types}, not {response_type!r}")
    return adapter, schema
