"""Identification of an attempt's credential, so that the failures and rate limits of one credential affect no other."""

import hashlib
import os
import re
import time

from .._limits.credential_cache import CredentialId
from .._types.request import ChatRequest
from .._types.secrets import find_body_secret_values, find_secret_values

UNRESOLVED_CREDENTIAL_ID: CredentialId = b""
"""The ID of a credential that has not been looked up yet. No adaptive rate limit is ever recorded for this ID."""
_MAX_KEY_AGE_SECONDS = 30.0
"""The key age after which a call that waits for a limit repeats the lookup, because a token may have expired."""
_ACCOUNT_HEADER_PATTERN = re.compile("(organization|project|workspace)(-id)?$", re.IGNORECASE)
_HASH_KEY = os.urandom(16)
_CREDENTIAL_ID_BYTES = 16


class ResolvedKey:
    """The result of one lookup: the key that the `api_key` function returned, or an error for the attempt to raise."""

    __slots__ = ("_expires_at", "error", "key")

    def __init__(self, key: str | None = None, error: Exception | None = None) -> None:
        self.key = key
        self.error = error
        self._expires_at = time.monotonic() + _MAX_KEY_AGE_SECONDS

    @property
    def is_expired(self) -> bool:
        return time.monotonic() > self._expires_at


def compute_credential_id(request: ChatRequest, dynamic_key: str | None = None) -> CredentialId:
    """Return a keyed hash of `dynamic_key` and of the options in `request` that select an account or a model.

    Returns:
        The hash, or None if there is nothing to hash. None denotes the provider's static credential.
    """
    hash_inputs: list[object] = [] if dynamic_key is None else [dynamic_key]
    if request.headers:
        headers = request.headers.items()
        hash_inputs += sorted((name.lower(), value or "") for name, value in headers if _is_account_header(name, value))
    if request.extra_body:
        hash_inputs += find_body_secret_values(request.extra_body)
        if "model" in request.extra_body:  # vendors grant access and set rate limits for each model
            hash_inputs.append(request.extra_body["model"])
    if not hash_inputs:
        return None
    return hashlib.blake2b(ascii(hash_inputs).encode(), key=_HASH_KEY, digest_size=_CREDENTIAL_ID_BYTES).digest()


def _is_account_header(header_name: str, value: str | None) -> bool:
    """Return whether header `header_name` has a secret `value`, or selects an organization, project or workspace."""
    return bool(find_secret_values([(header_name, value or "")]) or _ACCOUNT_HEADER_PATTERN.search(header_name))
