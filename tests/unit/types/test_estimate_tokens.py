"""Tests of the public token estimator."""

import pytest

from sse_chat import ChatRequest, ConfigError, estimate_tokens

from ...support.protocols import build_message

TOOL_CALL = {"id": "c1", "function": {"name": "find", "arguments": {"a": 10}}}
IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@pytest.mark.parametrize(
    ("prompt", "expected_count"),
    [
        ("", 0),
        ([], 0),
        ("a" * 40, 14),
        ("你好吗", 6),
        ((build_message("system", "ab"), build_message("user", "cd")), 9),
        ([build_message("assistant", None, tool_calls=[TOOL_CALL])], 7),
        ([build_message("user", [{"type": "input_text", "text": "abcd"}, IMAGE_PART])], 1005),
        (ChatRequest("abcd", system="abcd"), 10),
    ],
)
def test_estimate_tokens_with_any_prompt_form_returns_expected_count(prompt, expected_count):
    assert estimate_tokens(prompt) == expected_count


def test_estimate_tokens_with_request_equals_estimated_usage(serve, tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("notes")
    assert estimate_tokens([build_message("user", [path])]) == 1004
    request = ChatRequest("Héllo", system="Be brief.", tools=[{"type": "function", "function": {"name": "find"}}])
    usage = serve("a").provider().chat(request).total_usage
    assert usage.estimated
    assert estimate_tokens(request) == usage.prompt_tokens


@pytest.mark.parametrize("prompt", [None, 0, {}, [{"content": "a"}]])
def test_estimate_tokens_with_invalid_prompt_raises_config_error(prompt):
    with pytest.raises(ConfigError):
        estimate_tokens(prompt)
