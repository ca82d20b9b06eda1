"""Tests of `sse-chat serve`."""

import re
import signal
from contextlib import ExitStack

import psutil
import pytest
from playwright.sync_api import expect

from sse_chat.testing import Reply, Stall

from ...support import model_servers
from ...support.browser import SSEClient
from ...support.calls import TEST_TIMEOUT
from ...support.command import run_command
from ...support.conversations import build_question
from ...support.network import reserve_closed_url
from .chat_page import run_serve_command, wait_for_sent_texts

POST_BODY = {"id": "chat", "message": build_question("hi")}


def build_model_arguments(base_url, model_name="m"):
    return ["-m", f"openai-compatible/{model_name}", "--base-url", base_url, "--attempts", "1"]


def test_serve_after_failure_shows_next_step_and_vendor_text(serve, open_url):
    with run_serve_command(*build_model_arguments(serve(Reply.error(401, "Bad key <b>")).url)) as server:
        chat = open_url(server.url)
        chat.send_message("hi")
        expect(chat.notice).to_have_text(re.compile("rejected the API key.*Check the key.*Bad key <b>", re.DOTALL))
        assert "AuthenticationError (401)" in server.read_log()


def test_serve_after_router_failure_lists_each_provider_error_once(serve, open_url, tmp_path):
    config_path = tmp_path / "router.toml"
    with reserve_closed_url() as closed_url:
        base_urls = {"one": serve(Reply.error(401, "Bad key")).url, "two": closed_url}
        table_template = '[providers.{}]\nmodel = "openai-compatible/m"\nbase_url = "{}"\n'
        config_path.write_text("".join(table_template.format(name, url) for name, url in base_urls.items()))
        with run_serve_command("--config", str(config_path)) as server:
            chat = open_url(server.url)
            chat.send_message("hi")
            expect(chat.notice).to_contain_text("failed. one: HTTP 401: Bad key two: Cannot connect")


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_serve_with_database_after_restart_with_other_model_keeps_text_and_names_each_model(
    serve, open_url, tmp_path, stop_signal
):
    upstream = serve(Reply("Partial", Stall()), "Again")
    database_arguments = ["--database", f"sqlite:///{tmp_path}/chat.db"]
    with run_serve_command(*build_model_arguments(upstream.url, "old"), *database_arguments) as server:
        chat = open_url(server.url)
        chat.send_message("hi")
        expect(chat.text).to_have_text("Partial")
        server.send_signal(stop_signal)
        expect(chat.notice).to_contain_text("The server stopped")
        server.wait(TEST_TIMEOUT)
    chat.get_button("Retry").click()
    expect(chat.alert).to_contain_text("cannot be reached")
    expect(chat.text).to_have_text("Partial")
    with run_serve_command(*build_model_arguments(upstream.url, "new"), *database_arguments, port=server.port):
        chat.ask_question("next")
        assert wait_for_sent_texts(upstream, 2) == ["hi", "Partial", "next"]
        for _ in ("live", "reloaded"):
            expect(chat.page.locator(".status")).to_contain_text(["/old", "/new"])
            chat.page.reload()


@pytest.mark.parametrize("action", ["question", "retry"])
def test_serve_without_database_after_kill_keeps_displayed_text_and_reports_loss(serve, open_url, action):
    upstream = serve(Reply("Partial", Stall()), "Again")
    with run_serve_command(*build_model_arguments(upstream.url, "old")) as server:
        chat = open_url(server.url)
        chat.send_message("hi")
        expect(chat.text).to_have_text("Partial")
    expect(chat.notice).to_contain_text("Reconnecting")
    chat.get_button("Stop").click()
    expect(chat.alert).to_contain_text("cannot be reached")
    with run_serve_command(*build_model_arguments(upstream.url, "new"), port=server.port):
        if action == "retry":
            chat.get_button("Retry").click()
        else:
            chat.send_message("hi")
        expect(chat.responses.locator(".markdown")).to_have_text(["Partial", "Again"])
        expect(chat.status).to_contain_text("/new")
        expect(chat.log).to_contain_text("no longer has the messages above")
        assert wait_for_sent_texts(upstream, 2) == ["hi"]


@pytest.mark.parametrize(
    ("database_url", "expected_cause"),
    [("chat.db", "a URL such as"), ("sqlite:////missing/directory/chat.db", "unable to open")],
)
def test_serve_with_unusable_database_exits_with_cause(database_url, expected_cause):
    process = run_command("serve", "--demo", "--port", "0", "--database", database_url)
    assert process.returncode == 2
    assert expected_cause in process.stderr


def test_serve_with_ollama_responds_and_recovers_from_oversized_paste(open_url):
    with model_servers.run_ollama() as base_url:
        arguments = ["-m", "ollama/smol", "--base-url", base_url, "--temperature", "0", "--max-tokens", "30"]
        with run_serve_command(*arguments) as server:
            chat = open_url(server.url)
            chat.send_message("What is the capital of France?")
            expect(chat.status).to_contain_text("ollama/smol", timeout=60_000)
            expect(chat.text).to_contain_text("Paris")
            chat.send_message("word " * 20_000)
            expect(chat.notice).to_contain_text("too long for the model", timeout=60_000)
            chat.send_message("What is the capital of Italy?")
            expect(chat.text).to_contain_text("Rome", timeout=60_000)


def test_serve_with_many_subscribers_has_bounded_thread_count(serve):
    upstream = serve(Reply("a", Stall()))
    with run_serve_command(*build_model_arguments(upstream.url)) as server, ExitStack() as exit_stack:
        http_client = SSEClient(server.port)
        exit_stack.enter_context(http_client.send_request("POST", "/api/chat", POST_BODY))
        for _ in range(40):
            response = exit_stack.enter_context(http_client.send_request("GET", "/api/chat/chat/stream"))
            assert '"start"' in next(response.events).data
        assert psutil.Process(server.pid).num_threads() < 20


def test_serve_with_cross_site_or_malformed_post_makes_no_upstream_request(serve):
    upstream = serve()
    with run_serve_command(*build_model_arguments(upstream.url)) as server:
        for headers, expected_status in (
            ({"Origin": "https://other.example"}, 403),
            ({"Origin": "null"}, 403),
            ({"Sec-Fetch-Site": "same-site"}, 403),
            ({"Host": "other.example"}, 403),
            ({"Content-Type": "text/plain"}, 415),
            ({"Content-Length": "-1"}, 400),
            ({"Content-Length": "9" * 30}, 413),
        ):
            with SSEClient(server.port).send_request("POST", "/api/chat", POST_BODY, headers) as response:
                assert response.status == expected_status, headers
    assert upstream.requests == []
