"""The measurements of the `<sse-chat>` element in headless Chromium. `origin` is unused in each."""

from contextlib import contextmanager

from sse_chat._cli.page_app import OWNER, PageApp
from sse_chat.conversations import ConversationService, MemoryConversationStore
from tests.support.chromium import launch_chromium

from .clients import ClientConfig
from .conversations import store_conversation
from .routes import start_web_server
from .scripted_model import END_MARKER, start_scripted_model

# `waitForPaint` resolves with the time of the first frame in which the element has a match for `selector`.
_INIT_SCRIPT = """
window.findElement = (selector) => document.querySelector("sse-chat")?.shadowRoot?.querySelector(selector);
window.waitForPaint = async (selector, intervalMs = 5) => {
  while (!findElement(selector)) await new Promise((resolve) => setTimeout(resolve, intervalMs));
  await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  return performance.now();
};
window.usableTime = waitForPaint("textarea");
window.longestTaskMs = 0;
new PerformanceObserver((list) => {
  longestTaskMs = Math.max(longestTaskMs, ...list.getEntries().map((entry) => entry.duration));
}).observe({ type: "longtask" });
"""
_OPEN_CONVERSATION_SCRIPT = """async () => {
  await waitForPaint("nav .title");
  const startTime = performance.now();
  findElement("nav .title").click();
  return (await waitForPaint(".response")) - startTime;
}"""
_WAIT_FOR_END_SCRIPT = """async () => {
  const running = await waitForPaint(".response.running").then(() => findElement(".response.running"));
  await new Promise((resolve) => {
    new MutationObserver(() => running.matches(".complete") && resolve()).observe(running, { attributes: true });
  });
  await waitForPaint(".response");
  return { endTime: Date.now(), longestTaskMs, text: running.querySelector(".markdown").textContent.slice(-20) };
}"""


class _TimedStore(MemoryConversationStore):
    """A store whose `end_time` is the Unix time, in seconds, at which the latest run ended."""

    def add_usage(self, run_id, owner, ended_at, usage):
        self.end_time = ended_at / 1e6


@contextmanager
def _open_page(store, round_trip_ms=0):
    """Serve `store`, load the page with a network delay of `round_trip_ms`, and yield the page and its CDP session."""
    service = ConversationService(ClientConfig(start_scripted_model()).create_provider(), store)
    url = start_web_server(PageApp(service))
    with launch_chromium() as browser:
        page = browser.new_page()
        page.add_init_script(_INIT_SCRIPT)
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable", {"timeDomain": "threadTicks"})
        if round_trip_ms:
            conditions = {"offline": False, "latency": round_trip_ms, "downloadThroughput": -1, "uploadThroughput": -1}
            session.send("Network.enable")
            session.send("Network.emulateNetworkConditions", conditions)
        page.goto(url)
        yield page, session


def _get_cpu_time(session):
    return next(
        item["value"] for item in session.send("Performance.getMetrics")["metrics"] if item["name"] == "ThreadTime"
    )


def measure_page_load(origin, round_trip_ms):
    """Return the seconds until the input is usable, with an empty cache and on a reload, and the size of the page."""
    with _open_page(MemoryConversationStore(), round_trip_ms) as (page, _):
        load_time = page.evaluate("usableTime") / 1000
        sizes = page.evaluate("""performance.getEntries()
            .filter((entry) => entry.entryType === "navigation" || entry.name.includes("/_ui/"))
            .map((entry) => entry.encodedBodySize)""")
        page.reload()
        reload_time = page.evaluate("usableTime") / 1000
    return {"load_time": load_time, "reload_time": reload_time, "request_count": len(sizes), "byte_count": sum(sizes)}


def measure_response(origin, prompt, message_count=0):
    """Open a conversation of `message_count` messages, if it is not 0, and send `prompt`. Return durations in seconds.

    `lag` is the time from the end of the run on the server until the browser has painted the whole response.
    """
    store = _TimedStore()
    if message_count:
        store_conversation(store, message_count, OWNER)
    with _open_page(store) as (page, session):
        open_time = page.evaluate(_OPEN_CONVERSATION_SCRIPT) / 1000 if message_count else 0
        page.get_by_label("Message", exact=True).fill(prompt)
        start_time = page.evaluate("longestTaskMs = 0, Date.now()")
        start_cpu_time = _get_cpu_time(session)
        page.keyboard.press("Enter")
        state = page.evaluate(_WAIT_FOR_END_SCRIPT)
        cpu_time = _get_cpu_time(session) - start_cpu_time
    assert state["text"].endswith(END_MARKER)
    return {
        "open_time": open_time,
        "cpu_share": cpu_time * 1000 / (state["endTime"] - start_time),
        "lag": state["endTime"] / 1000 - store.end_time,
        "longest_task": state["longestTaskMs"] / 1000,
    }
