"""A WordPiece tokenizer, restated for ExecuTorch, gives the same ids there and in `tokenizers`."""

import json
import random

import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers

from edgeproof.checks.probes import passage
from edgeproof.checks.token_ids import UNUSUAL
from edgeproof.encoders.probes import scripts
from edgeproof.formats.executorch.encoder import wordpiece
from edgeproof.formats.executorch.running.native_tokenizer import framed_ids
from tests.pieces import word_pieces

pytestmark = pytest.mark.in_process
SPECIAL = ["[SEP]", "[UNK]"]


@pytest.mark.parametrize("lowercase", [True, False])
def test_it_gives_the_same_ids(tmp_path, monkeypatch, lowercase):
    source = tokenizers.Tokenizer(tokenizers.models.WordPiece())
    source.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    source.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    known = [passage("prose"), passage("code"), *scripts().values()]
    source.model = word_pieces(source, known, 1500, SPECIAL)
    source.add_special_tokens(SPECIAL)
    monkeypatch.setattr(wordpiece, "PIECES_AT_ONCE", 100)
    restated = wordpiece.as_bpe(json.loads(source.to_str()), source)
    path = tmp_path / "tokenizer.json"
    path.write_text(json.dumps(restated))

    choose = random.Random(0)
    words = " ".join([*known, *UNUSUAL.values(), "[SEP]", "e" * 101]).split(" ")
    joints = ["", " ", " ", "\n", "'", "É"]
    texts = [
        "".join(word + choose.choice(joints) for word in choose.sample(words, 12))
        for _ in range(150)
    ]
    texts += [*known, "", " "]
    expected = [source.encode(text).ids for text in texts]
    assert [tokenizers.Tokenizer.from_file(str(path)).encode(known[0]).ids] == [
        source.encode(known[0]).ids
    ]
    assert framed_ids(path, texts, framed=False) == expected
