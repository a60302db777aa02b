"""The user's tokens come first, then those of their languages, then what the original expects."""

from importlib.resources import files
from pathlib import Path

import pytest

from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.trimming import Side
from edgeproof.config import document
from edgeproof.config.languages import LANGUAGES
from edgeproof.config.recipe import Recipe
from edgeproof.errors import InputError
from edgeproof.vocabulary import choice
from edgeproof.vocabulary.choice import built_in_text, choose, ranked
from edgeproof.vocabulary.pieces import Pieces
from tests.vocabulary.kinds import SIZE, model_for, save

LETTER = "и"
"""Two bytes, which one merge joins."""
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    model = model_for("phi")
    return Side(model, Tokenizer(save(model, tmp_path_factory.mktemp("whole"))))


@pytest.fixture
def kept(whole, monkeypatch):
    monkeypatch.setattr(choice, "PREDICTED", 64)
    pieces = Pieces(whole.tokenizer.backend)

    def texts(size, languages, own=()):
        wanted = ranked(whole, pieces, own, list(map(built_in_text, languages)))
        tokens = choose(pieces, pieces.required(), wanted, size, whole.model.config.vocab_size)
        return {whole.tokenizer.decode([token]) for token in tokens}

    return texts


def test_the_users_text_comes_before_a_language_and_that_before_the_order(kept):
    assert {" the", LETTER} & kept(360, ["en"]) == {" the"}
    assert LETTER in kept(360, ["ru"]) - kept(360, ["fr"])
    assert {" the", LETTER} <= kept(360, ["en"], [[LETTER]])


def test_a_token_that_the_original_expects_is_kept_though_no_text_has_it(whole, kept):
    token, found = SIZE - 1, []  # The last merge's, on the way to no other.
    for change in (-20, 40, -20):
        whole.model.lm_head.bias.data[token] += change
        found.append(whole.tokenizer.decode([token]) in kept(440, ["ko"]))
    assert found[:2] == [False, True]


def test_each_language_has_text_that_nothing_is_scored_on():
    shipped = (files("edgeproof.vocabulary") / "texts").iterdir()
    assert {path.name.removesuffix(".txt") for path in shipped} == set(LANGUAGES)
    scored = [*ROOT.glob("edgeproof/checks/probes/*.txt"), *ROOT.glob("benchmarks/texts/*.txt")]
    assert len(scored) > 10

    def runs(texts):
        joined = " ".join(" ".join(texts).split()).encode()
        return {joined[at : at + 40] for at in range(len(joined) - 39)}

    ours = runs(text for language in LANGUAGES for text in built_in_text(language))
    assert not ours & runs(path.read_text(encoding="utf-8") for path in scored)


@pytest.mark.parametrize(
    "written", ["fr,en", " FR, en ", "French English", ["fr-CA", "en_US", "fr"], ["en,fr"]]
)
def test_languages_as_people_write_them(written):
    recipe = document.validate(Recipe, {"base": "pt2", "vocabulary": 300, "languages": written})
    assert recipe.languages == ("en", "fr")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"languages": "fr"}, "Set vocabulary too"),
        ({"vocabulary": 300, "languages": "frensh"}, "for frensh. Did you mean french?"),
        ({"vocabulary": 300, "languages": "../x"}, "no built-in text for ../x.*as `calibration`"),
        ({"vocabulary": 64}, "vocabulary: .* 256"),
        ({"vocabulary": True}, "vocabulary: this takes a number"),
    ],
)
def test_bad_keys(keys, message):
    with pytest.raises(InputError, match=message):
        document.validate(Recipe, {"base": "pt2"} | keys)
