"""Tests of argument validation, which raises a ConfigError with the correction before any request is sent."""

import pytest

from sse_chat import BreakerPolicy, ClosedError, ConfigError, RetryPolicy, Timeouts, providers

NAN = float("nan")


@pytest.mark.parametrize(
    ("prompt", "options", "expected_message"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        (None, {}, "string"),
        ({"role": "user", "content": "hi"}, {}, "list"),
        (["hi"], {}, r"messages\[0\]"),
        ([{"role": "usr", "content": "hi"}], {}, "did you mean 'user'"),
        ([{"role": "user"}], {}, "content"),
        ([{"role": "tool", "content": "x"}], {}, "tool_call_id"),
        ([{"role": "user", "content": {1}}], {}, "JSON"),
        ([{"role": "assistant", "tool_calls": [{"id": "1"}]}], {}, "tool call"),
        ([{"role": "assistant", "content": "a", "provider_state": {"blocks": [1]}}], {}, "damaged"),
        ("\ud800", {}, "surrogate"),
        ("hi", {"temprature": 1}, "did you mean 'temperature'"),
        ("hi", {"temperature": NAN}, "temperature"),
        ("hi", {"temperature": "0.5"}, "temperature"),
        ("hi", {"top_p": 2}, "top_p"),
        ("hi", {"max_tokens": 0}, "max_tokens"),
        ("hi", {"max_tokens": True}, "max_tokens"),
        ("hi", {"stop": [1]}, "stop"),
        ("hi", {"thinking": "lots"}, "effort"),
        ("hi", {"tools": [{"name": "f"}]}, r"tools\[0\]"),
        ("hi", {"tool_choice": "f"}, "tool_choice"),
        ("hi", {"response_format": "json"}, "json_object"),
        ("hi", {"extra_body": {"x": object()}}, "JSON"),
        ("hi", {"extra_body": {"x": [NAN]}}, "NaN"),
        ("hi", {"extra_body": {"n": 2}}, "several"),
        ("hi", {"headers": {"X": "a\r\nY: b"}}, "one line"),
        ("hi", {"timeouts": 5}, "Timeouts"),
        ("hi", {"tier": "fast"}, "Router"),
    ],
)
@pytest.mark.parametrize("method_name", ["chat", "stream_chat", "stream"])
def test_call_with_invalid_argument_raises_config_error(serve, method_name, prompt, options, expected_message):
    server = serve()
    with pytest.raises(ConfigError, match=expected_message):
        getattr(server.provider(), method_name)(prompt, **options)
    assert server.requests == []


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"api_key": None}, "DASHSCOPE_API_KEY"),
        ({"api_key": " \n"}, "DASHSCOPE_API_KEY"),
        ({"api_key": "sk-a\nb"}, "line break"),
        ({"api_key": "sk-密钥"}, "non-ASCII"),
        ({"base_url": "localhost:11434/v1"}, "http://"),
        ({"base_url": "http://127.0.0.1:port/v1"}, "port"),
        ({"base_url": "http://me:pw@127.0.0.1/v1"}, "password"),
        ({"headers": {"X": "a\r\nY: b"}}, "one line"),
        ({"proxies": {"all": "socks5://127.0.0.1:1"}}, "SOCKS"),
        ({"verify": "/no/such/file"}, "does not exist"),
        ({"max_concurrency": 0}, "max_concurrency"),
        ({"think_tags": "false"}, "True or False"),
        ({"retry": 3}, "RetryPolicy"),
        ({"timeout": 3}, "did you mean 'timeouts'"),
        ({"observers": [1]}, "observers"),
    ],
)
def test_provider_with_invalid_argument_raises_config_error(serve, arguments, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        serve().provider(providers.BaiLian, **arguments)


async def handle_content_async(text):
    pass


@pytest.mark.parametrize("callback", ["text", handle_content_async, providers.Ollama])
def test_stream_chat_with_invalid_callback_raises_config_error(serve, callback):
    with pytest.raises(ConfigError, match="callback"):
        serve().provider().stream_chat("hi", callback)


@pytest.mark.parametrize(
    "create_instance",
    [
        lambda: Timeouts(idle=0),
        lambda: Timeouts(total=NAN),
        lambda: RetryPolicy(attempts=0),
        lambda: BreakerPolicy(cooldown=-1),
        lambda: providers.OpenAICompatible("m"),
        lambda: providers.AzureOpenAI("m", api_key="k"),
        lambda: providers.Ollama(" ", base_url="http://127.0.0.1:1"),
    ],
)
def test_constructor_with_invalid_setting_raises_value_error(create_instance):
    with pytest.raises(ValueError, match=r"must be|needs"):
        create_instance()


def test_stream_chat_with_unsupported_input_raises_config_error_synchronously(serve):
    with pytest.raises(ConfigError, match="stop"):
        serve().provider(providers.OpenAIResponses).stream_chat("hi", stop="x")
    with pytest.raises(ConfigError, match="user message"):
        serve().provider(providers.Anthropic).stream_chat([{"role": "system", "content": "a"}])


@pytest.mark.parametrize(
    "raw_api_key", ["sk-abc\n", " sk-abc\r\n", "\ufeffsk-abc", '"sk-abc"', "Bearer sk-abc", lambda: "sk-abc\n"]
)
def test_provider_with_extraneous_characters_in_api_key_normalizes_key(serve, raw_api_key):
    server = serve()
    server.provider(api_key=raw_api_key).chat("hi")
    assert server.requests[0].headers["Authorization"] == "Bearer sk-abc"


def test_call_on_closed_provider_raises_closed_error(serve):
    with serve().provider() as provider:
        pass
    for send_prompt in (provider.chat, provider.stream_chat, provider.stream):
        with pytest.raises(ClosedError):
            send_prompt("hi")


@pytest.mark.parametrize(
    ("provider_class", "state_fields"),
    [
        (providers.Anthropic, {"blocks": [1]}),
        (providers.OpenAIResponses, {"items": 1}),
        (providers.Groq, {"thinking": 1}),
    ],
)
def test_stream_chat_with_malformed_provider_state_raises_config_error(serve, provider_class, state_fields):
    message = {"role": "assistant", "content": "a", "provider_state": {"vendor": provider_class.name, **state_fields}}
    with pytest.raises(ConfigError, match="damaged"):
        serve().provider(provider_class).stream_chat([{"role": "user", "content": "hi"}, message])
