from html import unescape

from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from edgeproof.text.markdown import as_text

PIECES = [*"&<>[]()`*_~|\\#!-+=.:1aé \n", "&amp;", "---", "1. ", "<b>", "http://"]
MARKDOWN = MarkdownIt().enable(["table", "strikethrough"])


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join).filter(str.strip))
def test_any_text_is_shown_as_it_is(text):
    line = " ".join(text.split())
    for template, tag in (("{}", "p"), ("| a |\n|---|\n| {} |", "td")):
        html = MARKDOWN.render(template.format(as_text(text)))
        shown = html.partition(f"<{tag}>")[2].partition(f"</{tag}>")[0]
        assert "<" not in shown
        assert unescape(shown) == line


def test_names_stay_readable_and_addresses_do_not_become_links():
    assert as_text("browser: max_kl -0.5") == "browser: max_kl -0.5"
    assert as_text("http://a WWW.b c@d") == "http&#58;//a WWW&#46;b c&#64;d"
