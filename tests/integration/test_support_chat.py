"""Tests of the code in docs/support-chat.md, on gunicorn and PostgreSQL, with the real `ai` package and React."""

import ast
import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from sse_chat.testing import Reply, Stall, Wait

from ..support.calls import TEST_TIMEOUT, wait_until
from ..support.chromium import launch_chromium
from ..support.conversations import build_question
from ..support.docs import find_code_blocks
from ..support.postgres import postgres_server  # noqa: F401
from ..support.programs import posix_only, skip_or_fail_test
from ..support.support_app import (
    FRAMEWORKS,
    PAGE_PATH,
    Customer,
    ScriptedModel,
    SupportProject,
    load_documented_files,
)
from ..support.use_chat import PACKAGE_DIRECTORY, summarize_parts

pytestmark = posix_only
MODEL_AND_TOOL_NAMES = ("Order", "get_order_status", "refund_order")
(COMPONENT_SOURCE,) = find_code_blocks(PAGE_PATH, "jsx")
RENDER_SOURCE = """
import { StrictMode } from "react";
import { createRoot } from "react-dom/client";

function EffectCounter() {
  useEffect(() => { window.effectCount = (window.effectCount ?? 0) + 1; }, []);
}

createRoot(document.querySelector("div")).render(
  <StrictMode><EffectCounter /><SupportChat id="chat-1" headers={window.csrfHeaders} /></StrictMode>,
);
"""


@pytest.fixture(scope="module", params=FRAMEWORKS)
def server(request, tmp_path_factory, postgres_server):  # noqa: F811
    with ScriptedModel() as upstream:
        project = SupportProject(request.param, tmp_path_factory.mktemp("shop"), postgres_server, upstream)
        with project.run_server(worker_count=3) as server:
            yield server
            assert "Traceback" not in server.master.read_log()


@pytest.fixture
def customer(server):
    return Customer(server)


@pytest.fixture(scope="module")
def page_html():
    """Return a page that renders the documented component in StrictMode, with React's development build."""
    esbuild_path = PACKAGE_DIRECTORY / "node_modules/.bin/esbuild"
    if not esbuild_path.exists():
        skip_or_fail_test("esbuild is not installed: run npm install --prefix tests/integration/use_chat")
    command = [esbuild_path, "--bundle", "--loader=jsx", "--jsx=automatic"]
    script = subprocess.check_output(command, input=COMPONENT_SOURCE + RENDER_SOURCE, cwd=PACKAGE_DIRECTORY, text=True)
    return f'<!doctype html><link rel="icon" href="data:,"><div></div><script>{script}</script>'


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, page_html, customer):
    """Yield the page, in which `customer` is logged in. An uncaught error or a React warning fails the test."""
    (customer.server.project.directory / "page.html").write_text(page_html)
    origin = f"http://127.0.0.1:{customer.server.port}"
    errors = []
    with browser.new_context() as context:
        context.add_cookies([{"name": name, "value": value, "url": origin} for name, value in customer.cookies.items()])
        context.add_init_script(f"window.csrfHeaders = {json.dumps(customer.csrf_headers)}")
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.goto(f"{origin}/page")
        yield page
    assert errors == []


def send_question(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


def wait_until_idle(page, expected_status, expected_texts):
    """Wait until `page` accepts input, and shows messages with `expected_texts`, the last with `expected_status`."""
    expect(page.locator("article").last).to_have_attribute("data-status", expected_status)
    expect(page.get_by_label("Message")).to_be_enabled()
    expect(page.locator("article")).to_have_text(expected_texts)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_documented_app_without_imports_models_and_tools_has_at_most_30_lines(framework):
    line_count = sum(
        node.end_lineno - node.lineno + 1
        for source in load_documented_files(framework).values()
        for node in ast.parse(source).body
        if not isinstance(node, ast.Import | ast.ImportFrom) and getattr(node, "name", "") not in MODEL_AND_TOOL_NAMES
    )
    assert 0 < line_count <= 30


def test_documented_component_without_rendering_has_at_most_10_lines():
    lines = [line for line in COMPONENT_SOURCE.splitlines() if line and not line.startswith("import ")]
    assert lines[0].startswith("export function SupportChat")
    assert len(lines[1 : lines.index("  return (")]) <= 10
    assert max(map(len, lines)) <= 120


def test_approval_in_another_worker_refunds_once_and_reload_equals_live_messages(server, customer):
    customer.set_model_replies(Reply("Checking.", customer.lookup_call), Reply(customer.refund_call), "Done.")
    with customer.open_chat() as chat:
        with server.route_to_worker(0):
            state = chat.send_message(customer.question).wait_until_finished()
        assert summarize_parts(state)[-1] == ("tool-refund_order", "approval-requested")
        assert customer.list_started_tools() == ["get_order_status"]
        with server.route_to_worker(1):
            assert customer.fetch_messages() == state["messages"]
            state = chat.respond_to_approval("refund_1", True).wait_until_finished()
    assert summarize_parts(state)[-2:] == [("tool-refund_order", "(Not shown.)"), ("text", "Done.")]
    with server.route_to_worker(2):
        assert customer.fetch_messages() == state["messages"]
        assert customer.fetch_status() == "complete"
        customer.set_model_replies(Reply(customer.lookup_call), "It is refunded.")
        with customer.open_chat() as chat:
            chat.send_message("And now?").wait_until_finished()
    assert customer.list_tool_results() == ["delivered", "Refunded.", "refunded"]
    assert customer.list_started_tools() == ["get_order_status", "refund_order", "get_order_status"]


def test_resume_and_stop_in_other_workers_end_both_streams_with_stored_message(server, customer):
    resume_event = threading.Event()
    customer.set_model_replies(Reply(customer.lookup_call), Reply("It is", Wait(resume_event), " here", Stall()))
    with customer.open_chat() as first_chat:
        with server.route_to_worker(0):
            first_chat.send_message(customer.question).wait_for_text("It is")
        with customer.open_chat() as second_chat:
            with server.route_to_worker(1):
                second_chat.resume_stream().wait_for_text("It is")
            assert not Customer(server).stop_response()
            resume_event.set()
            second_chat.wait_for_text("It is here")
            with server.route_to_worker(2):
                assert customer.stop_response()
            state = second_chat.wait_until_finished()
        assert first_chat.wait_until_finished()["messages"] == state["messages"] == customer.fetch_messages()
    assert summarize_parts(state) == [("tool-get_order_status", "(Not shown.)"), ("text", "It is here")]
    assert customer.fetch_status() == "stopped"
    assert customer.list_model_requests()[-1].client_left.wait(TEST_TIMEOUT)


def test_stop_during_refund_stores_its_result(customer):
    customer.set_model_replies(Reply(customer.refund_call), "Yes.")
    customer.refund_block_file.touch()
    with customer.open_chat() as chat:
        chat.send_message(customer.question).wait_until_finished()
        chat.respond_to_approval("refund_1", True)
        wait_until(customer.list_started_tools)
        assert customer.stop_response()
        customer.refund_block_file.unlink()
        assert chat.wait_until_finished()["messages"] == customer.fetch_messages()
        assert customer.fetch_status() == "stopped"
        chat.send_message("Is it refunded?").wait_until_finished()
    assert customer.list_tool_results() == ["Refunded."]


def test_concurrent_posts_of_one_question_call_model_once(customer):
    customer.set_model_replies("Done.")
    barrier = threading.Barrier(3)

    def post_question(_):
        barrier.wait(TEST_TIMEOUT)
        return customer.send_request("POST", "", {"id": "chat-1", "messages": [build_question(customer.question)]})[0]

    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(post_question, range(3))) == [200, 409, 409]
    assert len(customer.list_model_requests()) == 1


def test_component_in_strict_mode_approves_resumes_stops_and_denies(page, customer):
    resume_event = threading.Event()
    customer.set_model_replies(Reply(customer.refund_call), Reply("It is", Wait(resume_event), " done", Stall()))
    send_question(page, customer.question)
    assert page.evaluate("window.effectCount") == 2
    expect(page.get_by_role("button", name="Approve")).to_be_enabled()
    page.reload()
    page.get_by_role("button", name="Approve").click()
    expect(page.locator("article")).to_have_text([customer.question, "It is"])

    resume_urls = []
    page.on("request", lambda request: request.url.endswith("/stream") and resume_urls.append(request.url))
    page.reload()
    expect(page.locator("article")).to_have_text([customer.question, "It is"])
    resume_event.set()
    expect(page.locator("article")).to_have_text([customer.question, "It is done"])
    page.get_by_role("button", name="Stop").click()
    wait_until_idle(page, "stopped", [customer.question, "It is done"])
    assert len(resume_urls) == 1

    customer.set_model_replies(Reply(customer.refund_call), "Cancelled.")
    send_question(page, "Again.")
    page.get_by_role("button", name="Deny").click()
    wait_until_idle(page, "complete", [customer.question, "It is done", "Again.", "Cancelled."])
    assert customer.list_started_tools() == ["refund_order"]


def test_component_with_response_finished_between_load_and_resume_shows_final_message(page, customer):
    resume_event = threading.Event()
    customer.set_model_replies(Reply("It is", Wait(resume_event), " done"))
    send_question(page, customer.question)
    expect(page.locator("article")).to_have_text([customer.question, "It is"])

    def finish_response_before_resume(route):
        resume_event.set()
        wait_until(lambda: customer.fetch_status() == "complete")
        route.continue_()

    page.route("**/stream", finish_response_before_resume)
    with page.expect_response("**/stream") as resume_response:
        page.reload()
    assert resume_response.value.status == 204
    wait_until_idle(page, "complete", [customer.question, "It is done"])
