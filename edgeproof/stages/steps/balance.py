"""The stage of `vocabulary: auto`, which shares the bytes between tokens and bits.

It reads the calibration file and the built-in text, and nothing that a gate gives its verdict by.
"""

import math
from collections.abc import Sequence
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
from edgeproof.quantize.allocation import Costs
from edgeproof.quantize.balance import rounding_kl, with_vocabulary
from edgeproof.quantize.basis import BasisSearch
from edgeproof.quantize.calibration import LENGTH
from edgeproof.quantize.model import SENSITIVITY_ROWS, measure_costs
from edgeproof.quantize.size import SizeModel, rounded_up
from edgeproof.quantize.store import Weights
from edgeproof.records.manifest import DIRECT, Balance, Candidate
from edgeproof.stages.records import BALANCE, SIDECARS, JobPlan, StageInput
from edgeproof.stages.route import choose_route
from edgeproof.stages.steps.source import load_checked
from edgeproof.stages.steps.trim import CHOSEN_FROM, SPAN, required_tokens, words_of
from edgeproof.vocabulary.choice import built_in_text, ranked
from edgeproof.vocabulary.loss import entry_sizes, kept_at, trimming_losses
from edgeproof.vocabulary.pieces import Pieces

HELD_OUT = 3
"""Every third passage measures, and the others choose the tokens."""
STEP = 64
SIZES_PER_DOUBLING = 12
GATE_SHARE = 0.7
"""Of `max_vocabulary_loss`, since the gate measures it on other passages."""
NEGLIGIBLE_SHARE = 0.1
"""Of the same limit. With no `max_size`, no more than this is given up."""
TOKENIZER_ROOM = 1.05
"""The tokens that are finally kept are not quite those whose file was measured."""


@dataclass(frozen=True)
class Texts:
    own: list[str]
    """The calibration rows that choose tokens, rendered."""
    built_in: list[list[str]]
    """The passages that choose tokens, for each language."""
    held_out: dict[str, list[str]]
    """Those that measure, by the name of their file or language."""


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
        entries = entry_sizes(pieces, required, wanted, model.config.vocab_size)
        candidates = _trimmed(whole, pieces, entries, texts)
        if recipe.max_size:
            export = _export(plan, whole, scratch)
            sizes, costs = _costs(export, _rows(plan.job, whole), plan.job.device)
            candidates = _rounded(candidates, export, sizes, costs, pieces, entries)
    measured_on = recipe.calibration.name if recipe.calibration else "the built-in text"
    choose_size(candidates, plan.job, measured_on).write(folder / BALANCE)


def choose_size(candidates: Sequence[Candidate], job: Job, measured_on: str) -> Balance:
    """Of those that the gate would pass, the one that loses least within `max_size`.

    With no such limit, it is the smallest that loses next to nothing. The last has every token.
    """
    max_size = job.recipe.max_size
    limit = job.gates.max_vocabulary_loss or 0
    share = GATE_SHARE if max_size else NEGLIGIBLE_SHARE
    passing = [each for each in candidates if each.loss_share <= share * limit]
    chosen = passing[0]
    why = f"the fewest that add under {share * limit:.1%} to the loss on {measured_on}"
    if max_size:
        fitting = [each for each in passing if each.rounding_kl is not None]
        if not fitting:
            raise _too_small(passing[0], job, measured_on)
        chosen = min(reversed(fitting), key=lambda each: each.loss + (each.rounding_kl or 0))
        why = (
            f"which loses least within {max_size:g} MB on {measured_on}: about {chosen.loss:.2g} "
            f"nats a token to trimming, and {chosen.rounding_kl:.2g} to rounding"
        )
    note = f"Kept {chosen.tokens:,} of {candidates[-1].tokens:,} tokens, {why}."
    return Balance(tokens=chosen.tokens, note=note, candidates=tuple(candidates))


def _too_small(smallest: Candidate, job: Job, measured_on: str) -> UnmetLimit:
    assert smallest.least_mb
    fault = (
        f"max_size: {job.recipe.max_size:g} MB cannot be met. To stay safely within "
        f"max_vocabulary_loss on {measured_on}, it needs {smallest.tokens:,} tokens, and then "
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
        held_out["calibration"] = [words_of(row) for row in rows[::HELD_OUT]]
    built_in = []
    for language in job.recipe.languages or DEFAULT_LANGUAGES:
        passages = built_in_text(language)
        built_in.append([text for at, text in enumerate(passages) if at % HELD_OUT])
        if job.recipe.languages or not job.calibration_file:
            held_out[language] = passages[::HELD_OUT]
    return Texts(own, built_in, held_out)


def _trimmed(whole: Side, pieces: Pieces, entries: Tensor, texts: Texts) -> list[Candidate]:
    """Sizes from the least to the whole vocabulary, each with what trimming to it loses."""
    most = int(entries[list(pieces.texts)].max())  # A table may have rows that no token has.
    least = min(max(int(entries.min()), FEWEST_TOKENS), most)
    count = math.ceil(SIZES_PER_DOUBLING * math.log2(most / least)) + 1
    spaced = (STEP * math.ceil(size / STEP) for size in np.geomspace(least, most, count))
    sizes = sorted({min(size, most) for size in spaced} | {most})
    losses = [
        trimming_losses(whole, pieces, entries, sizes, passages)
        for passages in texts.held_out.values()
    ]
    mean_nats = torch.stack([each.nats for each in losses]).mean(0).tolist()
    worst_shares = torch.stack([each.share for each in losses]).amax(0).tolist()
    return [
        Candidate(tokens=size, loss=nats, loss_share=share)
        for size, nats, share in zip(sizes, mean_nats, worst_shares, strict=True)
    ]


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


def _export(plan: JobPlan, whole: Side, scratch: Path) -> Export:
    """The untrimmed model, on the route that the trimmed one will take."""
    graph = None
    trace_error = None
    try:
        graph = trace(plan.checkpoint.name, whole.model, plan.context)
    except Inexpressible as error:
        trace_error = str(error)
    route = choose_route(plan.job.recipe, trace_error)
    return Export(
        traced=graph if route == DIRECT else None,
        weights=Weights(whole.model.get_parameter, scratch),
        model=whole.model,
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
