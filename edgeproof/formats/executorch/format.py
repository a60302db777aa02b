"""The ExecuTorch format. Its fallback takes seconds to import, so that is done on use."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.errors import InputError, RunnerError
from edgeproof.formats.executorch.checking.runtime import check_stock_runner
from edgeproof.formats.executorch.checking.tokenizer import check_native, refuse_unreadable
from edgeproof.formats.executorch.running.runner import PteRunner
from edgeproof.formats.executorch.writing.lower import write_model
from edgeproof.formats.executorch.writing.tokenizer import for_runner, write_for_runner
from edgeproof.formats.fallback.network import ModuleNetwork
from edgeproof.formats.interface import Export, Subject, graph_network, tokenizer_beside
from edgeproof.quantize.network import Network
from edgeproof.records.evidence import Evidence

MODEL = "model.pte"


def accept(export: Export) -> None:
    refuse_unreadable(export.tokenizer)
    if not export.is_direct:
        from edgeproof.formats.executorch.fallback import writer

        writer.accept(export)


def network(export: Export) -> Network:
    if export.is_direct:
        return graph_network(export)
    return ModuleNetwork(export.model, export.weights, export.scheme)


def write(export: Export, folder: Path) -> list[str]:
    write_for_runner(export.tokenizer, folder)
    if export.is_direct:
        write_model(export, folder / MODEL)
        return []
    from edgeproof.formats.executorch.fallback import writer

    return writer.write_model(export, folder / MODEL)


def check_runtime(subject: Subject) -> Evidence:
    """A bare file is run with the tokenizer that would be shipped with it."""
    folder = subject.file.parent
    source = subject.tokenizer
    try:
        beside = Tokenizer(folder) if (folder / "tokenizer.json").exists() else None
    except InputError as error:
        raise RunnerError(str(error)) from None
    with nullcontext(beside) if beside else for_runner(source) as shipped:
        evidence = Evidence(measurements=(check_native(shipped, source),))
        if evidence.measurements[0].status == "failed":
            return evidence
        return evidence + check_stock_runner(replace(subject, tokenizer=shipped))


load = PteRunner
load_tokenizer = tokenizer_beside
