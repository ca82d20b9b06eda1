"""Tests of the documentation: code examples, relative links, and tables that must match the code."""

import functools
import logging
import re

import pytest

from sse_chat import Router
from sse_chat._provider import provider as provider_module
from sse_chat._provider.registry import load_vendors
from sse_chat.testing import Reply, Thinking, Tool

from ..support.command import run_command
from ..support.docs import PAGES, find_code_blocks
from ..support.programs import ROOT

# Matches the origin of any URL, except a loopback origin with a five-digit port, such as that of a FakeServer.
EXTERNAL_ORIGIN_PATTERN = re.compile(r"^https?://(?!127\.0\.0\.1:\d{5})[^/]+")
COMMAND_OPTION_PATTERN = re.compile(r"--[a-z-]+[a-z]")
CODE_BLOCK_PATTERN = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
# The code blocks of these pages are signatures, so only their links are checked.
REFERENCE_PAGES = sorted((ROOT / "docs/reference").glob("*.md"))


def find_runnable_examples(page):
    """Return the Python code blocks in `page`, except those that start with a file name, which have separate tests."""
    return [block for block in find_code_blocks(page, "python") if not re.match(r"# [\w/]+\.py", block)]


def read_prose(page):
    """Return the text of the Markdown file `page`, without its code blocks."""
    return CODE_BLOCK_PATTERN.sub("", page.read_text("utf-8"))


@functools.cache
def list_heading_anchors(page):
    """Return the anchor that GitHub generates for each heading of the Markdown file `page`."""
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def build_reply(request):
    declared_tools = str(request.json.get("tools"))
    if "get_weather" in declared_tools and "Rain in" not in str(request.json):
        return Reply(Tool("get_weather", {"city": "Oslo"}))
    if "refund_order" in declared_tools and "Refunded" not in str(request.json):
        return Reply(Tool("refund_order", {"order_id": "A-1001"}))
    return Reply(Thinking("Hmm."), '{"city":', ' "Oslo"}')


@pytest.fixture
def fake_vendor_endpoints(serve, monkeypatch):
    """Use `monkeypatch` to redirect every provider's URL to one FakeServer, which `serve` starts.

    Also set the API key variables that the examples require.
    """
    fake_origin = serve(build_reply).url.removesuffix("/v1")
    original_encode_url = provider_module.encode_url

    def encode_redirected_url(url):
        return original_encode_url(EXTERNAL_ORIGIN_PATTERN.sub(fake_origin, url))

    monkeypatch.setattr(provider_module, "encode_url", encode_redirected_url)
    for variable_name in ("DASHSCOPE_API_KEY", "DEEPSEEK_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(variable_name, "sk-example")


@pytest.mark.parametrize("page", [page for page in PAGES if find_runnable_examples(page)], ids=lambda page: page.name)
def test_documentation_examples_in_page_order_run_without_error(page, fake_vendor_endpoints, caplog):
    caplog.set_level(logging.NOTSET, "sse_chat")  # restores the level, which an example may change, after the test
    namespace = {"__name__": "__main__"}
    for block in find_runnable_examples(page):
        exec(compile(block, page.name, "exec"), namespace)
    assert len(namespace) > 2


def test_router_with_documented_config_routes_to_qwen(tmp_path, fake_vendor_endpoints):
    (config_text,) = find_code_blocks("docs/routing.md", "toml")
    config_path = tmp_path / "router.toml"
    config_path.write_text(config_text)
    assert Router.from_toml(config_path).chat("hi").provider == "qwen"


@pytest.mark.parametrize(
    "page", [*PAGES, *REFERENCE_PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.relative_to(ROOT).as_posix()
)
def test_relative_links_in_documentation_resolve_to_existing_targets(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)]*)\)", read_prose(page)):
        relative_path, _, anchor = link.partition("#")
        target_path = page.parent / relative_path if relative_path else page
        if not target_path.exists() or (anchor and anchor not in list_heading_anchors(target_path)):
            broken_links.append(link)
    assert broken_links == []


def test_documentation_lists_all_pages_vendors_and_command_options():
    readme_text = (ROOT / "README.md").read_text("utf-8")
    unlinked_pages = [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme_text]
    assert unlinked_pages == []

    vendors_text = (ROOT / "docs/vendors.md").read_text("utf-8")
    undocumented_vendors = [
        vendor for vendor in load_vendors().values() if f"| `{vendor.__name__}` | `{vendor.name}` |" not in vendors_text
    ]
    assert undocumented_vendors == []

    command_text = (ROOT / "docs/command.md").read_text("utf-8")
    help_options = set()
    for subcommand in ("ask", "serve", "bench"):
        help_options.update(COMMAND_OPTION_PATTERN.findall(run_command(subcommand, "--help").stdout))
    assert help_options - {"--model"} == set(COMMAND_OPTION_PATTERN.findall(command_text))
