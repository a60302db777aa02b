"""An encoder's tokenizer in a GGUF file, with the special tokens that frame each text."""

import json
from typing import Any

from edgeproof_llama import gguf
from tokenizers.models import WordPiece
from transformers.convert_slow_tokenizer import import_protobuf

from edgeproof.checkpoint.reader import Reader
from edgeproof.formats.gguf.pieces import sentencepiece_model
from edgeproof.formats.gguf.vocabulary import choose_space, choose_splitter
from edgeproof.formats.unigram import unigram_model

KINDS = gguf.TokenType
WORDPIECE = "bert\0"
"""llama.cpp reads up to the NUL. Ollama 0.24 does not know this name, and so runs the file in
llama.cpp: its own WordPiece gives [UNK] for `café` and `$5`."""
File = dict[str, Any]


def add_vocabulary(writer: Any, reader: Reader, rows: int) -> None:
    """The file's sizes must have been written, since a splitter is chosen by loading it."""
    file = json.loads(reader.tokenizer.backend.to_str())
    file["added_tokens"] = [each for each in file["added_tokens"] if each["id"] < rows]
    _add_frame(writer, reader)
    model = file["model"]
    if model["type"] == "WordPiece":
        _add_wordpiece(writer, reader, file, rows)
    elif model["type"] == "Unigram":
        proto = unigram_model(file, reader)
        _add_pieces(writer, "t5", proto, rows)
        writer.add_add_space_prefix(True)
        writer.add_remove_extra_whitespaces(True)
        if proto.normalizer_spec.precompiled_charsmap:
            writer.add_precompiled_charsmap(proto.normalizer_spec.precompiled_charsmap)
    elif model.get("byte_fallback"):
        proto = import_protobuf().ModelProto.FromString(sentencepiece_model(file, rows))
        _add_pieces(writer, "llama", proto, rows)
        choose_space(writer, reader.tokenizer)
    else:
        _add_tokens(writer, "gpt2", file, model["vocab"], rows)
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
        writer.add_normalizer_nfc(_normalized(reader, "e\u0301") == "é")
        choose_splitter(writer, reader.tokenizer)


def is_cased_wordpiece(reader: Reader) -> bool:
    """Whether it keeps capitals or accents, which the llama.cpp in Ollama 0.24 never does."""
    return isinstance(reader.backend.model, WordPiece) and _normalized(reader, "É") != "e"


def _add_frame(writer: Any, reader: Reader) -> None:
    writer.add_add_bos_token(reader.opening is not None)
    writer.add_add_eos_token(reader.closing is not None)
    # Ollama looks for these under the architecture, and else cuts a long text a token too short.
    writer.add_bool(f"{writer.arch}.add_bos_token", reader.opening is not None)
    writer.add_bool(f"{writer.arch}.add_eos_token", reader.closing is not None)
    writer.add_pad_token_id(reader.pad_id)
    # A default may be past the end of this vocabulary.
    writer.add_bos_token_id(reader.pad_id if reader.opening is None else reader.opening)
    closing = reader.pad_id if reader.closing is None else reader.closing
    writer.add_eos_token_id(closing)
    writer.add_sep_token_id(closing)
    (pair,) = reader.encode([("a", "a")])
    writer.add_add_sep_token(
        pair.ids.count(closing) == 3
    )  # As RoBERTa, with two between the texts.


def _add_wordpiece(writer: Any, reader: Reader, file: File, rows: int) -> None:
    """llama.cpp marks the tokens that start a word, and not those that go on."""
    model = file["model"]
    prefix = model["continuing_subword_prefix"]
    vocabulary = {
        piece.removeprefix(prefix)
        if piece.startswith(prefix) and piece != prefix
        else f"▁{piece}": token
        for piece, token in model["vocab"].items()
    }
    _add_tokens(writer, WORDPIECE, file, vocabulary, rows)
    writer.add_tokenizer_pre("default")
    writer.add_unk_token_id(model["vocab"][model["unk_token"]])
    writer.add_mask_token_id(reader.pad_id)
    writer.add_normalizer_lowercase(_normalized(reader, "É").islower())
    writer.add_normalizer_strip_accents(_normalized(reader, "É").isascii())


def _normalized(reader: Reader, text: str) -> str:
    normalizer = reader.backend.normalizer
    return str(normalizer.normalize_str(text)) if normalizer else text


def _add_tokens(writer: Any, kind: str, file: File, vocabulary: dict[str, int], rows: int) -> None:
    tokens = {token: (text, KINDS.NORMAL) for text, token in vocabulary.items()}
    for added in file["added_tokens"]:
        tokens[added["id"]] = (
            added["content"],
            KINDS.CONTROL if added["special"] else KINDS.USER_DEFINED,
        )
    listed = [tokens.get(token, (f"[PAD{token}]", KINDS.UNUSED)) for token in range(rows)]
    writer.add_tokenizer_model(kind)
    writer.add_token_list([text for text, _ in listed])
    writer.add_token_types([each for _, each in listed])


def _add_pieces(writer: Any, kind: str, proto: Any, rows: int) -> None:
    """SentencePiece numbers its types of token as llama.cpp does."""
    for token in range(len(proto.pieces), rows):
        proto.pieces.add(piece=f"[PAD{token}]", type=int(KINDS.UNUSED))
    types = [piece.type for piece in proto.pieces]
    writer.add_tokenizer_model(kind)
    writer.add_tokenizer_pre("default")
    writer.add_token_list([piece.piece for piece in proto.pieces])
    writer.add_token_scores([piece.score for piece in proto.pieces])
    writer.add_token_types(types)
    if KINDS.UNKNOWN in types:
        writer.add_unk_token_id(types.index(KINDS.UNKNOWN))
