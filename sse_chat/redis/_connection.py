"""A wrapper of the Redis client that applies a timeout to every operation and raises the library's own errors."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import orjson
import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from .._concurrency.per_process import PerProcess
from .._types.exceptions import ConfigError, NetworkError
from .._types.secrets import Redactor, clear_traceback_locals
from .._types.validation import check_number, check_type

type UrlOrClient = str | redis.Redis

REDIS_ERRORS = (redis.RedisError, OSError)

CLOCK_PRELUDE = """
local server_time = redis.call('TIME')
local now_ms = server_time[1] * 1000 + math.floor(server_time[2] / 1000)
"""
"""Lua code that defines `now_ms` from the Redis server's clock, so that worker clocks need not be synchronized."""

_MAX_ATTEMPTS = 2
_MAX_ERROR_MESSAGE_LENGTH = 200
_MAX_POOL_CONNECTIONS = 1 << 20  # effectively unlimited


def convert_to_milliseconds(seconds: float) -> int:
    """Convert `seconds` to an integer number of milliseconds, with a minimum of 1."""
    return max(1, round(seconds * 1000))


class Connection:
    """A Redis client that connects on first use in each process.

    All commands are Lua scripts, so the protocol version and `decode_responses` setting of a client do not matter.
    `timeout` applies only if `url_or_client` is a URL.
    """

    @clear_traceback_locals
    def __init__(self, url_or_client: UrlOrClient, timeout: float) -> None:
        check_type(
            "url", url_or_client, (str, redis.Redis), "a string such as redis://localhost:6379/0, or a redis.Redis"
        )
        check_number("timeout", timeout, allow_zero=False)
        get_client = partial(_resolve_client, url_or_client, timeout)
        self._client = PerProcess(get_client)
        try:
            pool = get_client().connection_pool
        except ValueError, TypeError:
            raise ConfigError("The Redis URL must look like redis://host:6379/0, rediss://... or unix://...") from None
        settings = pool.connection_kwargs
        tcp_address = f"{settings.get('host', 'localhost')}:{settings.get('port', 6379)}"
        self._address = getattr(pool, "service_name", None) or settings.get("path") or tcp_address
        self._redactor = Redactor([str(settings.get("password") or "")])

    def run_script(self, script: str, keys: Sequence[str], *arguments: str | bytes | int) -> Any:
        """Run the Lua `script` with `keys` and `arguments`, and return its result.

        `script` must be idempotent, because it is retried once after a connection error or a read-only error. Raises
        NetworkError if the retry fails, or on any other error in `REDIS_ERRORS`.
        """
        client: Any = self._client.get()
        for _ in range(_MAX_ATTEMPTS):
            try:
                return client.eval(script, len(keys), *keys, *arguments)
            except REDIS_ERRORS as error:
                error_message = self._redactor.format_excerpt(str(error), _MAX_ERROR_MESSAGE_LENGTH)
                if "read only replica" in error_message:
                    # After a failover, the pooled connections still lead to the previous primary.
                    client.connection_pool.disconnect(inuse_connections=False)
                elif not isinstance(error, redis.ConnectionError):
                    break
        raise NetworkError(f"Request to Redis at {self._address} failed: {error_message}")

    def run_batch(self, script: str, *arguments: str | int, items: Sequence[object]) -> list[Any]:
        """Run `script` with `items` as JSON in ARGV[1], followed by `arguments`, and return its parsed JSON result.

        One JSON argument and one JSON result cost far less than a command per item. Raises NetworkError if the request
        to Redis fails.
        """
        results: list[Any] = orjson.loads(self.run_script(script, (), orjson.dumps(items), *arguments))
        return results

    def create_pubsub(self) -> Any:
        client: Any = self._client.get()
        return client.pubsub()


def _resolve_client(url_or_client: UrlOrClient, timeout: float) -> redis.Redis:
    """Return `url_or_client` if it is a client. If it is a URL, return a new, unconnected client for it.

    `timeout` is the default connect and read timeout of the new client, in seconds.
    """
    if not isinstance(url_or_client, str):
        return url_or_client
    defaults = {
        "socket_connect_timeout": timeout,
        "socket_timeout": timeout,
        "protocol": 2,
        "max_connections": _MAX_POOL_CONNECTIONS,
    }
    url_settings = parse_url(url_or_client.strip())  # type: ignore[no-untyped-call]
    settings = defaults | url_settings | {"retry": Retry(NoBackoff(), 0)}
    return redis.Redis(connection_pool=redis.ConnectionPool(**settings))
