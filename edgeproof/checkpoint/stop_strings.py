"""Models whose turn ends in text of several plain tokens, where others have a stop token."""

import re
from collections.abc import Iterable, Iterator, Sequence

from edgeproof.checkpoint.files import read_json
from edgeproof.checkpoint.tokenizer import Tokenizer, assistant, user
from edgeproof.errors import InputError

MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


def stop_strings(tokenizer: Tokenizer) -> list[str]:
    """The text that ends the assistant's turn, if no stop token does. Otherwise an empty list.

    It must be in `stop_strings` of the generation config, or be a marker such as `<|im_end|>`.
    """
    if not tokenizer.template:
        return []
    turn = tokenizer.render([user("Question"), assistant("Answer")], answer=False)
    closing = turn.rpartition("Answer")[2]
    if set(tokenizer.encode(closing)) & set(tokenizer.stop_ids):
        return []
    path = tokenizer.path.with_name("generation_config.json")
    declared = read_json(path).get("stop_strings") if path.exists() else None
    candidates = [declared] if isinstance(declared, str) else list(declared or [])
    candidates += MARKER.findall(closing)[:1]
    return [text for text in candidates if text.strip() and text in closing][:1]


def refuse_stop_strings(name: str, tokenizer: Tokenizer) -> None:
    """For a runtime that stops only at tokens."""
    for stop in stop_strings(tokenizer):
        raise InputError(
            f"{name} ends its turns with {stop}, which is several tokens, so this format's runtime "
            "would never stop. Use a GGUF recipe, or add it to the tokenizer and train again."
        )


def until_stop(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """The pieces of an answer up to the first stop string, which is left out."""
    held = ""
    for piece in pieces:
        held += piece
        found = [held.index(stop) for stop in stops if stop in held]
        if found:
            held = held[: min(found)]
            break
        # Whatever may be the start of a stop string waits for the next piece.
        starts = (at for at in range(len(held)) if any(s.startswith(held[at:]) for s in stops))
        safe = next(starts, len(held))
        if safe:
            yield held[:safe]
        held = held[safe:]
    if held:
        yield held
