"""Tests of conversations that are cancelled or truncated at one vendor and then continued at another."""

import json
import random
import threading
from itertools import count

import pytest

from sse_chat import StreamCallback, providers
from sse_chat._protocols.history_normalization import MISSING_RESULT_TEXT
from sse_chat._provider.registry import load_vendors
from sse_chat.testing import Cut, Reply, Stall, Thinking, Tool

from ...support import sdk_types, vendor_rules
from ...support.calls import NO_RETRY, TEST_TIMEOUT, capture_result

NATIVE_PROTOCOL_PROVIDERS = [providers.Anthropic, providers.OpenAIResponses, providers.GeminiNative, providers.Bedrock]
WEIGHTED_PROVIDER_CLASSES = [
    *load_vendors().values(),
    *NATIVE_PROTOCOL_PROVIDERS * 3,
    providers.Ollama,
    providers.OpenAI,
]
WEIGHTED_SCENARIOS = ["complete", "complete", "token_limit", "disconnect", "stall", "cancel"]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("weather", "tide")]
IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
RESPONSE_FORMATS = [None, None, {"type": "json_object"}, {"type": "json_schema", "json_schema": {"schema": SCHEMA}}]


class CancellingCallback(StreamCallback):
    """A callback that records tool calls, and cancels the call at event number `cancel_at_event` (never, if 0)."""

    def __init__(self, cancel_at_event):
        self.remaining_event_count = cancel_at_event
        self.tool_calls = []
        self.handle = None
        self.handle_assigned = threading.Event()

    def on_content(self, text):
        self._count_event()

    def on_thinking(self, text):
        self._count_event()

    def on_tool_call(self, call):
        self.tool_calls.append(call)
        self._count_event()

    def _count_event(self):
        self.remaining_event_count -= 1
        if self.remaining_event_count == 0 and self.handle_assigned.wait(TEST_TIMEOUT):
            self.handle.cancel()


class RandomConversation:
    """A conversation generated from `seed`, in which each call uses a random provider class and scenario."""

    def __init__(self, seed, serve):
        self.rng = random.Random(seed)
        self.marker_numbers = count()
        self.next_reply = None
        self.server = serve(lambda request: self.next_reply)
        self.history = []
        self.expected_markers = []
        self.missing_result_count = 0

    def create_marker(self):
        """Append a unique string to `expected_markers` and return it. Each later request must contain it once."""
        marker = f"word{next(self.marker_numbers)}."
        self.expected_markers.append(marker)
        return marker

    def generate_content(self):
        marker = self.create_marker()
        return self.rng.choice([marker, marker, [{"type": "text", "text": marker}, IMAGE_PART]])

    def append_user_message(self):
        if self.rng.random() < 0.2:
            self.history.append({"role": self.rng.choice(["system", "developer"]), "content": self.create_marker()})
        third_party_fields = self.rng.choice([{}, {}, {"name": None, "tool_calls": None, "id": 7}])
        self.history.append({"role": "user", "content": self.generate_content(), **third_party_fields})

    def append_tool_results(self, tool_calls):
        """Append a result for all or half of `tool_calls`, in random order, and return the number of results."""
        call_count = len(tool_calls)
        result_count = self.rng.choice([call_count, call_count, call_count // 2])
        for call in self.rng.sample(tool_calls, result_count):
            self.history.append({"role": "tool", "tool_call_id": call.id, "content": self.generate_content()})
        self.missing_result_count += call_count - result_count
        return result_count

    def generate_reply_steps(self):
        thinking_steps = [Thinking("Hm.")] * self.rng.choice([0, 1, 2])
        text_steps = self.rng.choice([[], [" "], ["Well,", " yes.\n"]])
        call_ids = self.rng.choice([[], [], [""], ["", ""], ["call_0"], ["functions.weather:0", "x" * 70]])
        tool_steps = [Tool(self.rng.choice(["weather", "tide"]), {"city": "Oslo"}, id=call_id) for call_id in call_ids]
        return [*thinking_steps, *text_steps, *tool_steps]

    def generate_reply(self, steps, scenario):
        partial_steps = steps[: self.rng.randint(0, len(steps))]
        if scenario == "disconnect":
            return Reply(*partial_steps, Cut())
        if scenario == "stall":
            return Reply(*partial_steps, Stall())
        return Reply(*steps, finish_reason="length" if scenario == "token_limit" else "stop")

    def generate_options(self):
        return {
            "tools": self.rng.choice([TOOLS, TOOLS, None]),
            "response_format": self.rng.choice(RESPONSE_FORMATS),
            "system": self.rng.choice([None, "Be brief."]),
            "thinking": self.rng.choice([None, True, "high"]),
        }

    def run_call(self):
        """Run one call with a random provider and scenario, and append its messages and tool results to `history`.

        Returns:
            Whether `history` now ends in a tool result.
        """
        steps = self.generate_reply_steps()
        provider_class = self.rng.choice(WEIGHTED_PROVIDER_CLASSES)
        scenario = self.rng.choice(WEIGHTED_SCENARIOS)
        self.next_reply = self.generate_reply(steps, scenario)
        options = self.generate_options()
        callback = CancellingCallback(self.rng.choice([1, 2, 3, 4]) if scenario == "cancel" else 0)
        request_number = len(self.server.requests) + 1
        with self.server.provider(provider_class, retry=NO_RETRY) as provider:
            callback.handle = provider.stream_chat(self.history, callback, **options)
            callback.handle_assigned.set()
            request = self.server.wait_for_request(request_number)
            if scenario == "stall":
                callback.handle.wait(0.005)  # Only varies the time of cancellation; no assertion depends on it.
                callback.handle.cancel()
            result, _ = capture_result(callback.handle.result)
        self.validate_request(provider_class, request)
        assert list(result.tool_calls) == callback.tool_calls
        self.history += json.loads(json.dumps(result.messages))
        result_count = self.append_tool_results(callback.tool_calls)
        return result_count > 0

    def validate_request(self, provider_class, request):
        vendor_rules.validate_request_body(provider_class, request.json)
        body_text = request.body.decode()
        assert [marker for marker in self.expected_markers if body_text.count(marker) != 1] == []
        assert body_text.count(MISSING_RESULT_TEXT) == self.missing_result_count
        assert "provider_state" not in body_text


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_providers_with_random_cross_vendor_conversation_send_valid_requests(serve, first_seed):
    for seed in range(first_seed, first_seed + 50):
        print("seed", seed)
        conversation = RandomConversation(seed, serve)
        ends_in_tool_result = False
        for _ in range(7):
            if not ends_in_tool_result or conversation.rng.random() < 0.4:
                conversation.append_user_message()
            ends_in_tool_result = conversation.run_call()
        conversation.server.close()


@pytest.mark.parametrize(
    ("validate_body", "body"),
    [
        (sdk_types.validate_completions_body, {"model": "m", "messages": [{"role": "user", "content": "a", "id": 1}]}),
        (sdk_types.validate_responses_body, {"model": "m", "input": [{"type": "function_call", "name": "f"}]}),
        (
            sdk_types.validate_messages_body,
            {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": [IMAGE_PART]}]},
        ),
        (sdk_types.validate_ollama_body, {"model": "m", "messages": [{"role": "user", "content": [IMAGE_PART]}]}),
        (sdk_types.validate_gemini_body, {"contents": [{"role": "user", "parts": [IMAGE_PART]}]}),
        (sdk_types.validate_converse_body, {"messages": [{"role": "user", "content": [IMAGE_PART]}]}),
    ],
)
def test_sdk_type_validator_with_invalid_body_fails_validation(validate_body, body):
    with pytest.raises(Exception, match=r"(?i)assert|validation|'m'"):
        validate_body(body)
