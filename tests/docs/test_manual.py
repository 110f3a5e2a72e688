"""The manual's code runs, and its links and lists are whole."""

import re
from pathlib import Path

import pytest

from tools import dtype_table, speed_chart, speed_tables
from tuned_kernels.runtime.registry import OPERATIONS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_worked_operations_pass_their_specs(python, tmp_path):
    page = (ROOT / "docs/internals/adding-an-operation.md").read_text()
    modules = []
    for code, path in re.findall(r"```\w+\n((?:#|//) (\S+)\n.*?)```", page, flags=re.S):
        file = tmp_path / f"{path.partition('/')[0]}_{Path(path).name}"
        if file.suffix == ".cu":
            file = file.with_name(Path(path).name)
        else:
            modules.append(file.stem)
        file.write_text(code)
    script = f"""
import conformance, {", ".join(modules)}
for op in (kernels_activations.softsign, kernels_diff.diff):
    print(conformance.check(op, device="cpu").checked)
"""
    counts = python("-c", script).stdout.split()
    assert [int(count) >= 250 for count in counts] == [True, True]


def test_the_other_pages_examples_run(python):
    pages = [page for page in PAGES if page.name != "adding-an-operation.md"]
    blocks = sum(page.read_text().count("```python") for page in pages)
    assert python(ROOT / "tests/docs/manual_examples.py", *pages).stdout.split()[-1] == str(blocks)


@pytest.mark.parametrize("page", speed_tables.PAGES, ids=lambda page: page.name)
def test_the_tables_of_figures_are_those_of_the_results_files(page):
    text = page.read_text(encoding="utf-8")
    assert speed_tables.filled(text) == text
    assert speed_tables.filled(text.replace(".", ",")) != text.replace(".", ",")


def test_the_chart_is_current():
    assert speed_chart.description() in speed_chart.CHART.read_text(encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), flags=re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_operation_is_listed():
    pages = "".join(page.read_text() for page in PAGES if page.name.startswith("op"))
    pages += (ROOT / "docs/reference/ops/linalg.md").read_text().replace(" `", " `linalg.")
    assert [name for name in OPERATIONS if not re.search(rf"`{name}[`(]", pages)] == []


def test_the_table_of_dtypes_is_current():
    assert dtype_table.PAGE.read_text(encoding="utf-8") == dtype_table.page()
