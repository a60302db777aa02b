"""The stage of `vocabulary: auto`, which shares the bytes between tokens and bits.

It chooses by the calibration file and the built-in text. The passages that the vocabulary gate
reads can only get the choice refused early, and the task and the evaluation rows are never read.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

from edgeproof import formats
from edgeproof.checkpoint.device import on_device
from edgeproof.checkpoint.sidecars import write_sidecars
from edgeproof.checks.trimming import Side
from edgeproof.config.languages import DEFAULT_LANGUAGES
from edgeproof.config.pipeline import Job
from edgeproof.config.recipe import FEWEST_TOKENS
from edgeproof.data.rows import read_rows
from edgeproof.data.sampling import sampled_rows
from edgeproof.data.templates import accepted, render
from edgeproof.data.windows import calibration_windows
from edgeproof.errors import UnmetLimit
from edgeproof.formats.interface import Export
from edgeproof.graph.trace import Inexpressible, trace
from edgeproof.process.count import between, parts
from edgeproof.quantize.allocation import Costs
from edgeproof.quantize.balance import rounding_kl, with_vocabulary
from edgeproof.quantize.basis import BasisSearch
from edgeproof.quantize.calibration import LENGTH
from edgeproof.quantize.model import SENSITIVITY_ROWS, measure_costs
from edgeproof.quantize.size import SizeModel, rounded_up
from edgeproof.quantize.store import Weights
from edgeproof.records.manifest import DIRECT, Balance, Candidate
from edgeproof.stages.records import BALANCE, SIDECARS, StageInput
from edgeproof.stages.route import choose_route
from edgeproof.stages.steps.source import load, load_checked
from edgeproof.stages.steps.trim import CHOSEN_FROM, SPAN, required_tokens, words_of
from edgeproof.vocabulary.choice import built_in_text, held_out_text, ranked
from edgeproof.vocabulary.loss import entry_sizes, kept_at, read_both_ways, trimming_losses
from edgeproof.vocabulary.pieces import Pieces

OWN = "calibration"
HELD_OUT = 3
"""Every third passage measures, and the others choose the tokens."""
STEP = 64
SIZES_PER_DOUBLING = 12
GATE_SHARE = 0.8
"""Of `max_vocabulary_loss`, since the gate measures it on other passages."""
NEGLIGIBLE_SHARE = 0.1
"""Of the same limit. With no `max_size`, no more than this is given up."""
TOKENIZER_ROOM = 1.05
"""The tokens that are finally kept are not quite those whose file was measured."""
COSTS_SHARE = 0.5
"""Of the time, for the progress bar."""


@dataclass(frozen=True)
class Texts:
    own: list[str]
    """The calibration rows that choose tokens, rendered."""
    built_in: list[list[str]]
    """The passages that choose tokens, for each language."""
    held_out: dict[str, list[str]]
    """Those that measure, by their language, or as `OWN`."""


def balance(given: StageInput, folder: Path) -> None:
    plan = given.plan
    recipe = plan.job.recipe
    model = load_checked(given)
    with TemporaryDirectory() as name:
        scratch = Path(name)
        whole = Side(model, write_sidecars(plan.checkpoint, model, scratch / SIDECARS))
        pieces = Pieces(whole.tokenizer.backend)
        texts = _texts(plan.job, whole)
        required = required_tokens(whole, pieces, scratch / SIDECARS)
        wanted = ranked(whole, pieces, [texts.own] if texts.own else [], texts.built_in)
        for_tokens = 1 - COSTS_SHARE if recipe.max_size else 1
        with between(0, for_tokens / 2):
            entries = entry_sizes(pieces, required, wanted, model.config.vocab_size)
        with between(for_tokens / 2, for_tokens):
            candidates, own_shares = _trimmed(whole, pieces, entries, texts)
        if recipe.max_size:
            export = _export(given, whole, scratch)
            with between(for_tokens, 1):
                sizes, costs = _costs(export, _rows(plan.job, whole), plan.job.device)
            candidates = _rounded(candidates, export, sizes, costs, pieces, entries)

    def gate_share(tokens: int) -> float:
        """The highest loss that the gate is expected to find."""
        shares = [own_shares.get(tokens, 0)]
        for language in texts.held_out.keys() - {OWN}:
            reading = read_both_ways(whole, pieces, entries, tokens, held_out_text(language))
            shares.append(reading.trimmed_loss / reading.whole_loss - 1)
        return max(shares)

    choose_size(candidates, plan.job, gate_share).write(folder / BALANCE)


def choose_size(
    candidates: Sequence[Candidate], job: Job, gate_share: Callable[[int], float]
) -> Balance:
    """The candidate that loses least within `max_size`. The last one has every token.

    With no such limit, it is the smallest that loses next to nothing.
    """
    max_size = job.recipe.max_size
    limit = job.gates.max_vocabulary_loss or 0
    text = job.recipe.calibration.name if job.recipe.calibration else "the built-in text"
    fitting = [each for each in candidates if each.rounding_kl is not None]
    safe = [each for each in fitting if each.loss_share <= GATE_SHARE * limit]

    def passes(candidate: Candidate) -> bool:
        return gate_share(candidate.tokens) <= GATE_SHARE * limit

    if not max_size:
        negligible = NEGLIGIBLE_SHARE * limit
        chosen = next(each for each in candidates if each.loss_share <= negligible)
        why = f"the fewest that add at most {negligible:.1%} to the loss on {text}"
    elif safe:
        chosen = min(reversed(safe), key=lambda each: each.loss + (each.rounding_kl or 0))
        why = (
            f"which loses least within {max_size:g} MB on {text}: about {chosen.loss:.2g} nats a "
            f"token to trimming, and {chosen.rounding_kl:.2g} to rounding"
        )
    elif fitting and passes(fitting[-1]):
        chosen = fitting[-1]
        why = (
            f"the most that fit {max_size:g} MB, since trimming loses much on {text}: about "
            f"{chosen.loss:.2g} nats a token, and rounding {chosen.rounding_kl:.2g}"
        )
    else:
        first = bisect_left(candidates, True, len(fitting), len(candidates) - 1, key=passes)
        raise _too_small(candidates[min(first, len(candidates) - 1)], job)
    note = f"Kept {chosen.tokens:,} of {candidates[-1].tokens:,} tokens, {why}."
    return Balance(tokens=chosen.tokens, note=note, candidates=tuple(candidates))


def _too_small(smallest: Candidate, job: Job) -> UnmetLimit:
    assert smallest.least_mb
    fault = (
        f"max_size: {job.recipe.max_size:g} MB cannot be met. To stay safely within "
        f"max_vocabulary_loss, it needs {smallest.tokens:,} tokens, and then "
        f"takes {smallest.least_mb:.4g} MB."
    )
    if not job.recipe.calibration:
        fault += " A narrow task needs fewer: give its training rows as `--calibration`."
    return UnmetLimit(f"{fault} Allow more:", {"max_size": rounded_up(smallest.least_mb)}, True)


def _texts(job: Job, whole: Side) -> Texts:
    own = []
    held_out = {}
    if job.calibration_file:
        fit_rows = accepted(read_rows(job.calibration_file), whole.tokenizer)
        rows = sampled_rows(fit_rows, CHOSEN_FROM // 32, SPAN)
        own = [render(row, whole.tokenizer) for at, row in enumerate(rows) if at % HELD_OUT]
        held_out[OWN] = [words_of(row) for row in rows[::HELD_OUT]]
    built_in = []
    for language in job.recipe.languages or DEFAULT_LANGUAGES:
        passages = built_in_text(language)
        built_in.append([text for at, text in enumerate(passages) if at % HELD_OUT])
        if job.recipe.languages or not job.calibration_file:
            held_out[language] = passages[::HELD_OUT]
    return Texts(own, built_in, held_out)


def _trimmed(
    whole: Side, pieces: Pieces, entries: Tensor, texts: Texts
) -> tuple[list[Candidate], dict[int, float]]:
    """Sizes from the least to the whole vocabulary, each with what trimming to it loses.

    Also, by size, the share that it adds to the loss on the user's own text, if there is any.
    """
    most = int(entries[list(pieces.texts)].max())  # A table may have rows that no token has.
    least = min(max(int(entries.min()), FEWEST_TOKENS), most)
    count = math.ceil(SIZES_PER_DOUBLING * math.log2(most / least)) + 1
    spaced = (STEP * math.ceil(size / STEP) for size in np.geomspace(least, most, count))
    sizes = sorted({min(size, most) for size in spaced} | {most})
    losses = {
        name: trimming_losses(whole, pieces, entries, sizes, passages)
        for name, passages in parts(texts.held_out.items())
    }
    mean_nats = torch.stack([each.nats for each in losses.values()]).mean(0).tolist()
    worst_shares = torch.stack([each.share for each in losses.values()]).amax(0).tolist()
    candidates = [
        Candidate(tokens=size, loss=nats, loss_share=share)
        for size, nats, share in zip(sizes, mean_nats, worst_shares, strict=True)
    ]
    if OWN not in losses:
        return candidates, {}
    return candidates, dict(zip(sizes, losses[OWN].share.tolist(), strict=True))


def _rows(job: Job, whole: Side) -> Tensor:
    """The tokens on which rounding's costs are measured, [rows, length]."""
    file = job.calibration_file
    if file:
        windows = calibration_windows(
            file, whole.tokenizer, SENSITIVITY_ROWS, LENGTH, job.recipe.seed, whole.lead
        )
        return torch.tensor(windows)
    languages = map(built_in_text, job.recipe.languages or DEFAULT_LANGUAGES)
    stream = torch.tensor(whole.encode("\n".join(chain.from_iterable(languages))))
    lead = torch.tensor(whole.lead.tokens, dtype=torch.long)
    step = LENGTH - len(lead)
    windows_of_text = stream.unfold(0, step, max(step, len(stream) // SENSITIVITY_ROWS))
    return torch.cat([lead.expand(len(windows_of_text), -1), windows_of_text], 1)


def _export(given: StageInput, whole: Side, scratch: Path) -> Export:
    """The untrimmed model, on the route that the trimmed one will take."""
    plan = given.plan
    graph = None
    trace_error = None
    try:
        graph = trace(plan.checkpoint.name, whole.model, plan.context)
    except Inexpressible as error:
        trace_error = str(error)
    route = choose_route(plan.job.recipe, trace_error)
    model = whole.model if route == DIRECT else load(given)  # The fallback takes its model over.
    return Export(
        traced=graph if route == DIRECT else None,
        weights=Weights(model.get_parameter, scratch),
        model=model,
        tokenizer=whole.tokenizer,
        recipe=plan.job.recipe,
        context=plan.context,
    )


def _costs(export: Export, rows: Tensor, device: str) -> tuple[SizeModel, Costs]:
    """One measurement serves every size, since trimming changes nothing in the blocks."""
    recipe = export.recipe
    network = formats.get(recipe.format).network(export)
    sizes = SizeModel(network.inventory, network.scheme)
    sizes.check_groups(recipe)
    with on_device(export.model, device):
        bases = BasisSearch(network, recipe.methods, kept=())
        costs, _ = measure_costs(sizes, bases, rows.to(torch.get_default_device()), recipe.seed)
    return sizes, costs


def _rounded(
    candidates: list[Candidate],
    export: Export,
    sizes: SizeModel,
    costs: Costs,
    pieces: Pieces,
    entries: Tensor,
) -> list[Candidate]:
    """The candidates, each with its least download and with what rounding would then lose."""
    counts = [each.tokens for each in candidates]
    side_bytes = [0] * len(counts)
    if sizes.scheme.side_bytes:
        marks = sorted({*counts[:: 2 * SIZES_PER_DOUBLING], counts[-1]})
        files = (pieces.only(kept_at(entries, mark, pieces)).to_str(pretty=True) for mark in marks)
        tokenizer_bytes = np.interp(counts, marks, [len(file.encode()) for file in files])
        settings_bytes = sizes.scheme.side_bytes - export.tokenizer.path.stat().st_size
        side_bytes = [int(TOKENIZER_ROOM * each) + settings_bytes for each in tokenizer_bytes]
    rounded = []
    for candidate, beside in zip(candidates, side_bytes, strict=True):
        smaller = with_vocabulary(sizes, candidate.tokens, beside)
        kl = rounding_kl(smaller, costs, export.recipe)
        least_mb = smaller.download_mb(smaller.narrowest)
        rounded.append(candidate.but(rounding_kl=kl, least_mb=least_mb))
    return rounded
