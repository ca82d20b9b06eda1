"""`RedisLimit`, a concurrency limit that processes share through Redis."""

import secrets
import time
from contextlib import suppress

from .._concurrency.background_loop import BackgroundLoop
from .._concurrency.log import log
from .._concurrency.per_process import PerProcess
from .._types.exceptions import NetworkError
from .._types.secrets import clear_traceback_locals
from .._types.validation import check_count, check_number, check_type
from ._connection import CLOCK_PRELUDE, Connection, UrlOrClient, convert_to_milliseconds

_WAITER_TTL_MS = 500
"""Milliseconds without a poll after which a process is dequeued. A stale entry would reserve a free permit."""
_RENEWALS_PER_LEASE = 5

# Returns 1 if the permit was granted. Otherwise adds the process to the queue and returns 0. A process leaves the queue
# with each permit, so one with a backlog alternates with the others. The three keys are sorted sets:
#   permits_key    the permits, scored by lease expiry
#   queue_key      the waiting processes, scored by order of arrival
#   last_poll_key  the waiting processes, scored by the time of their last poll
_ACQUIRE_SCRIPT = (
    CLOCK_PRELUDE
    + """
local permits_key, queue_key, last_poll_key = unpack(KEYS)
local lease_ms, limit, permit, process_id, waiter_ttl_ms = unpack(ARGV)
if redis.call('ZSCORE', permits_key, permit) then return 1 end
redis.call('ZREMRANGEBYSCORE', permits_key, '-inf', now_ms)
for _, stale_process_id in ipairs(redis.call('ZRANGEBYSCORE', last_poll_key, '-inf', now_ms - waiter_ttl_ms)) do
  redis.call('ZREM', queue_key, stale_process_id)
  redis.call('ZREM', last_poll_key, stale_process_id)
end
local queue_position = redis.call('ZRANK', queue_key, process_id) or redis.call('ZCARD', queue_key)
if redis.call('ZCARD', permits_key) + queue_position >= tonumber(limit) then
  local last_score = redis.call('ZRANGE', queue_key, -1, -1, 'WITHSCORES')[2] or 0
  redis.call('ZADD', queue_key, 'NX', last_score + 1, process_id)
  redis.call('ZADD', last_poll_key, now_ms, process_id)
  redis.call('PEXPIRE', queue_key, waiter_ttl_ms)
  redis.call('PEXPIRE', last_poll_key, waiter_ttl_ms)
  return 0
end
redis.call('ZREM', queue_key, process_id)
redis.call('ZREM', last_poll_key, process_id)
redis.call('ZADD', permits_key, now_ms + lease_ms, permit)
redis.call('PEXPIRE', permits_key, math.max(lease_ms, redis.call('PTTL', permits_key)))
return 1"""
)

# Removes the permit ARGV[1] from the permits key.
_RELEASE_SCRIPT = "redis.call('ZREM', KEYS[1], ARGV[1])"

# Extends the leases of the permits in ARGV[2] and later. This also restores a permit that expired during an outage.
# As a result, a permit that is released concurrently with a renewal stays allocated for one more lease.
_RENEW_SCRIPT = (
    CLOCK_PRELUDE
    + """
local permits_key = KEYS[1]
local lease_ms = ARGV[1]
for index = 2, #ARGV do redis.call('ZADD', permits_key, now_ms + lease_ms, ARGV[index]) end
redis.call('PEXPIRE', permits_key, math.max(lease_ms, redis.call('PTTL', permits_key)))"""
)


class RedisLimit:
    """A concurrency limit that processes share through Redis. Pass it to a provider as `max_concurrency`.

    Waiting processes receive permits in round-robin order. If Redis is unreachable, a call fails with NetworkError, or
    a router tries its next provider.

    Args:
        url: A Redis URL, or a `redis.Redis` client, to which `timeout` does not apply.
        name: The name of the limit. Processes with the same `name` and `prefix` share it.
        limit: The maximum number of concurrent requests in all processes together.
        lease: Seconds after which a permit expires unless it is renewed (default 5). A background thread renews the
            permits, so those of a killed process become available within this time.
        timeout: The connect and read timeout for Redis, in seconds (default 1).
        prefix: The prefix of the Redis keys (default "sse-chat").

    Raises:
        ConfigError: An argument is invalid.
    """

    @clear_traceback_locals
    def __init__(
        self, url: UrlOrClient, name: str, limit: int, *, lease: float = 5, timeout: float = 1, prefix: str = "sse-chat"
    ) -> None:
        check_type("name", name, str, "a string that names the limit, such as 'qwen-plus'")
        check_count("limit", limit)
        check_number("lease", lease, allow_zero=False)
        self._connection = Connection(url, timeout)
        self._limit = limit
        self._lease_seconds = lease
        self._permits_key = f"{prefix}:limit:{name}"
        self._queue_key = f"{prefix}:line:{name}"
        self._last_poll_key = f"{prefix}:asked:{name}"
        self._held_permits: PerProcess[set[str]] = PerProcess(set)
        self._process_id = PerProcess(lambda: secrets.token_hex(8))
        self._renewal_loop = PerProcess(lambda: BackgroundLoop("redis-limit", self._renew_leases))

    def try_acquire(self) -> str | None:
        """Try to acquire a permit. Blocks for a request to Redis, but does not wait for a permit to become free.

        Returns:
            The permit, or None if all permits are held or are reserved for processes earlier in the queue.

        Raises:
            NetworkError: Redis is unreachable.
            BusyError: The renewal thread could not be started.
        """
        permit = secrets.token_hex(12)
        held_permits = self._held_permits.get()
        keys = [self._permits_key, self._queue_key, self._last_poll_key]
        arguments = (
            convert_to_milliseconds(self._lease_seconds),
            self._limit,
            permit,
            self._process_id.get(),
            _WAITER_TTL_MS,
        )
        if not self._connection.run_script(_ACQUIRE_SCRIPT, keys, *arguments):
            return None
        held_permits.add(permit)
        try:
            self._renewal_loop.get().ensure_running()
        except BaseException:
            self.release(permit)
            raise
        return permit

    def release(self, permit: object) -> None:
        """Release `permit`. Blocks for a request to Redis.

        If Redis is unreachable, a warning is logged, and the permit expires at the end of its lease.

        Args:
            permit: A value that `try_acquire` returned.
        """
        self._held_permits.get().discard(str(permit))
        try:
            self._connection.run_script(_RELEASE_SCRIPT, [self._permits_key], str(permit))
        except NetworkError as error:
            log.warning("Could not release a RedisLimit permit, which stays held until its lease expires: %s", error)

    def _renew_leases(self) -> bool:
        """Sleep for `_lease_seconds / _RENEWALS_PER_LEASE` seconds, and then renew the leases of `_held_permits`.

        Return False, which stops the renewal thread, if no permit is held.
        """
        time.sleep(self._lease_seconds / _RENEWALS_PER_LEASE)
        permits = self._held_permits.get().copy()
        if not permits:
            return False
        lease_ms = convert_to_milliseconds(self._lease_seconds)
        with suppress(NetworkError):  # there are four more attempts before the lease expires
            self._connection.run_script(_RENEW_SCRIPT, [self._permits_key], lease_ms, *permits)
        return True
