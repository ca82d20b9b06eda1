"""The fault-injecting response generator of the stress tests, and the assertions on the text that it generates."""

import itertools
import random
import re
from collections import defaultdict

from sse_chat.testing import Cut, Pause, Raw, Reply, Stall, Tool

from ..support.calls import encode_event

TOKENS_PER_RESPONSE = 6
TOOL_NAME = "record_tool_run"
TOOL_RESULT = "tool-succeeded"
# Each fault is a list of Reply steps. Only the connection faults apply to non-streaming responses.
CONNECTION_FAULTS = [
    [Cut()],
    [Cut(reset=True)],
    [Stall()],
    [Stall(heartbeat=0.01)],
]
STREAM_FAULTS = [
    *CONNECTION_FAULTS,
    [Raw('data: {"choices":[{"del\n\n')],
    [Raw(encode_event({"error": {"code": 500, "message": "late"}}))],
    [Raw('data: {"cho'), Cut()],
]
_TOKEN_PATTERN = re.compile(r"call\d+\.(?P<attempt>\d+(?:ok|faulty))\.\d ?")
_CONTINUATION_PROMPT_PREFIX = "Your reply was cut"


class FaultInjector:
    """A FakeServer request handler that returns a pseudorandom Reply, determined by `seed`, the call and the attempt.

    The prompt must be a call id such as "call7". Each token has the form "<call id>.<attempt>.<index> ", for example
    "call7.0ok.3 ". The attempt number is followed by "faulty" if a fault is injected into the stream.

    If the request has tools and no tool result, the response is a tool call. The response to a continuation request
    has the remaining tokens, and sometimes repeats the earlier tokens first. `intervals` holds the possible delays
    between steps, in seconds.
    """

    def __init__(self, seed, intervals=(0, 0, 0.001)):
        self._seed = seed
        self._intervals = intervals
        self._attempt_counters = defaultdict(itertools.count)

    def __call__(self, request):
        """Return a pseudorandom Reply for the call id in `request`: an HTTP error, or output with an optional fault."""
        body = request.body.decode()
        is_streaming = request.json.get("stream")
        call_id = re.search(r"call\d+", body)[0]
        attempt_number = next(self._attempt_counters[call_id])
        rng = random.Random(f"{self._seed}/{call_id}/{attempt_number}")
        if rng.random() < 0.12:
            status = rng.choice([400, 401, 408, 429, 500, 503])
            return Reply.error(status, retry_after=rng.choice([None, 0.005]))

        fault = rng.choice(STREAM_FAULTS) if rng.random() < 0.25 else []
        attempt_label = f"{attempt_number}{'faulty' if fault and is_streaming else 'ok'}"
        history = body.partition(_CONTINUATION_PROMPT_PREFIX)[0]
        earlier_tokens = [f"{match[0].strip()} " for match in _TOKEN_PATTERN.finditer(history)]
        steps = [f"{call_id}.{attempt_label}.{index} " for index in range(len(earlier_tokens), TOKENS_PER_RESPONSE)]
        if rng.random() < 0.3:
            steps = earlier_tokens + steps
        if request.json.get("tools") and TOOL_RESULT not in body:
            steps = [Tool(TOOL_NAME, {"call_id": call_id})]

        insertion_index = rng.randrange(len(steps) + 1)
        if fault and is_streaming:
            steps[insertion_index:insertion_index] = fault
        elif fault:
            steps = rng.choice(CONNECTION_FAULTS)
        elif rng.random() < 0.2:
            steps.insert(insertion_index, Pause(rng.random() / 30))
        return Reply(*steps, interval=rng.choice(self._intervals), chunked=rng.random() < 0.9)


def assert_valid_text(call_id, text, *, is_complete, allows_continuation):
    """Assert that `text` consists of the tokens of `call_id`, with consecutive indexes that start at 0.

    Unless `allows_continuation` is true, all tokens must come from one attempt. If `is_complete` is true, `text` must
    have TOKENS_PER_RESPONSE tokens, and the last token must come from an attempt without a fault.
    """
    attempt_labels = [match["attempt"] for match in _TOKEN_PATTERN.finditer(text)]
    expected_text = "".join(f"{call_id}.{label}.{index} " for index, label in enumerate(attempt_labels))
    assert text == expected_text, (call_id, text)
    if not allows_continuation:
        assert len(set(attempt_labels)) <= 1, text
    if is_complete:
        assert len(attempt_labels) == TOKENS_PER_RESPONSE, (call_id, text)
        assert attempt_labels[-1].endswith("ok"), (call_id, text)
