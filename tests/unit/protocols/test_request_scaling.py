"""Tests of the CPU time to validate, repair and serialize a request, which must be linear in the input size."""

import base64
import random
from contextlib import suppress

import pytest

from sse_chat import ConfigError, providers
from sse_chat.wsgi import from_ui_messages

from ...support.protocols import PROTOCOL_PROVIDERS
from ...support.scaling import assert_linear_time

MESSAGE_TEXT = "lorem ipsum " * 40
USER_MESSAGE = {"role": "user", "content": "Hello"}
TOOLS = [{"type": "function", "function": {"name": "search"}}]
IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
TEXT_FILE_PART = {"type": "file", "file": {"filename": "a.txt", "file_data": "data:,a"}}


def build_tool_call(call_id):
    return {"id": call_id, "type": "function", "function": {"name": "search", "arguments": "{}"}}


def build_call_message(*call_ids):
    return {
        "role": "assistant",
        "content": MESSAGE_TEXT,
        "tool_calls": [build_tool_call(call_id) for call_id in call_ids],
    }


def build_result_message(call_id):
    return {"role": "tool", "tool_call_id": call_id, "content": MESSAGE_TEXT}


MESSAGE_BUILDERS = {
    "user": lambda index: [{"role": "user", "content": MESSAGE_TEXT, "name": f"user_{index}"}],
    "assistant": lambda index: [{"role": "assistant", "content": MESSAGE_TEXT}],
    "blank": lambda index: [{"role": "assistant", "content": " "}],
    "system": lambda index: [{"role": "system", "content": MESSAGE_TEXT}],
    "cached system": lambda index: [
        {"role": "system", "content": MESSAGE_TEXT, "cache_control": {"type": "ephemeral"}}
    ],
    "attachments": lambda index: [{"role": "user", "content": [IMAGE_PART, TEXT_FILE_PART]}],
    "call without result": lambda index: [build_call_message(f"call_{index}")],
    "result without call": lambda index: [build_result_message(f"call_{index}")],
    "repeated id": lambda index: [build_call_message("call"), build_result_message("call")],
    "colliding ids": lambda index: [build_call_message(f"call_{2 * index}", ""), build_result_message("")],
}


def assert_linear_chat_time(provider, build_history, size):
    assert_linear_time(lambda history: provider.chat(history, tools=TOOLS), build_history, size)


@pytest.mark.parametrize("provider_class", PROTOCOL_PROVIDERS)
@pytest.mark.parametrize("message_type", MESSAGE_BUILDERS)
def test_request_with_repeated_message_type_takes_linear_time(serve, provider_class, message_type):
    def build_history(repeat_count):
        build_messages = MESSAGE_BUILDERS[message_type]
        return [USER_MESSAGE, *(message for index in range(repeat_count) for message in build_messages(index))]

    assert_linear_chat_time(serve("ok", record=False).provider(provider_class), build_history, 3200)


@pytest.mark.parametrize("provider_class", PROTOCOL_PROVIDERS)
@pytest.mark.parametrize("seed", range(3))
def test_request_with_random_history_takes_linear_time(serve, provider_class, seed):
    def build_history(repeat_count):
        rng = random.Random(seed)
        builders = rng.sample(list(MESSAGE_BUILDERS.values()), 3)
        return [USER_MESSAGE, *(message for index in range(repeat_count) for message in rng.choice(builders)(index))]

    assert_linear_chat_time(serve("ok", record=False).provider(provider_class), build_history, 3200)


@pytest.mark.parametrize("provider_class", PROTOCOL_PROVIDERS)
def test_request_with_parallel_tool_calls_sharing_one_id_takes_linear_time(serve, provider_class):
    def build_history(repeat_count):
        return [
            USER_MESSAGE,
            build_call_message(*["call"] * repeat_count),
            *[build_result_message("call")] * repeat_count,
        ]

    assert_linear_chat_time(serve("ok", record=False).provider(provider_class), build_history, 3200)


FILE_FIELD_BUILDERS = {
    "no comma": lambda length: {"url": "data:" + "A" * length},
    "long media type": lambda length: {"url": "data:" + "A" * length + ",a"},
    "many parameters": lambda length: {"url": "data:a/b" + ";base64" * (length // 7) + ",AAAA"},
    "percent signs": lambda length: {"url": "data:," + "%" * length},
    "padding": lambda length: {"url": "data:;base64," + "=" * length + "A"},
    "whitespace": lambda length: {"url": "data:;base64," + base64.b64encode(b" " * length).decode()},
    "slow codec": lambda length: {"url": "data:text/plain;charset=punycode," + "a" * length + "-" + "b" * length},
    "many host labels": lambda length: {"url": "https://" + "aa." * (length // 3) + "_"},
    "long host label": lambda length: {"url": "https://a." + "a" * length + "\\"},
    "long path": lambda length: {"url": "https://example.com" + "/." * (length // 2)},
    "long filename": lambda length: {"url": "data:,a", "filename": ".tgz" * (length // 4)},
    "long mediaType": lambda length: {"url": "https://example.com/a", "mediaType": "a/" * (length // 2)},
}


@pytest.mark.parametrize("provider_class", [providers.Anthropic, providers.Bedrock])
@pytest.mark.parametrize("field_type", FILE_FIELD_BUILDERS)
def test_ui_file_part_with_long_field_takes_linear_time(serve, provider_class, field_type):
    provider = serve("ok", record=False).provider(provider_class)

    def build_ui_messages(length):
        part = {"type": "file", "mediaType": "application/pdf", **FILE_FIELD_BUILDERS[field_type](length)}
        return [{"role": "user", "parts": [part]}]

    def send_ui_messages(ui_messages):
        with suppress(ConfigError):
            provider.chat(from_ui_messages(ui_messages))

    assert_linear_time(send_ui_messages, build_ui_messages, 64_000)


def test_from_ui_messages_with_many_steps_takes_linear_time():
    def build_ui_messages(step_count):
        step_parts = [{"type": "text", "text": MESSAGE_TEXT}, {"type": "tool-search", "toolCallId": "call"}]
        return [{"role": "assistant", "parts": step_parts * step_count}]

    assert_linear_time(from_ui_messages, build_ui_messages, 8000)


def test_assert_linear_time_with_quadratic_operation_raises_assertion_error():
    with pytest.raises(AssertionError, match="size 3200 took"):
        assert_linear_time(lambda items: [items.count(item) for item in items], lambda size: list(range(size)), 3200)
