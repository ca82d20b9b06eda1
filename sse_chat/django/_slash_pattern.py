"""A URL pattern that depends on whether the prefix under which it is included ends with a slash."""

from collections.abc import Iterator
from functools import lru_cache

from django.urls import ResolverMatch, URLPattern, URLResolver, get_resolver, get_urlconf


class AfterSlashPattern(URLPattern):
    """A pattern that matches only if its prefix is empty or ends with "/".

    Django passes only the rest of the path to an included pattern. That is "bot" both for "api/chat/bot" under the
    prefix "api/chat/", which must match, and for "api/chatbot" under the prefix "api/chat", which must not.
    """

    def resolve(self, path: str) -> ResolverMatch | None:
        return super().resolve(path) if _has_slash_prefix(get_resolver(get_urlconf()), self) else None


@lru_cache
def _has_slash_prefix(root_resolver: URLResolver, pattern: URLPattern) -> bool:
    """Return whether `root_resolver` includes `pattern`, and only under prefixes that end with "/"."""
    return {prefix[-1] for prefix in _iter_prefixes(root_resolver, pattern, "/")} == {"/"}


def _iter_prefixes(resolver: URLResolver, pattern: URLPattern, prefix: str) -> Iterator[str]:
    """Yield each complete prefix of `pattern` in `resolver`, whose own complete prefix is `prefix`."""
    for child in resolver.url_patterns:
        if child is pattern:
            yield prefix
        elif isinstance(child, URLResolver):
            yield from _iter_prefixes(child, pattern, prefix + str(child.pattern).removeprefix("^"))
