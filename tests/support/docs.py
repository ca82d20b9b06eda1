"""Helpers that extract code examples from the documentation."""

import re

from .programs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_code_blocks(page, language):
    """Return the code blocks tagged `language` in the Markdown file `page`. A relative path starts at `ROOT`."""
    markdown = (ROOT / page).read_text("utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", markdown, re.DOTALL | re.MULTILINE)
