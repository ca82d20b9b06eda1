"""Hedged requests: a second provider is started when the first is slow, and the first to produce output wins."""

import contextvars
import math
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from .._concurrency.app_scope import close_thread_connections
from .._concurrency.cancellation import CancellationToken
from .._concurrency.locks import create_lock
from .._concurrency.read_batch import copy_context_variables
from .._concurrency.timers import Timer, timer_service
from .._executor.callback import ForwardingCallback, StreamCallback, get_overridden_method
from .._executor.executor import StreamAsyncExecutor
from .._executor.handle import Completion
from .._types.settings import BreakerPolicy

type HedgeFunction = Callable[[HedgedRequest], bool]
"""A function that runs one hedge attempt. Returns False if no provider has capacity for it."""

_HEDGES_PER_CALL = 0.1
"""The number of hedges that each call adds to the balance of a `HedgeBudget`."""
_MAX_BURST = 10
"""The maximum deficit, in hedges, of the balance of a `HedgeBudget`."""
_BALANCE_HALF_LIFE_SECONDS = 30.0


class HedgeBudget:
    """The limit on the hedges of one router, and each provider's count of consecutive losses. Thread-safe."""

    def __init__(self, hedge_delay: float, policy: BreakerPolicy) -> None:
        self.hedge_delay = hedge_delay
        """The seconds without output after which a hedge starts."""
        self._policy = policy
        self._lock = create_lock()  # guards the attributes below
        self._balance = 0.0
        self._balance_updated_at = time.monotonic()
        self._loss_counts: dict[object, int] = {}
        self._next_probe_times: dict[object, float] = {}

    def order_providers(self, providers: Iterable[Any]) -> list[Any]:
        """Add `_HEDGES_PER_CALL` (0.1) to the balance, and return `providers` with the demoted providers last.

        A provider is demoted after `BreakerPolicy.failures` consecutive lost hedged requests.
        """
        with self._lock:
            self._adjust_balance(_HEDGES_PER_CALL)
            return sorted(providers, key=self._should_demote_provider)

    def try_acquire_hedge(self) -> bool:
        """Deduct 1 from `_balance` unless it would fall below `-_MAX_BURST` (-10), and return True on success."""
        with self._lock:
            has_budget = self._adjust_balance(0) >= 1 - _MAX_BURST
            if has_budget:
                self._adjust_balance(-1)
            return has_budget

    def refund_hedge(self) -> None:
        """Add 1 to `_balance`, to undo `try_acquire_hedge` for a hedge that was not sent."""
        with self._lock:
            self._adjust_balance(1)

    def record_winner(self, primary_provider: object, winning_provider: object) -> None:
        with self._lock:
            self._loss_counts[winning_provider] = 0
            if primary_provider is not winning_provider:
                self._loss_counts[primary_provider] = self._loss_counts.get(primary_provider, 0) + 1
                self._next_probe_times[primary_provider] = time.monotonic() + self._policy.cooldown

    def _adjust_balance(self, amount: float) -> float:
        """Add `amount` to `_balance`, and return the new balance.

        The balance first decays toward zero with a half-life of `_BALANCE_HALF_LIFE_SECONDS` (30 s), so that the budget
        reflects recent traffic.
        """
        now = time.monotonic()
        decay = math.pow(0.5, (now - self._balance_updated_at) / _BALANCE_HALF_LIFE_SECONDS)
        self._balance = self._balance * decay + amount
        self._balance_updated_at = now
        return self._balance

    def _should_demote_provider(self, provider: object) -> bool:
        """Return whether `provider` has at least `_policy.failures` consecutive losses.

        After each `_policy.cooldown`, return False once, so that `provider` is probed.
        """
        if self._loss_counts.get(provider, 0) < self._policy.failures:
            return False
        now = time.monotonic()
        if now < self._next_probe_times[provider]:
            return True
        self._next_probe_times[provider] = now + self._policy.cooldown
        return False


class HedgedAttempt(ForwardingCallback):
    """The callback of one attempt in a hedged request. Forwards output to the consumer only if the attempt wins."""

    def __init__(
        self, hedged_request: HedgedRequest, cancellation: CancellationToken, consumer: StreamCallback | None
    ) -> None:
        super().__init__(
            consumer, forwarded_methods=()
        )  # no method is forwarded directly, since each must check the winner
        self._hedged_request = hedged_request
        self._cancellation = cancellation
        self._has_won = False
        self.has_lost = False
        self._buffered_chunks: list[object] = []
        self._consumer_on_chunk = get_overridden_method(consumer, "on_chunk")
        for method_name in ("on_content", "on_thinking", "on_tool_arguments"):
            consumer_method = get_overridden_method(consumer, method_name)
            if consumer_method:
                vars(self)[method_name] = partial(self._forward_delta, consumer_method)
        if self._consumer_on_chunk:
            vars(self)["on_chunk"] = self._forward_chunk

    def claim_win(self) -> bool:
        """Try to make this attempt the `winner` of its hedged request, and return whether it is the winner.

        When the attempt wins, its `_buffered_chunks` are passed to the consumer's `on_chunk`.
        """
        if not self._has_won and self._hedged_request.try_set_winner(self):
            self._has_won = True
            while self._consumer_on_chunk and self._buffered_chunks:
                self._consumer_on_chunk(self._buffered_chunks.pop(0))
        return self._has_won

    def cancel_as_loser(self) -> None:
        self.has_lost = True
        self._cancellation.cancel()

    def _forward_delta(self, consumer_method: Callable[[object], object], delta: object) -> None:
        if self._has_won or self.claim_win():  # checking `_has_won` here saves a call per token
            consumer_method(delta)

    def _forward_chunk(self, payload: object) -> None:
        if self._has_won and self._consumer_on_chunk:
            self._consumer_on_chunk(payload)
        else:
            self._buffered_chunks.append(payload)


class HedgedRequest:
    """A primary attempt and its hedges.

    The primary attempt runs on the thread of the call, and a hedge runs on a free worker of the executor. One hedge
    runs at a time. If it fails, another may start.
    """

    def __init__(
        self, budget: HedgeBudget, executor: StreamAsyncExecutor, completion: Completion, run_hedge: HedgeFunction
    ) -> None:
        self.winner: HedgedAttempt | None = None
        self.budget = budget
        self._executor = executor
        self._completion = completion
        self._run_hedge: HedgeFunction | None = run_hedge
        self._hedge_context = contextvars.copy_context()
        self._lock = create_lock()  # guards `winner` and `_attempts`
        self._attempts: list[HedgedAttempt] = []
        self._timer: Timer | None = None
        self._can_start_hedge = True
        self._has_hedge_worker = False
        self._running_hedge_lock = threading.Lock()  # held while a hedge runs

    def start_primary_attempt(self, cancellation: CancellationToken, consumer: StreamCallback | None) -> HedgedAttempt:
        """Register and return the primary `HedgedAttempt`, and start the hedge timer.

        `cancellation` is the token of the attempt. `consumer` receives the output if the attempt wins.
        """
        primary_attempt = self.add_attempt(cancellation, consumer)
        self._timer = timer_service.get().call_at(time.monotonic() + self.budget.hedge_delay, self._start_hedge)
        return primary_attempt

    def add_attempt(self, cancellation: CancellationToken, consumer: StreamCallback | None) -> HedgedAttempt:
        """Register and return a new `HedgedAttempt`, which is cancelled immediately if `winner` is already set.

        `cancellation` is the token of the attempt. `consumer` receives the output if the attempt wins.
        """
        with self._lock:
            attempt = HedgedAttempt(self, cancellation, consumer)
            self._attempts.append(attempt)
            if self.winner:
                attempt.cancel_as_loser()
            return attempt

    def try_set_winner(self, attempt: HedgedAttempt) -> bool:
        """If `winner` is None, set it to `attempt` and cancel the other attempts. Return whether `attempt` won."""
        with self._lock:
            if self.winner is None:
                self.winner = attempt
                self._can_start_hedge = False
                for other_attempt in self._attempts:
                    if other_attempt is not attempt:
                        other_attempt.cancel_as_loser()
            return self.winner is attempt

    def wait_for_hedge(self, call_cancellation: CancellationToken) -> None:
        """Prevent further hedges, and block until the running hedge, if any, has finished.

        Call this method after the primary attempt. If an exception interrupts the wait, `call_cancellation` is
        cancelled.
        """
        if self._timer:
            self._timer.cancel()
        self._can_start_hedge = False
        try:
            self._running_hedge_lock.acquire()
        except BaseException:  # such as KeyboardInterrupt
            call_cancellation.cancel()
            raise
        self._running_hedge_lock.release()
        if self.winner not in (None, self._attempts[0]):
            # The consumer's callbacks ran in the context of the hedge, and may have set variables there.
            copy_context_variables(self._hedge_context)
        # This object and its attempts form a reference cycle, which must not keep the `ChatRequest` alive.
        self._run_hedge = None

    def _start_hedge(self, now: float) -> float | None:
        """Start a hedge if none is running and `budget` allows one.

        Returns `now` plus the hedge delay as the time of the next invocation, or None if no further hedge can start.
        """
        if not self._can_start_hedge:
            return None
        if not self._has_hedge_worker and self.budget.try_acquire_hedge():
            self._has_hedge_worker = True
            if not self._executor.try_submit_task(self._run_hedge_on_worker):
                self._has_hedge_worker = False
                self.budget.refund_hedge()
        return now + self.budget.hedge_delay

    def _run_hedge_on_worker(self) -> None:
        with self._running_hedge_lock:
            self._completion.hedge_thread_id = threading.get_ident()
            try:
                has_run = False
                if self._can_start_hedge and self._run_hedge:
                    has_run = self._hedge_context.run(self._run_hedge, self)
                if not has_run:
                    self.budget.refund_hedge()
            finally:
                self._completion.hedge_thread_id = None
                self._has_hedge_worker = False
                close_thread_connections()
