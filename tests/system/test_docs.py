"""The documentation refers to files, headings and messages that exist."""

import re

import pytest

from support.common import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).strip().replace(" ", "-") for heading in headings}


def test_every_relative_link_resolves():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text())
    ]
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken.append(f"{page.name}: {link}")
    assert links
    assert broken == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_named_python_file_exists(page):
    files = [path.as_posix() for top in ("daemon", "tests") for path in (ROOT / top).rglob("*.py")]
    names = re.findall(r"[\w/]*\w\.py\b", page.read_text())
    assert [name for name in names if not any(file.endswith(name) for file in files)] == []
