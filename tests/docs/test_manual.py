"""The manual's structure, its links and its Sphinx build."""

import re
import subprocess
import sys

import pytest

import uda_regularizers as udar
from examples.tasks import suites
from tests.harness import REGULARIZER_CLASSES

from .pages import DOCS, PAGES


def test_sphinx_builds_without_warnings_and_documents_every_export(tmp_path):
    subprocess.run([sys.executable, "-m", "sphinx", "-q", "-W", DOCS, tmp_path], check=True)
    page = (tmp_path / "api.html").read_text("utf-8")
    names = [*udar.__all__, *(f"functional.{name}" for name in udar.functional.__all__)]
    assert [name for name in names if f'uda_regularizers.{name}"' not in page] == []


def test_task_table_matches_the_committed_results():
    table = suites.render_table(suites.read_results(suites.RESULTS_PATH))
    assert table in (DOCS / "results.md").read_text("utf-8")


@pytest.mark.parametrize("regularizer_class", REGULARIZER_CLASSES)
def test_every_regularizer_has_a_method_page(regularizer_class):
    titles = [page.read_text("utf-8").partition("\n")[0] for page in DOCS.glob("methods/*.md")]
    assert f"# `{regularizer_class.__name__}`" in titles


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_relative_links_and_anchors_resolve(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / name if name else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_code_block_has_a_language_that_is_tested(page):
    assert set(re.findall(r"^```(.*)", page.read_text("utf-8"), re.MULTILINE)[::2]) <= {
        "python",
        "sh",
    }
