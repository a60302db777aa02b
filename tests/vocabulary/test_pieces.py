"""Whichever tokens are kept, any text still encodes, and each kept token can still be made."""

import json
import random

import pytest
from tokenizers import Tokenizer, models, processors

from edgeproof.errors import InputError
from edgeproof.vocabulary.choice import choose
from edgeproof.vocabulary.pieces import Pieces
from edgeproof.vocabulary.settings import named_ids, renumbered
from tests.models import SPECIAL
from tests.vocabulary.kinds import KINDS, TEXT, UNMADE, backend_of

WORDS = " ".join(TEXT).split()
ODD = [*" \n\t\x00▁é雪😀\ufeff", "   ", "\r\n", "12345", " zyzzyva", "<call>", *SPECIAL]


def random_text(draw):
    parts = [f" {word}" for word in draw.choices(WORDS, k=draw.randrange(4))]
    parts += draw.choices([*ODD, chr(draw.randrange(0xD800))], k=draw.randrange(3))
    return "".join(draw.sample(parts, len(parts)))


@pytest.mark.parametrize("kind", KINDS)
def test_any_text_survives_any_choice(kind):
    whole, draw, unchanged, longer = backend_of(kind), random.Random(0), 0, 0
    pieces, rows = Pieces(whole), whole.get_vocab_size()
    for _ in range(8):
        size = draw.randrange(len(pieces.required()), rows + 1)
        kept = choose(pieces, pieces.required(), draw.sample(range(rows), rows), size, rows)
        trimmed = pieces.only(kept)
        assert size - 2 <= len(kept) <= size
        assert trimmed.get_vocab() == {whole.id_to_token(old): at for at, old in enumerate(kept)}
        for text in (random_text(draw) for _ in range(100)):
            before, after = whole.encode(text).ids, trimmed.encode(text).ids
            assert trimmed.decode(after, False) == whole.decode(before, False)
            if set(before) <= set(kept):
                assert [kept[token] for token in after] == before
            unchanged += set(before) <= set(kept)
            longer += len(after) > len(before)
    assert min(unchanged, longer) > 50


def test_a_token_that_no_merge_makes_is_kept_whole():
    pieces = Pieces(backend_of("ignore_merges"))
    kept = choose(pieces, pieces.required(), [pieces.ids[UNMADE]], 300, 1000)
    assert pieces.only(kept).encode(" zyzzyva").tokens == ["<bos>", UNMADE]


@pytest.mark.parametrize(
    ("kind", "common", "rare"),
    [
        ("ignore_merges", "Ġthe", "Ġhad"),
        ("unigram", "▁the", "x"),
    ],
)
def test_the_order_is_by_use_and_not_by_id(kind, common, rare):
    pieces = Pieces(backend_of(kind))
    order = [pieces.texts[token] for token in pieces.order()]
    assert order.index(common) < order.index(rare)
    assert sorted(order) == sorted(pieces.ids)


def test_characters_that_are_listed_last_are_not_last_in_order():
    pieces = Pieces(backend_of("byte fallback"))
    merged = [at for at, token in enumerate(pieces.order()) if pieces.path(token) != {token}]
    assert pieces.order().index(pieces.ids["a"]) < max(merged)


def test_the_ids_of_a_roberta_post_processor():
    whole = Tokenizer.from_str(backend_of("byte-level").to_str())
    ends = [(text, whole.token_to_id(text)) for text in ("<eos>", "<bos>")]
    whole.post_processor = processors.RobertaProcessing(*ends)
    pieces = Pieces(whole)
    trimmed = pieces.only(sorted(pieces.required()))
    assert [*map(trimmed.id_to_token, trimmed.encode("a").ids)] == ["<bos>", "a", "<eos>"]


@pytest.mark.parametrize(
    ("model", "named"),
    [
        (models.WordPiece({"a": 0}), "WordPiece"),
        (models.BPE({"a": 0}, [], end_of_word_suffix="</w>"), "BPE with marks"),
    ],
)
def test_other_kinds_are_refused(model, named):
    with pytest.raises(InputError, match=f"only BPE and Unigram .* this is {named}"):
        Pieces(Tokenizer(model))


def test_a_size_without_room_for_the_bytes_says_what_they_take():
    pieces = Pieces(backend_of("byte-level"))
    with pytest.raises(InputError, match=r"vocabulary: 256 is too few.* take 262\."):
        choose(pieces, pieces.required(), [], 256, 1000)


def test_every_id_in_a_config_is_renumbered():
    old = {
        "eos_token_id": [90, 999, 50],
        "pad_token_id": -1,
        "image_token_index": 100,
        "unk_token_id": 999,
        "suppress_tokens": [7],
        "bad_words_ids": [[7, 50]],
        "forced_decoder_ids": [[7, 50]],
        "sequence_bias": [[[50, 90], 7]],
        "vocab_size": 100,
        "vocab_size_per_layer_input": 60,
        "top_k": 50,
    }
    before = json.dumps(old)
    assert named_ids(old) == {7, 50, 90, 100, 999}
    assert renumbered(old, [0, 7, 50, 90, 100]) == {
        "eos_token_id": [3, 2],
        "pad_token_id": -1,
        "image_token_index": 4,
        "unk_token_id": None,
        "suppress_tokens": [1],
        "bad_words_ids": [[1, 2]],
        "forced_decoder_ids": [[7, 2]],
        "sequence_bias": [[[2, 3], 7]],
        "vocab_size": 4,
        "vocab_size_per_layer_input": 3,
        "top_k": 50,
    }
    assert json.dumps(old) == before
