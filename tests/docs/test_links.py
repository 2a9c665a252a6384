"""Every link between the project's pages leads somewhere, and so does every page that the source names."""

import re
from collections import Counter
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

REPOSITORY = Path(__file__).parents[2]
PAGES = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *sorted(REPOSITORY.glob("docs/**/*.md"))]
SOURCE_FOLDERS = ["agent", "benchmarks", "client", "cloudlab", "common", "examples", "overlay", "proto", "scripts"]
MARKDOWN = MarkdownIt().enable("table")


def targets(page):
    for block in MARKDOWN.parse(page.read_text()):
        for token in [block, *(block.children or [])]:
            if token.type in ("link_open", "image"):
                yield token.attrs.get("href") or token.attrs["src"]
            elif token.type in ("html_block", "html_inline"):
                yield from re.findall(r'\b(?:href|src|srcset)="([^" ]+)', token.content)


def anchors(page):
    """As GitHub makes them: in lower case, without punctuation, and numbered if they repeat."""
    blocks, seen = MARKDOWN.parse(page.read_text()), Counter()
    for opening, heading in pairwise(blocks):
        if opening.type == "heading_open":
            text = "".join(token.content for token in heading.children)
            anchor = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


def is_broken(target, page):
    url = urlsplit(target)
    if url.scheme:
        return False
    path = page.parent / unquote(url.path) if url.path else page
    if not path.exists():
        return True
    return bool(url.fragment) and path.suffix == ".md" and unquote(url.fragment) not in anchors(path)


def broken_links(page):
    return [target for target in targets(page) if is_broken(target, page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_links_images_and_anchors_resolve(page):
    assert broken_links(page) == []


def test_the_source_names_only_pages_that_exist():
    files = [file for folder in [*SOURCE_FOLDERS, "tests"] for file in (REPOSITORY / folder).rglob("*")]
    named = {
        (target, file)
        for file in [*files, REPOSITORY / "profile.py"]
        if file.is_file() and file.suffix != ".pyc"
        for target in re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", file.read_text(errors="replace"))
    }
    assert named
    assert [(target, file) for target, file in named if is_broken(target, REPOSITORY / "README.md")] == []


def test_each_kind_of_broken_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `--name` option\n\n[a](#the---name-option) [b](page.md#gone) `[c](code.md)` [d\ne](gone.md)\n\n"
        '| x |\n| - |\n| ![f](gone.png) |\n\n<img src="lost.png">\n'
    )
    assert broken_links(page) == ["page.md#gone", "gone.md", "gone.png", "lost.png"]
