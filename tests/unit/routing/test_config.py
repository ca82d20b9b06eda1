"""Tests of `Router.from_toml`: parsing and validation of the configuration file."""

import pytest

from sse_chat import ConfigError, DeadlineError, Router
from sse_chat.testing import Cut, Reply, Stall

# Users have configuration files in this format, so later versions must still accept this text.
CONFIG_TEMPLATE = """
default = "fast"
thinking = "careful"

[providers.cloud]  # 首选
model = "BaiLian/qwen-plus"
base_url = "{cloud}"
api_key_env = "CLOUD_KEY"
max_concurrency = 2
headers = {{ X-Team = "a" }}
verify = "ca.pem"
retry = {{ attempts = 1 }}

[providers.local]
model = "ollama/qwen3"
base_url = "{local}"
think_tags = true
timeouts = {{ idle = 7 }}

[tiers]
fast = ["cloud", "local"]
careful = ["local"]

[timeouts]
total = false

[retry]
backoff = 0.1

[breaker]
failures = 1

[executor]
max_workers = 3
"""


def capture_config_error(directory, config_text):
    """Write `config_text` to router.toml in `directory`, and return the message of the ConfigError from loading it."""
    config_path = directory / "router.toml"
    config_path.write_text(config_text)
    with pytest.raises(ConfigError, match=r"router\.toml") as exception_info:
        Router.from_toml(config_path)
    return str(exception_info.value)


def parse_key_paths(error_message):
    """Return the sorted key paths in `error_message`, which has a heading and then one line for each error."""
    return sorted(line.split(":")[0].strip() for line in error_message.splitlines()[1:])


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [pytest.param("utf-8", "\n", id="utf8_lf"), pytest.param("utf-8-sig", "\r\n", id="utf8_bom_crlf")],
)
def test_from_toml_with_each_bom_and_newline_style_loads_config(serve, tmp_path, monkeypatch, encoding, newline):
    cloud_server = serve(Reply.error(500), tls=True)
    local_server = serve("<think>t</think>a")
    monkeypatch.setenv("CLOUD_KEY", "sk-cloud")
    (tmp_path / "ca.pem").write_bytes(cloud_server.ca_file.read_bytes())
    config_path = tmp_path / "router.toml"
    config_text = CONFIG_TEMPLATE.format(cloud=cloud_server.url, local=local_server.url)
    config_path.write_text(config_text, encoding, newline=newline)

    router = Router.from_toml(config_path)
    assert router.chat("hi", thinking=True).provider == "local"
    assert cloud_server.requests == []
    assert router.chat("hi").content == "a"
    headers = cloud_server.requests[0].headers
    assert headers["authorization"] == "Bearer sk-cloud"
    assert headers["x-team"] == "a"
    assert router.health()["cloud"].state == "open"
    assert router.executor.max_workers == 3


def test_from_toml_with_invalid_config_reports_each_error_once_with_key_path(serve, tmp_path):
    base_url = serve().url
    error_message = capture_config_error(
        tmp_path,
        f"""
        default = "quick"
        colour = 1
        breaker = {{ failures = 0 }}
        tiers = {{ fast = ["a", "z"], deep = "a" }}
        [providers]
        a = {{ model = "olama/x", base_url = "localhost", timeouts = {{ idel = 1, total = "1" }} }}
        b = {{ model = "groq/x", base_url = "{base_url}", api_key = "sk-planted", think_tags = "yes" }}
        c = {{ base_url = "{base_url}", api_key_env = "sk-planted" }}
        d = {{ model = "openai/x", base_url = "{base_url}", api_key_env = "NOT_SET_ANYWHERE" }}
        e = 1
        """,
    )
    assert parse_key_paths(error_message) == [
        "breaker.failures",
        "colour",
        "default",
        "providers.a.base_url",
        "providers.a.model",
        "providers.a.timeouts.idel",
        "providers.a.timeouts.total",
        "providers.b",
        "providers.b.api_key",
        "providers.b.think_tags",
        "providers.c.api_key_env",
        "providers.c.model",
        "providers.d.api_key_env",
        "providers.e",
        "tiers.deep",
        "tiers.fast",
    ]
    assert "GROQ_API_KEY" in error_message
    assert "NOT_SET_ANYWHERE" in error_message
    assert "sk-planted" not in error_message


def test_from_toml_with_unusable_file_raises_config_error(tmp_path):
    assert "line 2" in capture_config_error(tmp_path, "\nmodel = ollama")
    assert "[providers.local]" in capture_config_error(tmp_path, "")
    utf16_path = tmp_path / "utf16.toml"
    utf16_path.write_text("", "utf-16")
    with pytest.raises(ConfigError, match="save it as UTF-8"):
        Router.from_toml(utf16_path)
    with pytest.raises(ConfigError, match="can't read"):
        Router.from_toml(tmp_path / "missing.toml")


def test_from_toml_with_resilience_settings_enables_rate_limits_hedging_and_continuation(
    serve, tmp_path, monkeypatch, redis_server
):
    stalled_server = serve(Reply(Stall()))
    truncating_server = serve(Reply("One", Cut()))
    last_server = serve(" two")
    monkeypatch.setenv("SHARED_REDIS_URL", redis_server.url)
    config_path = tmp_path / "router.toml"
    config_path.write_text(f"""
        hedge = 0.05
        continue_on_cut = true
        timeouts = {{ queue = 0.5 }}
        retry = {{ attempts = 1 }}
        rate_limits.account = {{ requests = 2, per = 600, redis_url_env = "SHARED_REDIS_URL" }}
        [providers]
        stalled = {{ model = "vllm/x", base_url = "{stalled_server.url}", rate_limit = "account" }}
        truncating = {{ model = "vllm/x", base_url = "{truncating_server.url}", rate_limit = "account" }}
        last = {{ model = "vllm/x", base_url = "{last_server.url}", rate_limit = {{ requests = 1, tokens = 9000 }} }}
        """)
    router = Router.from_toml(config_path)
    assert "".join(router.stream("hi")) == "One two"
    with pytest.raises(DeadlineError, match=r"Timeouts\.queue"):
        router.chat("hi")


def test_from_toml_with_invalid_resilience_settings_reports_key_paths(serve, tmp_path):
    base_url = serve().url
    error_message = capture_config_error(
        tmp_path,
        f"""
        hedge = "2s"
        continue_on_cut = 1
        rate_limits = {{ a = {{ rpm = 5 }}, b = {{ requests = 5, redis_url_env = "NOT_SET_ANYWHERE" }} }}
        [providers]
        x = {{ model = "ollama/x", base_url = "{base_url}", rate_limit = "c" }}
        y = {{ model = "ollama/x", base_url = "{base_url}", rate_limit = 60 }}
        z = {{ model = "ollama/x", base_url = "{base_url}", rate_limit = {{ per = 60 }} }}
        """,
    )
    assert parse_key_paths(error_message) == [
        "continue_on_cut",
        "hedge",
        "providers.x.rate_limit",
        "providers.y.rate_limit",
        "providers.z.rate_limit",
        "rate_limits.a.rpm",
        "rate_limits.b",
    ]
