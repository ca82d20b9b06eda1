"""Tests of scrolling, small windows and colors."""

import threading

import pytest
from playwright.sync_api import expect

from sse_chat import FunctionTool, ToolLoop
from sse_chat.testing import Cut, Reply, Stall, Thinking, Tool, Wait

from ...support.calls import wait_until

PHONE_OPTIONS = {"viewport": {"width": 320, "height": 568}, "has_touch": True, "is_mobile": True}
MIN_CONTRAST_RATIO = 4.5
# Returns the text and the WCAG contrast ratio of each visible element that has text of its own.
CONTRAST_SCRIPT = """(host) => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    function computeLuminance(colors) {
        for (const color of colors) {
            canvas.fillStyle = color;
            canvas.fillRect(0, 0, 1, 1);
        }
        const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map((byte) =>
            byte / 255 <= 0.04045 ? byte / 255 / 12.92 : ((byte / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
    }
    return [...host.shadowRoot.querySelectorAll("*")].flatMap((element) => {
        const text = element.placeholder || [...element.childNodes].find((node) => node.data?.trim())?.data;
        if (!text || !element.checkVisibility()) return [];
        const backgrounds = [];
        for (let ancestor = element; ancestor; ancestor = ancestor.parentElement ?? ancestor.getRootNode().host) {
            backgrounds.unshift(getComputedStyle(ancestor).backgroundColor);
        }
        const color = getComputedStyle(element, element.placeholder ? "::placeholder" : null).color;
        const luminances = [computeLuminance(backgrounds), computeLuminance([...backgrounds, color])];
        return [[text, Math.max(...luminances) / Math.min(...luminances)]];
    });
}"""


def get_distance_to_end(chat):
    return chat.log.evaluate("(log) => log.scrollHeight - log.scrollTop - log.clientHeight")


def get_scroll_top(chat):
    return chat.log.evaluate("(log) => log.scrollTop")


def is_scroll_position_stable(chat):
    scroll_top = get_scroll_top(chat)
    chat.page.wait_for_timeout(300)
    return get_scroll_top(chat) == scroll_top


def swipe_down(chat):
    session = chat.page.context.new_cdp_session(chat.page)
    session.send("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": [{"x": 160, "y": 150}]})
    for y in range(160, 300, 20):
        session.send("Input.dispatchTouchEvent", {"type": "touchMove", "touchPoints": [{"x": 160, "y": y}]})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    # A real tap would cancel the momentum of the swipe, but Playwright's mouse click does not.
    wait_until(lambda: is_scroll_position_stable(chat))


def scroll_up(chat, input_method):
    match input_method:
        case "PageUp":
            expect(chat.input).to_be_focused()
            chat.page.keyboard.press("PageUp")
        case "ArrowUp":
            chat.log.press("ArrowUp")
        case "wheel":
            chat.page.mouse.move(500, 300)
            chat.page.mouse.wheel(0, -5)
        case "selection":
            chat.text.evaluate("(text) => getSelection().selectAllChildren(text.children[0])")
        case "touch":
            swipe_down(chat)


@pytest.mark.parametrize("input_method", ["PageUp", "ArrowUp", "wheel", "selection", "touch"])
def test_auto_scroll_after_user_input_is_suspended_until_jump_to_latest(serve, open_chat, input_method):
    context_options = PHONE_OPTIONS if input_method == "touch" else {}
    chat = open_chat(serve(Reply(*["line\n\n"] * 6000, interval=0.01)), **context_options)
    chat.send_message("hi")
    wait_until(lambda: get_scroll_top(chat) > 1000)
    expect(chat.get_button("Jump to latest")).to_be_hidden()
    scroll_up(chat, input_method)
    wait_until(lambda: get_distance_to_end(chat) > 1500)

    if input_method == "ArrowUp":
        chat.page.keyboard.press("End")
    else:
        chat.get_button("Jump to latest").click()
    scroll_top = get_scroll_top(chat)
    wait_until(lambda: get_scroll_top(chat) > scroll_top + 500 and get_distance_to_end(chat) < 2)
    expect(chat.get_button("Jump to latest")).to_be_hidden()
    chat.get_button("Stop").click()
    expect(chat.status).to_contain_text("Stopped")


def test_code_block_on_update_preserves_selection_and_scroll_position(serve, open_chat):
    resume_event = threading.Event()
    chat = open_chat(serve(Reply("```\nfirst" + " wide" * 100, Wait(resume_event), " more\nlast\n```\n\nEnd")))
    chat.send_message("hi")
    code_block = chat.text.locator("pre")
    code_block.evaluate("""(element) => {
        const textNode = element.querySelector("code").firstChild;
        getSelection().setBaseAndExtent(textNode, 0, textNode, 5);
        element.scrollLeft = 50;
    }""")
    resume_event.set()
    expect(chat.status).to_contain_text("first token")
    assert code_block.evaluate("(element) => [String(getSelection()), element.scrollLeft]") == ["first", 50]


def test_long_response_after_reload_has_bounded_layout_count(serve, open_chat):
    chat = open_chat(serve(Reply(*["word ", "word ", "word ", "word\n\n"] * 2000, "last", Stall())))
    session = chat.page.context.new_cdp_session(chat.page)
    session.send("Performance.enable")
    chat.send_message("hi")
    expect(chat.text).to_contain_text("word")
    chat.page.reload()
    expect(chat.text).to_contain_text("last")
    metrics = {metric["name"]: metric["value"] for metric in session.send("Performance.getMetrics")["metrics"]}
    assert metrics["LayoutCount"] < 400
    assert chat.text.text_content().count("word") == 8000


def test_element_at_320_pixels_has_wide_input_and_no_horizontal_overflow(serve, open_chat):
    wide_table = "|" + " column |" * 12 + "\n|" + " - |" * 12
    chat = open_chat(
        serve(Reply(f"{'x' * 200}\n\n{wide_table}\n\n```\n{'y' * 200}\n```\nend", Stall())), **PHONE_OPTIONS
    )
    chat.send_message("z" * 200)
    expect(chat.text).to_contain_text("end")
    assert chat.input.bounding_box()["width"] >= 280
    for name in ("Chats", "New chat", "Attach", "Stop"):
        expect(chat.get_button(name)).to_be_in_viewport(ratio=1)
    assert chat.log.evaluate("(log) => log.scrollWidth <= log.clientWidth")


@pytest.mark.parametrize("color_scheme", ["light", "dark"])
def test_all_text_has_sufficient_contrast(serve, open_chat, color_scheme):
    def refund_order():
        return "ok"

    upstream = serve(
        Reply(Thinking("hmm"), "`code` https://example.com\n\n> quote", Cut()),
        Reply("long", finish_reason="length"),
        Reply(Tool("refund_order", {})),
        Reply("running", Stall()),
    )
    loop = ToolLoop(upstream.provider(), [FunctionTool(refund_order, requires_approval=True)])
    chat = open_chat(loop, color_scheme=color_scheme)
    for question in ("one", "two", "three"):
        chat.ask_question(question)
    ratios = chat.page.locator("sse-chat").evaluate(CONTRAST_SCRIPT)
    chat.send_message("four")
    expect(chat.text).to_have_text("running")
    ratios += chat.page.locator("sse-chat").evaluate(CONTRAST_SCRIPT)
    assert {"Send", "Stop", "Approve", "Thinking", "Ask something", "https://example.com"} <= dict(ratios).keys()
    assert [(text, ratio) for text, ratio in ratios if ratio < MIN_CONTRAST_RATIO] == []
