"""Bounded storage for per-credential state."""

from collections import OrderedDict
from collections.abc import Callable

type CredentialId = bytes | None
"""A keyed hash of a credential, or None for the provider's static credential."""

MAX_CREDENTIAL_COUNT = 1024


class CredentialCache[T]:
    """An LRU cache with one value per credential. Not thread-safe: the caller must hold a lock."""

    def __init__(self, create_value: Callable[[], T]) -> None:
        self._create_value = create_value
        self._values: OrderedDict[CredentialId, T] = OrderedDict()

    def get_or_create_value(self, credential_id: CredentialId) -> T:
        """Return the value for `credential_id`, creating it if necessary, and mark it as most recently used."""
        if credential_id in self._values:
            self._values.move_to_end(credential_id)
            return self._values[credential_id]
        if len(self._values) >= MAX_CREDENTIAL_COUNT:
            self._values.popitem(last=False)
        value = self._create_value()
        self._values[credential_id] = value
        return value

    def find_value(self, credential_id: CredentialId) -> T | None:
        """Return the value for `credential_id`, or None. The eviction order does not change."""
        return self._values.get(credential_id)
