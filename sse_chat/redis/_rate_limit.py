"""`RedisRateLimit`, a rate limit that processes share through Redis."""

import secrets
from contextlib import suppress

from .._concurrency.per_process import PerProcess
from .._limits.rate_limit import BaseRateLimit
from .._types.exceptions import NetworkError
from .._types.secrets import clear_traceback_locals
from .._types.validation import check_type
from ._connection import CLOCK_PRELUDE, Connection, UrlOrClient, convert_to_milliseconds

_WAITER_TTL_MS = 200
"""Milliseconds for which capacity stays reserved for a waiting process after its last poll.

A stale entry would delay the other processes.
"""
_UNSENT_REQUEST_TOKENS = -1
"""The value of `used_tokens` that makes `_RECONCILE_SCRIPT` remove the reservation."""

# A reservation id is the 16-character process id followed by a random suffix. The keys are:
#   reservations_key  a sorted set of reservation ids, scored by expiry time
#   counts_key        a hash of the tokens per reservation id, their sum ("tokens"), and the reservations per process id
#   waiters_key       a hash of "<time of last poll> <requested tokens>" per waiting process id
# The subtraction in remove_reservation avoids the negative zero that unary minus would produce and HINCRBY rejects.
_RESERVATION_PRELUDE = (
    CLOCK_PRELUDE
    + """
local reservations_key, counts_key, waiters_key = unpack(KEYS)
local function get_process_id(reservation_id) return reservation_id:sub(1, 16) end
local function add_reservation(reservation_id, tokens, ttl_ms)
  redis.call('ZADD', reservations_key, now_ms + ttl_ms, reservation_id)
  redis.call('HSET', counts_key, reservation_id, tokens)
  redis.call('HINCRBY', counts_key, 'tokens', tokens)
  redis.call('HINCRBY', counts_key, get_process_id(reservation_id), 1)
  redis.call('PEXPIRE', reservations_key, ttl_ms)
  redis.call('PEXPIRE', counts_key, ttl_ms)
end
local function remove_reservation(reservation_id)
  local tokens = redis.call('HGET', counts_key, reservation_id) or 0
  redis.call('HINCRBY', counts_key, 'tokens', 0 - tokens)
  redis.call('HDEL', counts_key, reservation_id)
  local process_id = get_process_id(reservation_id)
  if redis.call('HINCRBY', counts_key, process_id, -1) <= 0 then redis.call('HDEL', counts_key, process_id) end
  redis.call('ZREM', reservations_key, reservation_id)
end
"""
)

# Returns 1 if the reservation was made. Otherwise records the process as a waiter and returns 0. A limit of 0 means no
# limit. For fairness, capacity is set aside for each waiting process that has fewer reservations than the caller, and
# the caller may have at most `max_lead` reservations more than such a process.
_RESERVE_SCRIPT = (
    _RESERVATION_PRELUDE
    + """
local reservation_id, tokens, ttl_ms, max_requests, max_tokens, waiter_ttl_ms = unpack(ARGV)
if redis.call('ZSCORE', reservations_key, reservation_id) then return 1 end
for _, expired_id in ipairs(redis.call('ZRANGEBYSCORE', reservations_key, '-inf', now_ms)) do
  remove_reservation(expired_id)
end
local function get_count(field) return tonumber(redis.call('HGET', counts_key, field) or 0) end
local process_id = get_process_id(reservation_id)
local reservation_count = redis.call('ZCARD', reservations_key)
if reservation_count == 0 then redis.call('DEL', counts_key) end
local total_requests = reservation_count + 1
local total_tokens = get_count('tokens') + tokens
local max_lead = math.max(reservation_count, max_requests) / 4 + 1
local is_allowed = true
local waiters = redis.call('HGETALL', waiters_key)
for index = 1, #waiters, 2 do
  local waiter_id = waiters[index]
  local last_poll_ms, requested_tokens = waiters[index + 1]:match('(%d+) (%d+)')
  if now_ms - last_poll_ms > tonumber(waiter_ttl_ms) then
    redis.call('HDEL', waiters_key, waiter_id)
  else
    local lead = get_count(process_id) - get_count(waiter_id)
    if lead > 0 then
      total_requests = total_requests + 1
      total_tokens = total_tokens + requested_tokens
      if lead > max_lead then is_allowed = false end
    end
  end
end
if max_requests ~= '0' and total_requests > tonumber(max_requests) then is_allowed = false end
if max_tokens ~= '0' and total_tokens > tonumber(max_tokens) then is_allowed = false end
if not is_allowed then
  redis.call('HSET', waiters_key, process_id, string.format('%d %s', now_ms, tokens))
  redis.call('PEXPIRE', waiters_key, waiter_ttl_ms)
  return 0
end
redis.call('HDEL', waiters_key, process_id)
add_reservation(reservation_id, tokens, ttl_ms)
return 1"""
)

# Replaces the estimate of a reservation with `used_tokens`, which is -1 if the request was never sent. If a long
# response has outlasted its reservation, the tokens above the estimate get a new reservation, whose id ends in "+".
_RECONCILE_SCRIPT = (
    _RESERVATION_PRELUDE
    + """
local reservation_id, used_tokens, estimated_tokens, ttl_ms = unpack(ARGV)
local expires_at_ms = redis.call('ZSCORE', reservations_key, reservation_id)
if expires_at_ms and tonumber(expires_at_ms) <= now_ms then remove_reservation(reservation_id) end
local reserved_tokens = redis.call('HGET', counts_key, reservation_id)
local excess_tokens = used_tokens - estimated_tokens
local excess_id = reservation_id .. '+'
if reserved_tokens and used_tokens == '-1' then
  remove_reservation(reservation_id)
elseif reserved_tokens then
  redis.call('HINCRBY', counts_key, 'tokens', used_tokens - reserved_tokens)
  redis.call('HSET', counts_key, reservation_id, used_tokens)
elseif excess_tokens > 0 and not redis.call('ZSCORE', reservations_key, excess_id) then
  add_reservation(excess_id, excess_tokens, ttl_ms)
end"""
)


class RedisRateLimit(BaseRateLimit):
    """A sliding-window rate limit that processes share through Redis. Pass it to a provider as `rate_limit`.

    Waiting processes receive about equal shares. If Redis is unreachable, a call fails with NetworkError, or a router
    tries its next provider.

    Args:
        url: A Redis URL, or a `redis.Redis` client, to which `timeout` does not apply.
        name: The name of the limit. Processes with the same `name` and `prefix` share it.
        requests: The maximum number of attempts in any window. The default, None, sets no limit.
        tokens: The maximum number of tokens in any window. The default, None, sets no limit.
        per: The length of the window, in seconds (default 60).
        timeout: The connect and read timeout for Redis, in seconds (default 1).
        prefix: The prefix of the Redis keys (default "sse-chat").

    Raises:
        ConfigError: An argument is invalid, or both `requests` and `tokens` are None.
    """

    is_shared = True

    @clear_traceback_locals
    def __init__(
        self,
        url: UrlOrClient,
        name: str,
        requests: int | None = None,
        tokens: int | None = None,
        per: float = 60,
        *,
        timeout: float = 1,
        prefix: str = "sse-chat",
    ) -> None:
        super().__init__(requests, tokens, per)
        check_type("name", name, str, "a string that names the limit, such as 'qwen-plus'")
        self._connection = Connection(url, timeout)
        self._keys = [f"{prefix}:rate-{key_type}:{name}" for key_type in ("bookings", "counts", "waiting")]
        self._process_id = PerProcess(lambda: secrets.token_hex(8))  # 16 characters, as the Lua scripts require

    def reserve_tokens(self, tokens: int) -> tuple[tuple[str, int] | None, float]:
        """Try to reserve capacity for one request and `tokens` tokens. Called by the provider, and blocks on Redis.

        Args:
            tokens: The estimated token count of the request.

        Returns:
            The reservation, or None if there is no capacity; and the seconds to wait before a retry, which is always 0
            because the wait is unknown.

        Raises:
            NetworkError: Redis is unreachable.
        """
        reservation_id = self._process_id.get() + secrets.token_hex(8)
        is_reserved = self._connection.run_script(
            _RESERVE_SCRIPT,
            self._keys,
            reservation_id,
            tokens,
            self._get_reservation_ttl_ms(),
            self.requests or 0,
            self.tokens or 0,
            _WAITER_TTL_MS,
        )
        reservation = (reservation_id, tokens) if is_reserved else None
        return reservation, 0

    def reconcile_reservation(self, reservation: tuple[str, int], tokens: int | None) -> None:
        """Replace the token estimate of `reservation` with `tokens`. Called by the provider, and may block on Redis.

        If Redis is unreachable, the estimate remains in effect.

        Args:
            reservation: A reservation that `reserve_tokens` returned.
            tokens: The number of tokens used, or None if the request was never sent.
        """
        if tokens is not None and not self.tokens:
            return
        reservation_id, estimated_tokens = reservation
        used_tokens = _UNSENT_REQUEST_TOKENS if tokens is None else tokens
        arguments = (reservation_id, used_tokens, estimated_tokens, self._get_reservation_ttl_ms())
        with suppress(NetworkError):
            self._connection.run_script(_RECONCILE_SCRIPT, self._keys, *arguments)

    def _get_reservation_ttl_ms(self) -> int:
        return convert_to_milliseconds(self.per + self.max_transit_time)
