"""A saved `torch.export` program: `forward(tokens[1, S], positions[S]) -> logits[1, 1, V]`."""

import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from edgeproof.checks.decoding import greedy
from edgeproof.checks.example import answered_example
from edgeproof.checks.probes import passage
from edgeproof.config.recipe import Pt2Recipe
from edgeproof.errors import RunnerError
from edgeproof.formats.interface import Export, Subject, tokenizer_beside
from edgeproof.formats.pt2.fallback import exported_program
from edgeproof.formats.pt2.program import Program
from edgeproof.process.subprocesses import PYTHON, run
from edgeproof.quantize.network import Network
from edgeproof.records.evidence import Evidence, confirm

NEW_TOKENS = 16


def accept(export: Export) -> None:
    if not export.is_direct:  # The direct writer takes any graph.
        exported_program(export)


def network(export: Export) -> Network:
    raise NotImplementedError("pt2 programs are not quantised.")


def write(export: Export, folder: Path) -> list[str]:
    facts: dict[str, Any] = {"context": export.context, "stop_ids": export.tokenizer.stop_ids}
    if export.is_direct:
        ring_cache = export.recipe.of(Pt2Recipe).ring_cache
        module = Program(export.graph, export.weights, export.context, ring_cache)
        length = torch.export.Dim("length", min=1, max=export.context)
        program = torch.export.export(
            module,
            (torch.zeros(1, 3, dtype=torch.int64), torch.arange(3)),
            dynamic_shapes=({1: length}, {0: length}),
        )
        facts["ring"] = module.ring
    else:
        program = exported_program(export)
    _save(program, facts, folder)
    return []


def _save(program: torch.export.ExportedProgram, facts: dict[str, Any], folder: Path) -> None:
    program.example_inputs = None  # They would be saved as a pickle.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It names paths on this machine.
    torch.export.save(
        program, folder / "model.pt2", extra_files={"edgeproof.json": json.dumps(facts)}
    )


class Pt2Runner:
    keeps_all = False

    def __init__(self, file: Path, context: int) -> None:
        extra = {"edgeproof.json": ""}
        try:
            _refuse_pickles(file)
            self.module = torch.export.load(file, extra_files=extra).module()
        except (RuntimeError, ValueError, KeyError, zipfile.BadZipFile) as error:
            raise RunnerError(f"torch cannot load {file.name}: {error}") from None
        facts = json.loads(extra["edgeproof.json"] or "{}")
        self.context: int = facts.get("context", context)
        self.stop_ids: list[int] = facts.get("stop_ids", [])
        self.ring: int | None = facts.get("ring")
        self.position = 0

    def reset(self) -> None:
        self.position = 0

    def go_back(self, position: int) -> None:
        self.position = position

    @torch.no_grad()
    def feed(self, tokens: Sequence[int], keep: int = 1) -> Tensor:
        positions = torch.arange(len(tokens)) + self.position
        try:
            logits: Tensor = self.module(torch.tensor([tokens]), positions)
        except (RuntimeError, AssertionError, ValueError, IndexError) as error:
            raise RunnerError(f"the program rejected a step: {error}", self.position) from None
        self.position += len(tokens)
        return logits[0, -1:]


def _refuse_pickles(file: Path) -> None:
    """torch.export.load unpickles sample inputs and any weight that its archive marks for it."""
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            name = member.filename
            marked = name.endswith("_config.json") and any(
                entry["use_pickle"] for entry in json.loads(archive.read(member))["config"].values()
            )
            if marked or (name.endswith((".pt", ".so", ".dylib")) and member.file_size):
                raise RunnerError(f"{file.name} holds pickled or compiled code, which is never run")


load = Pt2Runner
load_tokenizer = tokenizer_beside


def check_runtime(subject: Subject) -> Evidence:
    prompt = subject.tokenizer.opening(passage("filler"))[: min(400, subject.context // 2)]
    runner = load(subject.file, subject.context)
    expected = greedy(runner, prompt, (), NEW_TOKENS)
    example = answered_example(runner, subject.tokenizer)
    del runner
    script = Path(__file__).with_name("plain_torch.py")
    done = run([*PYTHON, script, subject.file, json.dumps(prompt), NEW_TOKENS])
    done.check("Plain torch")
    reply = json.loads(done.output)
    tokens = reply.pop("tokens")
    fault = f"it wrote {tokens}, not {expected}"
    check = confirm("runtime", "plain torch gives the checked answer", tokens == expected, fault)
    return Evidence(measurements=(check,), metrics=reply, example=example)
