"""A tokenizer.model for the converter, which reads SentencePiece's scores from nothing else."""

import re
from typing import Any

from transformers.convert_slow_tokenizer import import_protobuf

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def sentencepiece_model(tokenizer: dict[str, Any], rows: int) -> bytes:
    """A tokenizer.model's bytes, from a tokenizer.json with byte fallback.

    A token scores by its earliest merge.
    """
    model = tokenizer["model"]
    added = {each["id"]: each for each in tokenizer["added_tokens"]}
    texts = {token: text for text, token in model["vocab"].items()}
    texts |= {token: each["content"] for token, each in added.items()}
    merged = dict.fromkeys(left + right for left, right in model["merges"])
    ranks = {text: rank for rank, text in enumerate(merged)}
    proto = import_protobuf().ModelProto()
    proto.trainer_spec.model_type = "BPE"
    proto.trainer_spec.byte_fallback = True
    for token in range(rows):
        text = texts.get(token, f"[PAD{token}]")
        kind = NORMAL if token in texts else UNUSED
        if text == model["unk_token"]:
            kind = UNKNOWN
        elif re.fullmatch("<0x[0-9A-F]{2}>", text):
            kind = BYTE
        elif token in added:
            kind = CONTROL if added[token]["special"] else USER_DEFINED
        proto.pieces.add(piece=text, score=-ranks.get(text, len(ranks)), type=kind)
    return bytes(proto.SerializeToString())
