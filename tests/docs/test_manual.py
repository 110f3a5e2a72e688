"""The manual's code runs, its links lead somewhere, and its generated parts are current."""

import re
from pathlib import Path

import pytest

from tools import exports, generate, speed_chart
from tuned_kernels.runtime.registry import OPERATIONS

ROOT = Path(__file__).parents[2]
PAGES = [*generate.PAGES, ROOT / "CHANGELOG.md"]
WITH_TESTS_OF_THEIR_OWN = ("tutorial.md", "adding-an-operation.md")


def text_of(*paths):
    return "".join(path.read_text(encoding="utf-8") for path in paths)


@pytest.mark.slow
def test_the_examples_run(python):
    pages = [page for page in PAGES if page.name not in WITH_TESTS_OF_THEIR_OWN]
    ran = python(Path(__file__).with_name("manual_examples.py"), *pages).stdout.split()[-1]
    assert int(ran) == text_of(*pages).count("```python")


def test_what_is_generated_is_current():
    assert list(generate.outdated()) == [], "run `make generate`"
    assert speed_chart.is_current(), "run `make generate`"


def test_an_edit_to_a_generated_table_is_noticed():
    page = text_of(ROOT / "docs/reference/ops/scan.md")
    assert generate.filled(page.replace("| yes |", "| no |")) == page != page.replace("| yes |", "")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_in_the_repository_too(page):
    """`make docs` checks the site. This checks the pages as a code host shows them."""
    prose = re.sub(r"```.*?```|`[^`\n]*`", "``", text_of(page), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(target), flags=re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_files_that_the_manual_names_exist():
    folders = "|".join(
        path.name for path in ROOT.iterdir() if path.is_dir() and path.name[0] != "."
    )
    named = re.findall(rf"`((?:{folders})/[a-z0-9_/.]+)`", text_of(*generate.PAGES))
    assert len(named) > 20
    assert [path for path in named if not (ROOT / path).exists() and path != "site/"] == []


def test_every_operation_is_on_its_family_s_page():
    for name in OPERATIONS:
        page = ROOT / f"docs/reference/ops/{exports.homes()[name].family}.md"
        assert f"`{name}`" in text_of(page)


def test_every_environment_variable_is_listed():
    folders = ("kernels", "db", "conformance", "tuner", "pytest_tuned_kernels")
    sources = text_of(*(path for folder in folders for path in (ROOT / folder).rglob("*.py")))
    listed = re.findall(
        r"^\| `(KERNELS_\w+)", text_of(ROOT / "docs/reference/environment.md"), re.M
    )
    assert set(re.findall(r'"(KERNELS_\w+)"', sources)) == set(listed)
