"""Tests of the Markdown renderer of the chat element, in headless Chromium."""

import html
import random
import re

import pytest

from ..support.chromium import launch_chromium
from ..support.programs import ROOT

UI_DIRECTORY = ROOT / "sse_chat" / "conversations" / "_ui"
PAGE_URL = "http://127.0.0.1/"  # Playwright answers every request, so there is no server
CONTENT_SECURITY_POLICY = "default-src 'none'; script-src 'self'; require-trusted-types-for 'script'"
LINK_ATTRIBUTES = ' target="_blank" rel="noopener noreferrer"'
PAGE_SCRIPT = """
import { MarkdownView } from "./markdown.js";

const styleSheet = new CSSStyleSheet();
styleSheet.replaceSync("pre { overflow-x: auto }");
document.adoptedStyleSheets = [styleSheet];

window.createView = () => {
  const container = document.createElement("div");
  return { container, view: new MarkdownView(container) };
};
window.renderText = (text) => {
  const { container, view } = createView();
  view.renderText(text);
  return container;
};
"""


def build_link_html(url, label=None):
    return f'<a href="{url}">{label or url}</a>'


def build_code_html(code, info=""):
    info_html = f'<div class="code-info">{info}</div>' if info else ""
    return f'<div class="code-block">{info_html}<pre><code>{code}</code></pre></div>'


def build_table_html(header_cells, *rows):
    header_html = "".join(f"<th>{cell}</th>" for cell in header_cells)
    body_html = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    table_html = f"<table><thead><tr>{header_html}</tr></thead><tbody>{body_html}</tbody></table>"
    return f'<div class="table-container">{table_html}</div>'


LITERAL_TEXTS = [
    # Operators, wildcards and pointers
    "2*3*4 = 24",
    "a*b*c",
    "a * b * c",
    "长*宽*高",
    "2**10 and 3**4",
    "**2**10**",
    "(a+b)**2 + (c+d)**2",
    "长**2 + 宽**2",
    "*args, **kwargs",
    "f(*args, **kwargs) and g(*args, **kwargs)",
    "{**a,**b}",
    "f(**options) + x**2",
    "*.py and *.js",
    "*.py and test_*",
    "**/*.py and src/**/*.js",
    "**/build/**",
    "SELECT * FROM a; SELECT COUNT(*), b.* FROM b",
    "(a+b)*(c+d)*e",
    "x^* and y^*",
    "char *p = (char*)q;",
    "int (*f)(char*);",
    "f(char *a, char* b)",
    "/* comment */ and /** comment **/",
    "^.*foo.*$",
    'use "*" or "*"',
    "138****1234 and 192.168.**.**",
    "* * * * * backup.sh",
    # Backslashes and LaTeX
    r"C:\Users\me\.ssh",
    r"\\server\share",
    r"C:\dir\_private",
    r"C:\temp\*.txt and D:\*",
    r"\d+\.\d+",
    r"\(x\)",
    r"\[ a_1 * b_2 \]",
    r"\( a *b* c \)",
    "$a_i * b_j$",
    "$a *b* c$",
    "$$\na\n- b\n+ c\n$$",
    "\\[\na \\\\\n- b\n\\]",
    "make \\\ninstall\\",
    # Identifiers
    "__init__.py",
    "__main__",
    '__name__ == "__main__"',
    "_private_name_",
    "_fields_",
    "snake_case_name",
    "_private_name and other_name_",
    # Numbers and signs
    "7006652.",
    "42.",
    "1986. A good year",
    "007. Bond",
    "- 5",
    "- 3x + 2",
    "+ 5",
    "-",
    "- old line\n+ new line",
    "> 5",
    ">= 3",
    ">>> print(1)",
    # Unsupported syntax
    "&amp; &#35; <br> <b>x</b> <!-- comment -->",
    "<script>window.injected = 1</script><img src=x onerror='window.injected = 1'>",
    "[1] and [^2]",
    "a[i](x)",
    "#hashtag",
    "x = 1\n# comment",
    "#",
    "~5 to ~10",
    "Title\n=====",
    "Title\n-",
    "if x:\n    y = 1\n    # comment\n    - z",
    "f(x)\n    ~~~~^^^",
    "it`s Bob`s",
    "a | b",
    "**unclosed",
    "**优点： **速度快，**缺点： **贵",
    # URLs that are not allowed
    "[x](javascript:alert(1))",
    "[x](JaVaScRiPt:alert(1))",
    "<javascript:alert(1)>",
    "![x](data:image/png;base64,AAAA)",
    "[x](/relative) [y](//a.test) [z](file:///a)",
    "http:// and https://",
]
INLINE_CASES = [
    ("**a** *b* ~~c~~ `d`", "<strong>a</strong> <em>b</em> <del>c</del> <code>d</code>"),
    ("_a b_ __c d__", "<em>a b</em> <strong>c d</strong>"),
    ("***a***", "<em><strong>a</strong></em>"),
    ("**a *b***", "<strong>a <em>b</em></strong>"),
    ("***a** b*", "<em><strong>a</strong> b</em>"),
    ("**a\nb**", "<strong>a<br>b</strong>"),
    ("**Note:**text", "<strong>Note:</strong>text"),
    ("**Big O**(n)", "<strong>Big O</strong>(n)"),
    ("**3个**5元和**重点**", "<strong>3个</strong>5元和<strong>重点</strong>"),
    ("**Q1**2026和**重点**", "**Q1**2026和<strong>重点</strong>"),
    ("**A**pple", "<strong>A</strong>pple"),
    ("**2*3*4**", "<strong>2*3*4</strong>"),
    ("**__init__.py**", "<strong>__init__.py</strong>"),
    ("**.env**, **src/**, **C++**", "<strong>.env</strong>, <strong>src/</strong>, <strong>C++</strong>"),
    ("**$5** or **$6**", "<strong>$5</strong> or <strong>$6</strong>"),
    ("**优点：**速度快", "<strong>优点：</strong>速度快"),
    ("这是**“重点”**内容", "这是<strong>“重点”</strong>内容"),
    ("**优点：**快，**缺点：**贵", "<strong>优点：</strong>快，<strong>缺点：</strong>贵"),
    ("用Python**很快**，共**42**个", "用Python<strong>很快</strong>，共<strong>42</strong>个"),
    ("**kwargs是参数，**重点**内容", "**kwargs是参数，<strong>重点</strong>内容"),
    ("これは**「重要」**です。**注意：**必須", "これは<strong>「重要」</strong>です。<strong>注意：</strong>必須"),
    ("**파이썬(Python)**은 **빠르다**고", "<strong>파이썬(Python)</strong>은 <strong>빠르다</strong>고"),
    ("the ` key and `a\nb`", "the ` key and <code>a\nb</code>"),
    ("`` `a` `` and `**b**`", "<code>`a`</code> and <code>**b**</code>"),
    (r"`C:\` and `\*`", r"<code>C:\</code> and <code>\*</code>"),
    ("[**a**](https://a.test/b_(c))", build_link_html("https://a.test/b_(c)", "<strong>a</strong>")),
    ('[a](https://a.test "Title")', '<a href="https://a.test" title="Title">a</a>'),
    ("[](https://a.test)", build_link_html("https://a.test")),
    ("[a](mailto:a@a.test)", build_link_html("mailto:a@a.test", "a")),
    ("![a](http://127.0.0.1/a.png)", build_link_html("http://127.0.0.1/a.png", "a")),
    ("<https://a.test>", build_link_html("https://a.test")),
    ("<a@a.test>", build_link_html("mailto:a@a.test", "a@a.test")),
    ("[1]: http://a.test", "[1]: " + build_link_html("http://a.test")),
    ("(https://a.test/b_(c)).", "(" + build_link_html("https://a.test/b_(c)") + ")."),
    ("https://a.test/__init__.py, b", build_link_html("https://a.test/__init__.py") + ", b"),
    ("见https://a.test/中文。好", "见" + build_link_html("https://a.test/中文") + "。好"),
    ("见https://a.test了解", "见" + build_link_html("https://a.test") + "了解"),
    ("**https://a.test**", "<strong>" + build_link_html("https://a.test") + "</strong>"),
]
BLOCK_CASES = [
    ("", ""),
    ("a\r\nb\r\n\r\nc", "<p>a<br>b</p><p>c</p>"),
    ("# C#\n## a ##\n### b #", "<h1>C#</h1><h2>a</h2><h3>b #</h3>"),
    ("a\n---\nb\n* * *", "<p>a</p><hr><p>b</p><hr>"),
    ("> a\n>\n> - b\n>> c", "<blockquote><p>a</p><ul><li>b</li></ul><blockquote><p>c</p></blockquote></blockquote>"),
    ("```py title=a.py\n  **a**\n\nb\n```\nc", build_code_html("  **a**\n\nb", "py title=a.py") + "<p>c</p>"),
    ("~~~\n```\n~~~", build_code_html("```")),
    ("```\nunclosed", build_code_html("unclosed")),
    ("```md\n```py\na\n```\n```", build_code_html("```py\na\n```", "md")),
    ("if a:\n\n    b *c* d", "<p>if a:</p>" + build_code_html("    b *c* d")),
    ("1. a\n   ```\n   b\n     c\n   ```", "<ol><li>a" + build_code_html("b\n  c") + "</li></ol>"),
    ("- a\n  ```\nb\n    c\n  ```\n- d", "<ul><li>a" + build_code_html("b\n    c") + "</li><li>d</li></ul>"),
    ("- ```\n  a\n  ```\n- b", "<ul><li>" + build_code_html("a") + "</li><li>b</li></ul>"),
    *(
        (
            f"1. a\n{indent}- b\n{indent * 2}- c\n2. d",
            "<ol><li>a<ul><li>b<ul><li>c</li></ul></li></ul></li><li>d</li></ol>",
        )
        for indent in ("  ", "   ", "    ", "\t")
    ),
    ("- a\nb\n\n    c\n\n- d\n\ne", "<ul><li>a<br>b<p>c</p></li><li>d</li></ul><p>e</p>"),
    ("- 5\n- 6", "<ul><li>5</li><li>6</li></ul>"),
    ("- 42.\n- [x] a", "<ul><li>42.</li><li>[x] a</li></ul>"),
    ("a:\n3. b\n4. c", '<p>a:</p><ol start="3"><li>b</li><li>c</li></ol>'),
    ("1. a\n5. b\n6. c\n6. d", '<ol><li>a</li><li value="5">b</li><li>c</li><li value="6">d</li></ol>'),
    ("1. a\n1. b", "<ol><li>a</li><li>b</li></ol>"),
    ("|a|b|\n|-|-|\n|`int | None`|c|", build_table_html("ab", ["<code>int | None</code>", "c"])),
    ("|a|b|\n|-|-|\n|`int \\| None`|c \\| d|", build_table_html("ab", ["<code>int | None</code>", "c | d"])),
    ("|a|b|\n|-|-|\n|$\\|x\\|$|$P(A|B)$|", build_table_html("ab", ["$\\|x\\|$", "$P(A|B)$"])),
    ("|a|b|\n|-|-|\n|`grep 'c\\|d'`|e|", build_table_html("ab", ["<code>grep 'c\\|d'</code>", "e"])),
    ("|a|b|\n|-|-|\n| ` | ` |", build_table_html("ab", "``")),
    ("|a|b|\n|-|-|\n|c|d|e|\n|f|", build_table_html("ab", "cde", "f")),
    ("a\nb | c\n--- | ---\nd | e\nf", "<p>a</p>" + build_table_html("bc", "de") + "<p>f</p>"),
    (
        "|a|b|c|\n|:-|:-:|-:|",
        '<div class="table-container"><table><thead><tr><th>a</th><th class="align-center">b</th>'
        '<th class="align-right">c</th></tr></thead></table></div>',
    ),
]
EXAMPLE_TEXTS = [*LITERAL_TEXTS, *(text for text, _ in [*INLINE_CASES, *BLOCK_CASES])]
RANDOM_FRAGMENTS = [
    *"*_~`\\[]()<>|#-+=!$:.\"' \t\r",
    *["\n"] * 6,
    *["\n\n", "\r\n", "  ", "    ", "**", "***", "__", "~~", "```", "\n```\n", "~~~", "$$", "\\[", "\\]", "\\|", "---"],
    *["\n- ", "\n  - ", "\n+ ", "\n2. ", "\n   37. ", "\n> ", "\n# ", "\n|a|b|\n|-|-:|\n", "\n|-|", "：", "，"],
    *["a", "bc", " d ", "é", "优点", "8", "2026", "https://e.test/f", "](http://g.test)", '](http://h.test "i")'],
]
# Each text is the prefix, followed by the unit repeated to PATHOLOGICAL_LENGTH characters, followed by "end".
PATHOLOGICAL_PATTERNS = [
    *(("", unit) for unit in ["*", "[", "`", "> ", "- ", "1. ", " ", "\n", "\\", "<", "_", "~", "#", "$", "|"]),
    *(("", unit) for unit in ["*a ", "**a *b ", "a** ", "*(a* ", "` `` ", "[a](", "[a](http://b", "![", "\\(", "$a "]),
    *(
        ("", unit)
        for unit in ["http://a)", "http://(", "<a:", "<a@", "> - ", "- a\n", "- a\n  - b\n", "a|\n", "$$\n\n"]
    ),
    ("http://a", "."),
    ("# a", " "),
    ("~~~", " "),
    ("**/", "/a"),
    ("- 1", " 1"),
    ("- a", "\n"),
    ("> " * 20 + "a", "\n> b"),
    ("- a\n" + "".join(f"{'  ' * depth}- a\n" for depth in range(1, 300)), "b\n"),
    ("|a" * 5000 + "|\n" + "|-" * 5000 + "|\n", "|b|\n"),
]
PATHOLOGICAL_LENGTH = 200_000
MAX_PATHOLOGICAL_DURATION_MS = 5000


@pytest.fixture(scope="module")
def page():
    """Yield a page with a strict CSP that has loaded the renderer. An error in its console fails the module."""

    def answer_request(route):
        file_name = route.request.url.removeprefix(PAGE_URL)
        if not file_name:
            body = '<!doctype html><script type="module" src="page.js"></script>'
            route.fulfill(body=body, content_type="text/html", headers=headers)
        elif file_name == "page.js":
            route.fulfill(body=PAGE_SCRIPT, content_type="text/javascript")
        else:
            route.fulfill(path=UI_DIRECTORY / file_name, content_type="text/javascript")

    headers = {"Content-Security-Policy": CONTENT_SECURITY_POLICY}
    console_messages = []
    with launch_chromium() as browser:
        page = browser.new_page()
        page.on("console", lambda message: console_messages.append(message.text))
        page.route(f"{PAGE_URL}**", answer_request)
        page.goto(PAGE_URL)
        yield page
    assert console_messages == []


def render_html(page, text):
    """Return the HTML of the rendered `text`. Assert that each link has LINK_ATTRIBUTES, and remove them."""
    rendered_html = page.evaluate("(text) => renderText(text).innerHTML", text)
    assert rendered_html.count("<a ") == rendered_html.count(LINK_ATTRIBUTES)
    return rendered_html.replace(LINK_ATTRIBUTES, "")


def generate_random_texts(seed, text_count):
    generator = random.Random(seed)
    return ["".join(generator.choices(RANDOM_FRAGMENTS, k=generator.randint(1, 40))) for _ in range(text_count)]


def is_subsequence(expected_characters, text):
    remaining_characters = iter(text)
    return all(character in remaining_characters for character in expected_characters)


@pytest.mark.parametrize("text", LITERAL_TEXTS)
def test_render_ambiguous_syntax_displays_source_text(page, text):
    expected_html = html.escape(text, quote=False).replace("\n", "<br>")
    assert render_html(page, text) == f"<p>{expected_html}</p>"


@pytest.mark.parametrize(("text", "expected_html"), INLINE_CASES)
def test_render_inline_syntax_builds_expected_elements(page, text, expected_html):
    assert render_html(page, text) == f"<p>{expected_html}</p>"


@pytest.mark.parametrize(("text", "expected_html"), BLOCK_CASES)
def test_render_block_syntax_builds_expected_elements(page, text, expected_html):
    assert render_html(page, text) == expected_html


def test_render_random_text_keeps_letters_and_digits_in_order(page):
    texts = generate_random_texts(seed=1, text_count=5000)
    contents = page.evaluate(
        """(texts) => {
          function getContent(node) {
            if (node instanceof Text) return node.data;
            let itemNumber = node.start - 1;
            const childContents = [...node.childNodes].map((child) => {
              if (node.localName !== "ol") return getContent(child);
              itemNumber = child.value || itemNumber + 1;
              return itemNumber + getContent(child);
            });
            return childContents.join("") + (node.getAttribute("href") ?? "") + node.title;
          }
          return texts.map((text) => getContent(renderText(text)));
        }""",
        texts,
    )
    for text, content in zip(texts, contents, strict=True):
        assert is_subsequence(re.findall(r"[^\W_]", text), content), (text, content)


def test_render_each_prefix_equals_fresh_render(page):
    generator = random.Random(2)
    joined_examples = [generator.choice(["\n", "\n\n"]).join(generator.sample(EXAMPLE_TEXTS, 4)) for _ in range(150)]
    # One view renders all texts, so each text also replaces an unrelated one.
    mismatched_prefixes = page.evaluate(
        """(texts) => {
          const { container, view } = createView();
          const prefixes = texts.flatMap((text) => Array.from(text, (_, index) => text.slice(0, index + 1)));
          return prefixes.filter((prefix) => {
            view.renderText(prefix);
            return !container.isEqualNode(renderText(prefix));
          });
        }""",
        [*joined_examples, *generate_random_texts(seed=3, text_count=500)],
    )
    assert mismatched_prefixes == []


def test_render_edited_or_shortened_text_equals_fresh_render(page):
    texts = ["- a\n\nb\n\nc", "- a\n\n- b", "- a\n\nb", "- a\n\n  b", "a\n# b\nc\nd", "a\nb", "a\n\nb", "a\n", ""]
    mismatched_texts = page.evaluate(
        """(texts) => {
          const { container, view } = createView();
          return texts.filter((text) => {
            view.renderText(text);
            return !container.isEqualNode(renderText(text));
          });
        }""",
        texts,
    )
    assert mismatched_texts == []


@pytest.mark.parametrize(
    ("initial_text", "appended_text"),
    [
        ("selected", " and **bold** text\n\nnext"),
        ("selected\n\nnext", " paragraph\n\n# Heading"),
        ("- selected", "\n\n  second paragraph\n\n- next"),
        ("1. selected", "\n1. second\n3. third"),
        ("```py\nselected", " code\nmore\n```\nnext"),
        ("|a|b|\n|-|-|\n|selected", "|c|\n|d|e|\n\nnext"),
    ],
)
def test_render_appended_text_preserves_selection(page, initial_text, appended_text):
    selected_text = page.evaluate(
        """([initialText, appendedText]) => {
          const { container, view } = createView();
          document.body.replaceChildren(container);
          view.renderText(initialText);
          const walker = document.createTreeWalker(container, NodeFilter.SHOW_TEXT);
          while (walker.nextNode().data !== "selected");
          getSelection().setBaseAndExtent(walker.currentNode, 0, walker.currentNode, "selected".length);
          let text = initialText;
          for (const character of appendedText) view.renderText((text += character));
          return getSelection().toString();
        }""",
        [initial_text, appended_text],
    )
    assert selected_text == "selected"


def test_render_appended_code_preserves_scroll_position(page):
    scroll_left = page.evaluate(
        """([initialText, appendedText]) => {
          const { container, view } = createView();
          document.body.replaceChildren(container);
          view.renderText(initialText);
          container.querySelector("pre").scrollLeft = 120;
          let text = initialText;
          for (const character of appendedText) view.renderText((text += character));
          return container.querySelector("pre").scrollLeft;
        }""",
        ["- a\n  ```py\n  " + "x" * 1000, "\n  more\n  ```\n- b\n\nnext"],
    )
    assert scroll_left == 120


def test_render_appended_text_creates_no_elements_for_finished_blocks(page):
    created_tags = page.evaluate(
        """(text) => {
          const { view } = createView();
          view.renderText(text);
          const createdTags = [];
          document.createElement = (tag) => {
            createdTags.push(tag);
            return Document.prototype.createElement.call(document, tag);
          };
          view.renderText(text + " paragraph");
          delete document.createElement;
          return createdTags;
        }""",
        "# Heading\n\n```\ncode\n```\n\n- a\n- b\n\n" * 100 + "Last",
    )
    assert created_tags == ["p"]


@pytest.mark.parametrize(("prefix", "unit"), PATHOLOGICAL_PATTERNS, ids=lambda value: repr(value[:12]))
def test_render_pathological_text_finishes_within_limit(page, prefix, unit):
    duration_ms, text_suffix = page.evaluate(
        """(text) => {
          const startTimeMs = performance.now();
          const container = renderText(text);
          return [performance.now() - startTimeMs, container.textContent.slice(-3)];
        }""",
        prefix + unit * (PATHOLOGICAL_LENGTH // len(unit)) + "end",
    )
    assert text_suffix == "end"
    assert duration_ms < MAX_PATHOLOGICAL_DURATION_MS
