"""The details of a failure that the page of `sse-chat serve` displays below its general message.

The user of that page owns the API key, so the details include the vendor's error text.
"""

from .._types.exceptions import AuthenticationError, BadRequestError, ChatError, NetworkError, ProtocolError, QuotaError
from ..conversations._run_report import list_provider_errors

_MAX_DETAIL_CHARACTERS = 500
_NEXT_STEPS_BY_ERROR_CLASS: dict[type, str] = {
    AuthenticationError: "Check the key, and start the server again.",
    QuotaError: "Add credit to the account.",
    BadRequestError: "Check the model's name and the server's options.",
    NetworkError: "Check that the model is running at that address.",
    ProtocolError: "Check the server's --base-url.",
}


def describe_error(error: ChatError) -> str:
    """Return the operator's next step for `error`, if there is one, and then one line for each failed provider."""
    next_step = None if error.partial.content else _NEXT_STEPS_BY_ERROR_CLASS.get(type(error))
    lines = [next_step] if next_step else []
    for provider_error in list_provider_errors(error):
        prefix = f"{provider_error.provider}: "
        error_text = str(provider_error).removeprefix(prefix)  # some messages already start with the provider's name
        lines.append(prefix + error_text[:_MAX_DETAIL_CHARACTERS])
    return "\n".join(lines)
