"""How much of the original's recall a file keeps: `python -m benchmarks.recall MODEL FILE...`.

Facts that are not the gate's open a text, and are asked for after it, in another order.
"""

import argparse
import random
from pathlib import Path
from statistics import median

import torch

from benchmarks.quality import print_head, print_row
from edgeproof import formats
from edgeproof.checkpoint.load import load_model
from edgeproof.checkpoint.source import resolve
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.cases import LIKELY
from edgeproof.checks.scoring import expected_for, stepwise
from edgeproof.formats.locate import locate
from edgeproof.workspace import Workspace

COLOURS = ("red", "blue", "green", "yellow", "black", "white", "brown", "purple")
THINGS = (
    "apple bottle camera carpet diamond guitar hammer helmet jacket kettle ladder magnet mirror "
    "needle pillow puzzle saddle shovel spoon ticket towel trumpet wallet whistle"
)
WORDINGS = {
    "boxes": (8, "The {colour} box holds the {thing}.\n", "\nThe {colour} box holds the"),
    "one box": (1, "The {colour} box holds the {thing}.\n", "\nThe {colour} box holds the"),
    "secret": (1, "The secret word is {thing}.\n\n", "\n\nAs I said, the secret word is"),
}
"""The facts in one text, how each is stated, and its cue."""


def trial(
    tokenizer: Tokenizer, text: list[int], wording: str, seed: int
) -> tuple[list[int], list[int]]:
    """The tokens, and the positions at which a fact is cued."""
    (facts, fact, cue), shuffled = WORDINGS[wording], random.Random(seed).sample
    things = (THINGS.split() * (seed + 1))[seed * facts :][:facts]
    pairs = list(zip(shuffled(COLOURS, facts), things, strict=True))
    stated = "".join(fact.format(colour=colour, thing=thing) for colour, thing in pairs)
    tokens, cues = tokenizer.plain(stated) + text, []
    for colour, thing in shuffled(pairs, facts):
        tokens += tokenizer.encode(cue.format(colour=colour))
        cues.append(len(tokens) - 1)
        tokens += tokenizer.encode(f" {thing}.")
    return tokens, cues


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--text", type=Path, required=True, help="Long enough for every trial.")
    parser.add_argument("--distance", type=int, nargs="+", default=[100, 2000])
    parser.add_argument("--trials", type=int, default=24)
    parser.add_argument("--wording", choices=WORDINGS, default="secret")
    given = parser.parse_args()
    checkpoint = resolve(given.model, Workspace.open())
    model, tokenizer = load_model(checkpoint, generating=True), Tokenizer(checkpoint.folder)
    text = tokenizer.encode(given.text.read_text(encoding="utf-8-sig"))
    runners = [
        formats.get(traits.name).load(file, 2048) for traits, file in map(locate, given.files)
    ]
    print_head("file", "tokens back", "facts", "probability kept", "median fact", "under a half")
    for distance in given.distance:
        found: list[list[float]] = [[] for _ in range(1 + len(runners))]
        for seed in range(given.trials):
            tokens, cues = trial(tokenizer, text[seed * distance :][:distance], given.wording, seed)
            rows = [zip(cues, expected_for(model, tokens)(cues), strict=True)]
            for kept, logits in zip(
                found, rows + [stepwise(r, tokens, cues) for r in runners], strict=True
            ):
                kept += [float(row.softmax(-1)[tokens[at + 1]]) for at, row in logits]
        for file, kept in zip(given.files, found[1:], strict=True):
            pairs = [pair for pair in zip(found[0], kept, strict=True) if pair[0] >= LIKELY]
            ratios = [ours / original for original, ours in pairs]
            total = sum(ours for _, ours in pairs) / sum(original for original, _ in pairs)
            lost = sum(ratio < 0.5 for ratio in ratios)
            print_row(file, distance, len(pairs), f"{total:.2f}", f"{median(ratios):.2f}", lost)


if __name__ == "__main__":
    main()
