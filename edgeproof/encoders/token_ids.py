"""The check that a runtime's own tokenizer gives training's ids, special tokens included."""

from collections.abc import Callable

from edgeproof.checkpoint.reader import Reader
from edgeproof.checks.probes import passage
from edgeproof.checks.token_ids import UNUSUAL, contrast
from edgeproof.encoders.probes import scripts
from edgeproof.records.evidence import Evidence, confirm

IdsOf = Callable[[list[str]], list[list[int]]]
ALPHABETS = ("Russian", "Greek", "Arabic", "Hindi", "Korean")
"""Other than Latin. A Chinese character is a word."""


def check_ids(name: str, ids_of: IdsOf, source: Reader) -> Evidence:
    """Everyday text must have the source's ids. Any other text that has not is stated."""
    foreign = foreign_scripts(source)
    everyday = {"prose": passage("prose").strip(), "code": passage("code").strip()}
    everyday |= {language: text for language, text in scripts().items() if language not in foreign}
    found = differences(everyday | foreign | UNUSUAL, ids_of, source)
    wrong = [difference for kind, difference in found.items() if kind in everyday]
    check = confirm("runtime", name, not wrong, f"it differs on {'; '.join(wrong)}")
    if found and not wrong:
        check = check.but(detail=f"it differs on: {'; '.join(found.values())}")
    misread = " and ".join(language for language in foreign if language in found)
    warning = (
        f"In {misread}, of which the model has letters and no words, this runtime's tokenizer "
        "gives other ids than the original's. Such text was left out of the checks."
    )
    return Evidence(measurements=(check,), warnings=(warning,) if misread else ())


def differences(texts: dict[str, str], ids_of: IdsOf, source: Reader) -> dict[str, str]:
    """Where the ids part, by the kind of each text whose ids are not the source's."""
    backend = source.tokenizer.backend
    found = {}
    for (kind, text), ids in zip(texts.items(), ids_of(list(texts.values())), strict=True):
        expected = backend.encode(text).ids
        if ids != expected:
            found[kind] = f"{kind} ({contrast(ids, expected, backend)})"
    return found


def foreign_scripts(source: Reader) -> dict[str, str]:
    """The probes that a WordPiece vocabulary only spells out, since its model never learnt them."""
    prefix = getattr(source.backend.model, "continuing_subword_prefix", None) or ""

    def is_spelt_out(text: str) -> bool:
        pieces = source.tokenizer.backend.encode(text, add_special_tokens=False).tokens
        return all(len(each.removeprefix(prefix)) == 1 or each.isascii() for each in pieces)

    alphabets = {name: text for name, text in scripts().items() if name in ALPHABETS}
    return {name: text for name, text in alphabets.items() if prefix and is_spelt_out(text)}
