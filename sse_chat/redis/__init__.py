"""A stream store and limits that workers on many machines share through Redis. Requires `sse-chat[redis]`."""

from importlib.util import find_spec

if find_spec("redis") is None:
    raise ModuleNotFoundError("sse_chat.redis requires redis-py: install the extra sse-chat[redis]", name="redis")

from ._limit import RedisLimit
from ._rate_limit import RedisRateLimit
from ._store import RedisStore

__all__ = ["RedisLimit", "RedisRateLimit", "RedisStore"]
