"""A Unigram tokenizer.json as a SentencePiece model with the same ids."""

from base64 import b64decode
from typing import Any

from transformers.convert_slow_tokenizer import import_protobuf

from edgeproof.checkpoint.reader import Reader

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = range(1, 5)


def unigram_model(file: dict[str, Any], reader: Reader) -> Any:
    model = file["model"]
    pieces = {token: (text, score, NORMAL) for token, (text, score) in enumerate(model["vocab"])}
    for added in file["added_tokens"]:
        pieces[added["id"]] = (added["content"], 0, CONTROL if added["special"] else USER_DEFINED)
    pieces[model["unk_id"]] = (pieces[model["unk_id"]][0], 0, UNKNOWN)

    proto = import_protobuf().ModelProto()
    for _, (text, score, kind) in sorted(pieces.items()):
        proto.pieces.add(piece=text, score=score, type=kind)
    proto.trainer_spec.model_type = "UNIGRAM"
    proto.trainer_spec.unk_piece = pieces[model["unk_id"]][0]
    if reader.opening is not None and reader.closing is not None:
        proto.trainer_spec.bos_piece = pieces[reader.opening][0]
        proto.trainer_spec.eos_piece = pieces[reader.closing][0]
    normalizer = file["normalizer"] or {}
    for step in normalizer.get("normalizers", [normalizer]):
        if step.get("precompiled_charsmap"):
            proto.normalizer_spec.precompiled_charsmap = b64decode(step["precompiled_charsmap"])
    return proto
