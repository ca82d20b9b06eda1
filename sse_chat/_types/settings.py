"""Timeout, retry and circuit breaker settings. All durations are in seconds."""

from dataclasses import dataclass, fields
lazy import random

from .validation import check_count, check_number

_MAX_BACKOFF_EXPONENT = 60  # prevents a float overflow
_MIN_JITTER_FACTOR = 0.75


@dataclass(frozen=True, slots=True, kw_only=True)
class Timeouts:
    """The timeouts of a call, in seconds. None disables a timeout. An expired timeout causes `DeadlineError`.

    Attributes:
        queue: The maximum wait for a worker, a concurrency limit or a rate limit. Defaults to 30. May be 0.
        connect: The maximum time for the DNS lookup, the TCP connection, the proxy tunnel and the TLS handshake.
            Defaults to 10.
        first_token: The maximum time from the start of an attempt to its first output, or for `chat`, to the
            response. Defaults to 300.
        idle: The maximum time between two outputs. Heartbeats do not reset it, and time spent in callbacks is
            excluded. Defaults to 120.
        total: The maximum duration of the call, including queueing, retries and callbacks. Defaults to 3600.

    Raises:
        ConfigError: A value is negative or not a finite number, or a value other than `queue` is 0.
    """

    queue: float | None = 30
    connect: float | None = 10
    first_token: float | None = 300
    idle: float | None = 120
    total: float | None = 3600

    def __post_init__(self) -> None:
        for field in fields(self):
            seconds = getattr(self, field.name)
            if seconds is not None:
                check_number(f"Timeouts.{field.name}", seconds, allow_zero=field.name == "queue")


@dataclass(frozen=True, slots=True, kw_only=True)
class RetryPolicy:
    """The maximum number of attempts that a call makes per provider, and the backoff between them.

    Attributes:
        attempts: The maximum number of attempts, including the first. Defaults to 3. Use 1 to disable retries.
        backoff: The delay before the first retry, in seconds. The delay doubles for each further retry, and is
            reduced by random jitter of up to 25%. Defaults to 0.5.
        max_backoff: The upper limit of that delay, in seconds. Defaults to 8.
        max_retry_after: The longest `Retry-After` delay to accept, in seconds. If the vendor requests a longer
            delay, the provider is not retried. Defaults to 60.

    Raises:
        ConfigError: `attempts` is not a positive integer, or a duration is negative or not a finite number.
    """

    attempts: int = 3
    backoff: float = 0.5
    max_backoff: float = 8
    max_retry_after: float = 60

    def __post_init__(self) -> None:
        check_count("RetryPolicy.attempts", self.attempts)
        for name in ("backoff", "max_backoff", "max_retry_after"):
            check_number(f"RetryPolicy.{name}", getattr(self, name))

    def compute_backoff(self, attempt_count: int) -> float:
        """Compute the exponential backoff delay after `attempt_count` failed attempts, capped at `max_backoff`.

        Args:
            attempt_count: The number of attempts that have failed so far.

        Returns:
            The delay in seconds, including random jitter.
        """
        exponent = min(attempt_count - 1, _MAX_BACKOFF_EXPONENT)
        delay = min(self.backoff * 2.0**exponent, self.max_backoff)
        return delay * random.uniform(_MIN_JITTER_FACTOR, 1)


@dataclass(frozen=True, slots=True, kw_only=True)
class BreakerPolicy:
    """The settings of the per-provider circuit breakers of a `Router`.

    Attributes:
        failures: The number of consecutive failed calls that opens the breaker. Defaults to 3.
        cooldown: The time for which an open breaker skips the provider before it allows one probe request, in
            seconds. Defaults to 30.

    Raises:
        ConfigError: `failures` is not a positive integer, or `cooldown` is negative or not a finite number.
    """

    failures: int = 3
    cooldown: float = 30

    def __post_init__(self) -> None:
        check_count("BreakerPolicy.failures", self.failures)
        check_number("BreakerPolicy.cooldown", self.cooldown)
