"""Put any text into Markdown."""

import re

from edgeproof.text.names import printable

MARKUP = re.compile(
    r"[&<>\[\]`*~|\\#$@]"
    r"|(?<![^\W_])_|_(?![^\W_])"  # Inside a word, an underscore is not emphasis.
    r"|:(?=//)|(?<=www)\."
    r"|(?:^|(?<=^ ))(?:[-+=](?=[-= ]|$)|\d(?=\d*[.)](?: |$)))",  # A list, rule or underline.
    re.IGNORECASE,
)


def as_text(text: str) -> str:
    """One line. Markdown shows an entity as its character, and never reads it as markup."""
    line = printable(re.sub(r"\s+", " ", text))
    return MARKUP.sub(lambda match: f"&#{ord(match[0])};", line)
