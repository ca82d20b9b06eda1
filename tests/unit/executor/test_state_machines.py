"""Tests of `Admission` and `Breaker` against reference models, with random operation sequences."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from sse_chat import BreakerPolicy, BusyError, ChatRequest
from sse_chat._client.breaker import Breaker
from sse_chat._executor.admission import Admission
from sse_chat._limits.limiter import Limiter, Waiter

MAX_WORKERS = 3
MAX_QUEUE = 4
MAX_PER_TENANT = 2
MAX_CONCURRENCY = 1
FAILURE_THRESHOLD = 2
COOLDOWN_SECONDS = 10
INDEXES = st.integers(0, 100)
MACHINE_SETTINGS = settings(max_examples=60, stateful_step_count=40)


def ignore_capacity_notification():
    pass


class FakeJob:
    """The subset of the `Job` protocol that `Admission` uses. `queue_key` is the job's limiter."""

    not_before = 0

    def __init__(self, limiter, tenant):
        self.queue_key = limiter
        self.tenant = tenant
        self.permit = None
        self.handle = object()
        self.handles = (self.handle,)

    def reserve_capacity(self, on_capacity):
        self.permit = self.queue_key.reserve_permit(Waiter(ChatRequest("hi")))
        return self.permit is not None


class AdmissionMachine(RuleBasedStateMachine):
    """A reference model of `Admission`, with one list of running jobs and one FIFO queue."""

    def __init__(self):
        super().__init__()
        self.admission = Admission(MAX_WORKERS, MAX_QUEUE, MAX_PER_TENANT)
        self.bounded_limiter = Limiter(MAX_CONCURRENCY)
        self.unbounded_limiter = Limiter(None)
        self.running_jobs = []
        self.queued_jobs = []
        self.finished_count = 0

    def can_start_job(self, job):
        if len(self.running_jobs) >= MAX_WORKERS:
            return False
        running_tenants = [running_job.tenant for running_job in self.running_jobs]
        if job.tenant is not None and running_tenants.count(job.tenant) >= MAX_PER_TENANT:
            return False
        if job.queue_key is self.bounded_limiter:
            running_limiters = [running_job.queue_key for running_job in self.running_jobs]
            return running_limiters.count(self.bounded_limiter) < MAX_CONCURRENCY
        return True

    def predict_admission_outcome(self, job):
        if self.can_start_job(job):
            return "started"
        if len(self.running_jobs) + len(self.queued_jobs) >= MAX_WORKERS + MAX_QUEUE:
            return "rejected"
        queued_tenants = [queued_job.tenant for queued_job in self.queued_jobs]
        if job.tenant is not None and queued_tenants.count(job.tenant) >= MAX_QUEUE / 2:
            return "rejected"
        return "queued"

    def start_queued_jobs(self):
        for job in self.admission.start_queued_jobs(ignore_capacity_notification):
            assert job is next(filter(self.can_start_job, self.queued_jobs))
            self.queued_jobs.remove(job)
            self.running_jobs.append(job)

    @rule(is_bounded=st.booleans(), tenant=st.sampled_from([None, "a", "b"]))
    def admit_job(self, is_bounded, tenant):
        limiter = self.bounded_limiter if is_bounded else self.unbounded_limiter
        job = FakeJob(limiter, tenant)
        expected_outcome = self.predict_admission_outcome(job)
        try:
            is_started = self.admission.admit_job(job, ignore_capacity_notification)
        except BusyError:
            assert expected_outcome == "rejected"
            return
        if is_started:
            assert expected_outcome == "started"
            self.running_jobs.append(job)
        else:
            assert expected_outcome == "queued"
            self.queued_jobs.append(job)

    @precondition(lambda self: self.running_jobs)
    @rule(index=INDEXES, should_requeue=st.booleans())
    def stop_running_job(self, index, should_requeue):
        job = self.running_jobs.pop(index % len(self.running_jobs))
        job.permit.release_capacity()
        if should_requeue:
            self.admission.requeue_job(job, now=0)
            self.queued_jobs = sorted([*self.queued_jobs, job], key=self.admission.admitted_jobs.get)
        else:
            self.admission.finish_job(job, "completed")
            self.finished_count += 1
        self.start_queued_jobs()

    @precondition(lambda self: self.queued_jobs)
    @rule(index=INDEXES)
    def cancel_queued_job(self, index):
        job = self.queued_jobs.pop(index % len(self.queued_jobs))
        assert self.admission.dequeue_job(job)
        assert not self.admission.dequeue_job(job)
        self.admission.finish_job(job, "cancelled")
        self.finished_count += 1

    @invariant()
    def assert_stats_match_model(self):
        stats = self.admission.get_stats()
        assert stats.running == len(self.running_jobs)
        assert stats.queued == len(self.queued_jobs)
        assert stats.completed + stats.cancelled == self.finished_count
        assert stats.peak <= MAX_WORKERS

    @invariant()
    def assert_no_queued_job_can_start(self):
        assert not any(map(self.can_start_job, self.queued_jobs))

    @invariant()
    def assert_tenants_within_limit(self):
        running_count_by_tenant = Counter(job.tenant for job in self.running_jobs if job.tenant is not None)
        assert all(count <= MAX_PER_TENANT for count in running_count_by_tenant.values())


class BreakerMachine(RuleBasedStateMachine):
    """A reference model of `Breaker`. A permit is stale if the breaker has opened or closed since it was acquired."""

    def __init__(self):
        super().__init__()
        self.now = 1.0
        self.breaker = Breaker(BreakerPolicy(failures=FAILURE_THRESHOLD, cooldown=COOLDOWN_SECONDS), lambda: self.now)
        self.current_permits = []
        self.stale_permits = []
        self.failure_count = 0
        self.opened_at = None
        self.probe_permit = None

    def get_expected_state(self):
        if self.opened_at is None:
            return "closed"
        if self.now < self.opened_at + COOLDOWN_SECONDS:
            return "open"
        return "half_open"

    def record_transition(self, opened_at):
        """Record that the breaker opened at `opened_at`, or closed if `opened_at` is None."""
        self.opened_at = opened_at
        self.probe_permit = None
        self.stale_permits += self.current_permits
        self.current_permits = []

    @rule(seconds=st.sampled_from([1, COOLDOWN_SECONDS]))
    def advance_clock(self, seconds):
        self.now += seconds

    @rule(force=st.booleans())
    def acquire_permit(self, force):
        can_probe = self.get_expected_state() == "half_open" and self.probe_permit is None
        expects_permit = self.opened_at is None or can_probe or force
        permit = self.breaker.try_acquire_permit(force=force)
        assert (permit is not None) == expects_permit
        if permit is not None:
            self.current_permits.append(permit)
        if can_probe:
            self.probe_permit = permit

    @precondition(lambda self: self.current_permits)
    @rule(
        index=INDEXES,
        method_name=st.sampled_from(["record_success", "record_failure", "record_failure", "release_permit"]),
    )
    def release_current_permit(self, index, method_name):
        permit = self.current_permits.pop(index % len(self.current_permits))
        getattr(self.breaker, method_name)(permit)
        is_success = method_name == "record_success"
        is_failure = method_name == "record_failure"
        if is_failure and self.probe_permit not in (None, permit):
            return  # While a probe is in flight, the breaker ignores failures of other permits.

        if is_success:
            self.failure_count = 0
        elif is_failure:
            self.failure_count += 1

        if is_failure and (self.failure_count >= FAILURE_THRESHOLD or self.opened_at is not None):
            self.record_transition(opened_at=self.now)
        elif is_success and self.opened_at is not None:
            self.record_transition(opened_at=None)
        elif permit is self.probe_permit:
            self.probe_permit = None

    @precondition(lambda self: self.stale_permits)
    @rule(method_name=st.sampled_from(["record_success", "record_failure", "release_permit"]))
    def release_stale_permit(self, method_name):
        getattr(self.breaker, method_name)(self.stale_permits.pop())

    @invariant()
    def assert_health_matches_model(self):
        health = self.breaker.get_health()
        assert health.state == self.get_expected_state()
        assert health.failures == self.failure_count


TestAdmissionMatchesModel = AdmissionMachine.TestCase
TestAdmissionMatchesModel.settings = MACHINE_SETTINGS
TestBreakerMatchesModel = BreakerMachine.TestCase
TestBreakerMatchesModel.settings = MACHINE_SETTINGS
