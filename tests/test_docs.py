"""The manual's code runs, its links lead somewhere, and its lists are complete."""

import re
from pathlib import Path

import pytest

from roller.lowering.passes import PASSES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
SLOW = {"pictures.md", "pytorch.md", "testing.md"}  # left to `make test-oracles`
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def python_blocks(page):
    """Each with blank lines before it, so that a traceback gives the page's own line."""
    text = page.read_text(encoding="utf-8")
    return ["\n" * text.count("\n", 0, x.start(2)) + x[2] for x in FENCED.finditer(text) if x[1] == "python"]


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    found = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [link for link in found if "://" not in link]


@pytest.mark.parametrize(
    "page",
    [pytest.param(p, id=p.name, marks=[pytest.mark.oracle] * (p.name in SLOW)) for p in PAGES if python_blocks(p)],
)
def test_the_code_runs_in_page_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ROLLER_VERIFY")  # as a reader runs it
    names = {"__name__": "__main__"}
    for block in python_blocks(page):
        exec(compile(block, str(page), "exec"), names)
    for name, test in list(names.items()):
        if name.startswith("test_"):
            test(target="gfx950")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        file = page.parent / path if path else page
        assert file.exists(), link
        assert not anchor or anchor in anchors(file), link


def test_the_readme_lists_every_page_and_example():
    files = [*PAGES[1:], *(ROOT / "examples").glob("*.py")]
    assert not {file.relative_to(ROOT).as_posix() for file in files} - set(links(PAGES[0]))


def test_the_architecture_page_lists_the_passes_in_order():
    section = prose(ROOT / "docs" / "architecture.md").partition("## Passes")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `(\w+)`", section, re.MULTILINE) == ["translate", *(step.__name__ for step in PASSES)]
