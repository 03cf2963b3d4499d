"""The README's commands work, and so do the links between the documents."""

import re
import shlex

import pytest

from support import ROOT
from support.docs_code import code_blocks
from support.processes import make

README = "../README.md"
_FENCED = re.compile(r"^```(\w*)\n.*?^```$", re.DOTALL | re.MULTILINE)


def test_the_readme_has_no_block_that_no_test_runs():
    """The first is run below and in test_examples.py, the next two in
    elastic/pytorch/test_docs.py, and the others in test_packaging.py."""
    languages = _FENCED.findall((ROOT / "README.md").read_text())
    assert languages == ["sh", "diff", "sh", "python", "console"]
    lines = code_blocks(README, "sh")[0].splitlines()
    assert [shlex.split(each, comments=True) for each in lines] == [
        ["make", "demo"],
        ["make", "test"],
    ]


def test_make_test_runs_the_tests_that_it_is_given():
    one = f"{__file__}::{test_the_readme_has_no_block_that_no_test_runs.__name__}"
    assert "1 passed" in make("test", "WORKERS=1", f"PYTEST_ARGS={shlex.quote(one)}").stdout


def anchors(page):
    """As GitHub makes them of headings."""
    found = []
    for heading in re.findall(r"(?m)^#+ (.*)", _FENCED.sub("", page.read_text())):
        found.append(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-"))
    return {f"{each}-{n}" if (n := found[:i].count(each)) else each for i, each in enumerate(found)}


PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*/*.md")]


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", _FENCED.sub("", page.read_text()))
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = (page.parent / path).resolve() if path else page
        assert target.is_relative_to(ROOT.resolve()) and target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\(docs/([\w-]+\.md)\) \|", (ROOT / "README.md").read_text()))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")}
