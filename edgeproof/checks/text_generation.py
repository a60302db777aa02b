"""The gates that hold a decoder's file against its original."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedModel

from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.evaluation import check_evaluation
from edgeproof.checks.generation import check_generation
from edgeproof.checks.long_context import check_long_context
from edgeproof.checks.parity import check_parity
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


def long_context(given: GateInput) -> Evidence:
    return check_long_context(given.load(), given.reference())


def generation(given: GateInput) -> Evidence:
    return check_generation(given.load, given.reference(), given.tokenizer)
