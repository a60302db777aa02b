"""What each token of a tokenizer.json is made from, and that file with only some of its tokens."""

import json
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import tokenizers

from edgeproof.errors import InputError

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
SPACE = "▁"


class Pieces:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self.file: dict[str, Any] = json.loads(backend.to_str())
        model = self.model = self.file["model"]
        marked = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        if model["type"] not in ("BPE", "Unigram") or marked:
            kind = model["type"] + (" with marks for the parts of a word" if marked else "")
            raise InputError(
                f"vocabulary: only BPE and Unigram tokenizers can be trimmed, and this is {kind}. "
                "Leave vocabulary out."
            )
        self.ids: dict[str, int] = backend.get_vocab()
        self.texts = {at: text for text, at in self.ids.items()}
        self.ranks = {(a, b): rank for rank, (a, b) in enumerate(model.get("merges", ()))}

    def required(self) -> set[int]:
        """Added tokens, bytes, and each character that the bytes could not stand for."""
        spelled = {at for at, byte in enumerate(BYTES) if byte in self.ids}
        spelled = spelled if self.model.get("byte_fallback") else set()
        texts = [*BYTES, self.model.get("unk_token")] + [
            text
            for text in self.ids
            if len(text) == 1 and (text.isascii() or text == SPACE or {*text.encode()} - spelled)
        ]
        ids = [*map(self.ids.get, texts), self.model.get("unk_id")]
        ids += [token["id"] for token in self.file["added_tokens"]]
        ids += [each[at] for each, at in _id_places(self.file["post_processor"])]
        return {at for at in ids if at in self.texts}

    def path(self, token: int) -> set[int]:
        """A token, its characters, and whatever is merged on the way to it.

        Within any text, a token is made by the same merges as when it stands alone.
        """
        parts = list(self.texts[token])
        made = {self.texts[token], *parts}
        while ranked := [
            (self.ranks[pair], at) for at, pair in enumerate(pairwise(parts)) if pair in self.ranks
        ]:
            _, at = min(ranked)
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
            made.add(parts[at])
        if self.ranks and len(parts) > 1:  # No merge makes it, so it is only ever found whole.
            return {token}
        return {self.ids[text] for text in made if text in self.ids}

    def order(self) -> list[int]:
        """Every token, from the commonest in the tokenizer's own training text.

        That is by score or by merge, since ids may be alphabetical. No merge makes a character, and
        SentencePiece lists those last, so they are spread evenly among the others.
        """
        if self.model["type"] == "Unigram":
            kinds = [[text for text, _ in sorted(self.model["vocab"], key=lambda each: -each[1])]]
        else:
            merged = dict.fromkeys(a + b for a, b in self.ranks)
            kinds = [[*merged], sorted(self.ids.keys() - merged, key=self.ids.__getitem__)]
        shares = {self.ids[text]: at / len(kind) for kind in kinds for at, text in enumerate(kind)}
        return sorted(self.texts, key=lambda token: (shares.get(token, 0), token))

    def only(self, kept: Sequence[int]) -> tokenizers.Tokenizer:
        """The tokenizer whose id i is `kept[i]`, with every merge that those allow."""
        new = {old: at for at, old in enumerate(kept)}
        model = dict(self.model)
        if model["type"] == "Unigram":
            model["vocab"] = [each for at, each in enumerate(model["vocab"]) if at in new]
            model["unk_id"] = new.get(model["unk_id"])
        else:
            left = {text: new[at] for text, at in model["vocab"].items() if at in new}
            merges = [(a, b) for a, b in self.ranks if a in left and b in left and a + b in left]
            model |= {"vocab": left, "merges": merges}
        processor = json.loads(json.dumps(self.file["post_processor"]))
        for each, at in _id_places(processor):
            each[at] = new[each[at]]
        added = [token | {"id": new[token["id"]]} for token in self.file["added_tokens"]]
        changes = {"model": model, "added_tokens": added, "post_processor": processor}
        return tokenizers.Tokenizer.from_str(json.dumps(self.file | changes))


def _id_places(processor: dict[str, Any] | None) -> Iterable[tuple[list[Any], int]]:
    """Each list in a post-processor that holds an id, with where."""
    processor = processor or {}
    for each in processor.get("processors", ()):
        yield from _id_places(each)
    for token in processor.get("special_tokens", {}).values():
        yield from ((token["ids"], at) for at in range(len(token["ids"])))
    yield from ((processor[role], 1) for role in ("sep", "cls") if role in processor)
