"""The manual's links resolve, and each Chinese page keeps the commands and names of its English original."""

import re
from pathlib import Path

import pytest

from vllm_ascend_cache import settings

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "simulator/README.md"])
ORIGINALS = {
    ROOT / "README.zh.md": ROOT / "README.md",
    **{page: ROOT / "docs" / page.name for page in sorted(ROOT.glob("docs/zh/*.md"))},
}
CODE_BLOCK = re.compile(r"^```\w*\n(.*?)^```$", re.MULTILINE | re.DOTALL)
CODE_SPAN = re.compile(r"`([^`]+)`")


def name(page):
    return str(page.relative_to(ROOT))


each_page = pytest.mark.parametrize("page", PAGES, ids=name)
each_translation = pytest.mark.parametrize("translation", ORIGINALS, ids=name)


def read(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return CODE_BLOCK.sub("", read(page))


def headings(page):
    """Each heading's marks and its title."""
    return re.findall(r"^(#+) (.*)", prose(page), re.MULTILINE)


def anchors(page):
    """As GitHub derives them from the headings."""
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for _, title in headings(page)}


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\(([^)]+)\)", CODE_SPAN.sub("", prose(page))):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page.resolve(), anchor


def commands(page):
    """The lines of the code blocks. Comments are left out, because they are translated."""
    lines = "".join(CODE_BLOCK.findall(read(page))).splitlines()
    return [re.sub(r"(^|\s+)# .*", "", line) for line in lines]


def quoted_names(page):
    return {" ".join(span.split()) for span in CODE_SPAN.findall(prose(page))}


@each_page
def test_every_relative_link_resolves(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


@each_page
def test_every_setting_that_a_page_names_exists(page):
    assert set(re.findall(rf"{settings.PREFIX}[A-Z_]+", read(page))) <= set(settings.VARIABLES)


@each_translation
def test_a_translation_and_its_original_link_to_each_other(translation):
    original = ORIGINALS[translation]
    assert (original.resolve(), "") in links(translation)
    assert (translation.resolve(), "") in links(original)


@each_translation
def test_a_translation_has_the_same_sections(translation):
    assert [marks for marks, _ in headings(translation)] == [marks for marks, _ in headings(ORIGINALS[translation])]


@each_translation
def test_a_translation_has_the_same_commands(translation):
    assert commands(translation) == commands(ORIGINALS[translation])


@each_translation
def test_a_translation_quotes_the_same_settings_flags_and_messages(translation):
    assert quoted_names(translation) == quoted_names(ORIGINALS[translation])


def test_the_chinese_settings_page_gives_the_same_defaults():
    row = re.compile(r"^\| `(\w+)` \| (?:`(.*?)`)?", re.MULTILINE)
    assert row.findall(read(ROOT / "docs/zh/settings.md")) == row.findall(read(ROOT / "docs/settings.md"))
