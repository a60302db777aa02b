"""The gates that hold a decoder's file against its original."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedModel

from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks import probes
from edgeproof.checks.closeness import on_probes_kept_apart, score_rounds
from edgeproof.checks.divergence import Score
from edgeproof.checks.evaluation import check_evaluation
from edgeproof.checks.generation import check_generation
from edgeproof.checks.long_context import check_long_context
from edgeproof.checks.parity import check_parity, closeness_by_kind
from edgeproof.checks.reference import Reference
from edgeproof.checks.runner import Runner
from edgeproof.config.rows import RowFile
from edgeproof.records.evidence import Evidence


@dataclass(frozen=True)
class GateInput:
    load: Callable[[], Runner]
    """Opens the file in its runtime, afresh on each call."""
    original: PreTrainedModel
    tokenizer: Tokenizer
    reference_folder: Path
    evaluation: RowFile | None
    calibration: RowFile | None

    def reference(self) -> Reference:
        return Reference(self.reference_folder, self.original)


def parity(given: GateInput) -> Evidence:
    runner = given.load()
    evidence = check_parity(runner, given.reference(), given.tokenizer)
    if given.evaluation:
        evidence += check_evaluation(
            runner, given.original, given.tokenizer, given.evaluation, given.calibration
        )
    return evidence


def longer_probes(given: GateInput) -> Evidence:
    """Its checks and figures have the names of the first passages', and take their place."""
    return closeness_by_kind(_scored(given, [probes.first_round(), *probes.rounds("longer")]))


def kept_apart(given: GateInput) -> Evidence:
    return on_probes_kept_apart(_scored(given, probes.rounds("apart")))


def _scored(given: GateInput, rounds: list[probes.Round]) -> dict[str, list[Score]]:
    context = given.reference().probes.context
    return score_rounds(given.load(), given.original, given.tokenizer, rounds, context)


def long_context(given: GateInput) -> Evidence:
    return check_long_context(given.load(), given.reference())


def generation(given: GateInput) -> Evidence:
    return check_generation(given.load, given.reference(), given.tokenizer)
