"""The manual's links lead somewhere, and it names all of the public interface."""

import inspect
import re
from pathlib import Path

from markdown_it import MarkdownIt

from edgeproof.flows import deployed
from tests.compatibility.interface import interface

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def parsed(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from headings."""
    tokens = parsed(page)
    headings = [tokens[at + 1] for at, each in enumerate(tokens) if each.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", each.content.lower()).replace(" ", "-") for each in headings}


def local_links(page):
    for token in parsed(page):
        for part in token.children or ():
            link = part.attrs.get("href") or part.attrs.get("src")
            if link and "://" not in link:
                yield link


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


def words(text):
    return set(re.findall(r"[\w-]+", text))


def test_every_link_leads_somewhere():
    links = [(page, link) for page in PAGES for link in local_links(page)]
    assert len(links) > len(PAGES)
    assert [(page.name, link) for page, link in links if not leads_somewhere(page, link)] == []


def test_every_public_name_is_in_the_manual():
    manual = words(" ".join(page.read_text(encoding="utf-8") for page in PAGES))
    names = {line: re.findall(r"[\w-]+", line)[-1] for line in interface()}
    assert [line for line, name in names.items() if name not in manual] == []


def test_the_forms_table_has_each_field_and_no_other():
    page = (ROOT / "docs/service.md").read_text(encoding="utf-8")
    table = page.partition("| parameter |")[2].partition("\n\n")[0]
    rows = dict(re.findall(r"^\| (`.*?`) \|(.*)", table, re.MULTILINE))
    assert words(" ".join(rows)) == set(inspect.signature(deployed.convert.fn).parameters)
    assert words(rows["`resources`"]) >= set(deployed.Resources.model_fields)
