"""Tests of the API reference in docs/reference/, and of docs/generate_reference.py, which generates it."""

import importlib
import shutil

import pytest

from docs.generate_reference import DOCS_DIRECTORY, INTERNAL_MEMBERS_BY_CLASS, MODULE_NAMES, PublicApi, render_pages

from ..support.programs import ROOT

SAMPLE_MODULE = '''"""A sample module."""

__all__ = ["Sample", "undocumented_function"]
type Label = str | None
_DEFAULT_COUNT = 3


class Sample:
    """A sample class."""

    undocumented_attribute = 1

    def undocumented_method(self): ...

    def _private_method(self): ...

    def get_label(self, label: Label, *, count: int = _DEFAULT_COUNT) -> str:
        """Return `label`.

        Returns:
            One of two values: the label, or "".
        """


def undocumented_function(): ...
'''


@pytest.fixture(scope="module")
def api():
    return PublicApi()


@pytest.fixture(scope="module")
def pages(api):
    return render_pages(api)


@pytest.fixture(scope="module")
def sample_api(tmp_path_factory):
    """Return the PublicApi of a copy of the package in which `SAMPLE_MODULE` replaces `sse_chat.otel`."""
    source_directory = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "sse_chat", source_directory / "sse_chat", ignore=shutil.ignore_patterns("__pycache__"))
    (source_directory / "sse_chat/otel.py").write_text(SAMPLE_MODULE)
    return PublicApi(source_directory)


def test_committed_pages_equal_generated_pages(pages):
    committed_paths = [DOCS_DIRECTORY / "reference.md", *DOCS_DIRECTORY.glob("reference/*.md")]
    committed_pages = {path.relative_to(DOCS_DIRECTORY).as_posix(): path.read_text("utf-8") for path in committed_paths}
    outdated_paths = sorted(path for path in committed_pages | pages if committed_pages.get(path) != pages.get(path))
    assert outdated_paths == [], "The API reference is out of date. Run: python docs/generate_reference.py"


def test_public_names_have_docstrings(api):
    assert api.find_undocumented_names() == [], (
        "Add a docstring for each name, or list it in INTERNAL_MEMBERS_BY_CLASS in docs/generate_reference.py"
    )


def test_module_list_includes_every_public_module():
    paths = [*ROOT.glob("sse_chat/[a-z]*.py"), *(path.parent for path in ROOT.glob("sse_chat/[a-z]*/__init__.py"))]
    assert sorted(MODULE_NAMES) == sorted(["sse_chat", *(f"sse_chat.{path.stem}" for path in paths)])


@pytest.mark.parametrize("module_name", MODULE_NAMES)
def test_module_page_lists_every_exported_name(pages, module_name):
    page = pages[f"reference/{module_name.rpartition('.')[2]}.md"]
    exported_names = importlib.import_module(module_name).__all__
    object_names = [name for name in exported_names if f"{module_name}.{name}" not in MODULE_NAMES]
    assert [name for name in object_names if f"`{name}`" not in page] == []


def test_pages_omit_private_modules_and_internal_methods(pages):
    text = "".join(pages.values())
    assert "sse_chat._" not in text
    for class_name, member_names in INTERNAL_MEMBERS_BY_CLASS.items():
        for member_name in member_names.split():
            assert f"`{class_name}.{member_name}`" not in text


def test_find_undocumented_names_with_missing_docstrings_returns_only_public_names(api, sample_api):
    added_names = set(sample_api.find_undocumented_names()) - set(api.find_undocumented_names())
    assert added_names == {"Sample.undocumented_attribute", "Sample.undocumented_method", "undocumented_function"}


def test_render_pages_with_private_alias_and_constant_shows_their_values(sample_api):
    page = render_pages(sample_api)["reference/otel.md"]
    assert "def get_label(label: str | None, *, count: int = 3) -> str\n" in page


def test_render_pages_with_colon_in_returns_section_retains_entire_text(sample_api):
    page = render_pages(sample_api)["reference/otel.md"]
    assert '**Returns:** One of two values: the label, or "".\n' in page
