"""Every name, parameter and option of the released version still means what it did."""

from pathlib import Path

import pytest
from public_interface import interface

ROOT = Path(__file__).parents[2]
# Each has a step in the changelog, which shows it so.
RENAMED = {("conformance.Spec", "peer=None"): "`peer=`"}


def lost(released, today):
    """The parameters by which a released call would now fail, or mean something else."""
    by_position = released[: released.index("*")] if "*" in released else released
    names = [word.partition("=")[0] for word in today]
    defaults = {name: word.partition("=")[2] for name, word in zip(names, today, strict=True)}
    for place, word in enumerate(released):
        name, _, default = word.partition("=")
        has_moved = place < len(by_position) and names[place : place + 1] != [name]
        # With None, or with no plain value, the function works out the default itself.
        is_kept = not default or defaults.get(name) in (default, "None", "...")
        if name not in names or has_moved or not is_kept:
            yield word
    known = {word.partition("=")[0] for word in released}
    yield from (x for x in today if x not in known and "=" not in x and not x.startswith("*"))


@pytest.mark.parametrize(
    ("today", "words"),
    [
        ("x dim=0 more=1 * out=None extra=2", []),
        ("x * dim=0 out=None", ["dim=0"]),
        ("x dim=1 * out=None", ["dim=0"]),
        ("input dim=0 * out=None", ["x", "input"]),
        ("x dim=0 * out", ["out=None"]),
    ],
)
def test_a_change_that_breaks_a_call_is_seen(today, words):
    assert list(lost(["x", "dim=0", "*", "out=None"], today.split())) == words


def test_a_call_of_the_released_version_is_taken_or_the_changelog_has_the_step():
    today, breaks = interface(), []
    lines = (ROOT / "tests/formats/interface-0.1.0.txt").read_text().splitlines()
    for name, _, words in (line.partition(":") for line in lines):
        if name.startswith("tuner"):
            breaks += [(name, option) for option in words.split() if option not in today[name]]
        else:
            breaks += [(name, word) for word in lost(words.split(), today[name])]
    assert len(lines) > 300
    assert breaks == list(RENAMED)
    assert all(step in (ROOT / "CHANGELOG.md").read_text() for step in RENAMED.values())
