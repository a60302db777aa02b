"""When two spellings are one answer, and when a longer text gives an answer."""

import re
import unicodedata
from collections.abc import Collection, Iterator
from decimal import Decimal

SAME_CHARACTER = ("<wide>", "<narrow>", "<noBreak>", "<compat>")
"""Unicode's other equivalences change the meaning: they would make 10² into 102."""
ENCLOSING = ('""', "''", "“”", "‘’", "„“", "«»", "「」", "()", "**", "``")
SENTENCE_ENDS = ".!?,;:。、।؟"
NUMBER = re.compile(
    r"""
    (?P<currency>[$€£¥₹]?)
    (?P<number>[-+]?(0|[1-9]\d{0,2}(,\d{3})+|[1-9]\d*|(?=\.\d))(\.\d+)?(e[-+]?\d{1,3})?)
    (?P<unit>[^\d]*)
    """,
    re.VERBOSE,
)
"""One that starts with a 0, as 007 does, is a code and no number."""
LETTER = r"[^\W\u2e80-\ud7ff\u0e00-\u0eff]"
"""Of a script that puts spaces between its words."""
CONTINUED_BEFORE = re.compile(rf"{LETTER}-?\Z")
CONTINUED_AFTER = re.compile(rf"-?{LETTER}|[+#]")
NUMBER_BEFORE = re.compile(r"(\d ?[/^*×+] ?|\d[,:]|[-.])\Z")
NUMBER_AFTER = re.compile(r"[.,:]\d| ?[/^*×+] ?\d")
NEGATION = re.compile(
    r"(\b(not|no|never|non)|n['’]t) (an? |the |very )?\Z|([不没沒无無非未][是太很够]?|ไม่)\Z"
)
NEARBY = 16
"""The characters before a match that can change its meaning."""


def folded(text: str) -> str:
    """The text in one letter case and one Unicode form."""
    if not text.isascii():
        text = "".join(map(_plain_character, text))
    return unicodedata.normalize("NFC", text.casefold()).strip()


def _plain_character(character: str) -> str:
    if unicodedata.decomposition(character).startswith(SAME_CHARACTER):
        return unicodedata.normalize("NFKC", character)
    return "-" if character == "\N{MINUS SIGN}" else character


def same_whole(right: str, answer: str) -> bool:
    """Equal but for case, Unicode form, what surrounds them, and how a number is spelled."""
    return _meaning(right) == _meaning(answer)


def _meaning(text: str) -> str | tuple[str, Decimal, str]:
    """The bare text, or a quantity's currency, value and unit."""
    bare = _bare(folded(text))
    quantity = NUMBER.fullmatch(bare)
    if not quantity:
        return bare
    value = Decimal(quantity["number"].replace(",", ""))
    return quantity["currency"], value, quantity["unit"].strip()


def _bare(text: str) -> str:
    """Without the quotes around it and the punctuation that ends a sentence.

    Other marks are part of an answer, as in -42, .5, 50%, C# and `cd ..`.
    """
    while True:
        inner = text.lstrip("¿¡").rstrip(SENTENCE_ENDS)
        if text.endswith(".") and inner.endswith((" ", "/")):
            inner = text
        if inner[:1] + inner[-1:] in ENCLOSING:
            inner = inner[1:-1]
        inner = inner.strip()
        if inner == text or not any(character.isalnum() for character in inner):
            return text
        text = inner


def contains(right: str, answer: str, prompt: str, others: Collection[str]) -> bool:
    """Whether the answer names the right one, and none of the `others`, which are `folded`.

    It may repeat one from the prompt, unless the prompt offers the right one too, as a choice.
    """
    right, answer, prompt = (" ".join(folded(text).split()) for text in (right, answer, prompt))
    if not any(_mentions(right, answer)):
        return False
    is_choice = any(_mentions(right, prompt))
    for other in others:
        if other == right or other not in answer:
            continue
        if not is_choice and other in prompt:
            continue
        # The right "card arrival" does not name "card" too.
        rest = answer.replace(right, "\n") if other in right else answer
        if any(_mentions(other, rest)):
            return False
    return True


def _mentions(part: str, text: str) -> Iterator[bool]:
    """For each place where the text has the part, whether it stands alone and is not denied."""
    if not part:
        return
    start = text.find(part)
    while start >= 0:
        before = text[max(0, start - NEARBY) : start]
        after = text[start + len(part) : start + len(part) + NEARBY]
        yield _stands_alone(part, before, after) and not NEGATION.search(before)
        start = text.find(part, start + 1)


def _stands_alone(part: str, before: str, after: str) -> bool:
    if part[0].isdigit() and NUMBER_BEFORE.search(before):
        return False
    if part[-1].isdigit() and NUMBER_AFTER.match(after):
        return False
    return not CONTINUED_BEFORE.search(before) and not CONTINUED_AFTER.match(after)
