"""Convert a tiny model of every decoder type in transformers, and write the support table.

    python -m benchmarks.support FOLDER [TYPE ...]

FOLDER keeps each type's result. A later run traces every type again, which is quick, and lowers
only those that have no passing result on their route. Each run writes the table again.
"""

import gc
import multiprocessing
import os
import re
import sys
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.auto import modeling_auto

from benchmarks.support_models import VOCABULARY, NotTiny, tiny_model
from edgeproof.checks.divergence import kl_between
from edgeproof.config import document
from edgeproof.config.gates import BUDGETS
from edgeproof.config.pipeline import Pipeline
from edgeproof.errors import InputError
from edgeproof.formats.executorch.running.runner import PteRunner
from edgeproof.formats.fallback.refusal import Unexportable
from edgeproof.records.base import Record
from edgeproof.stages.plan import preflight
from edgeproof.stages.records import JobPlan, StageInput
from edgeproof.stages.route import choose_route, trace_error_in
from edgeproof.stages.steps.convert import lower
from edgeproof.stages.steps.export import export
from edgeproof.workspace import Workspace

CONTEXT, SECONDS = 128, 900
STEPS = ((0, 5), (5, 6), (6, 47), (47, 48), (48, 49), (47, 60), (6, 9), (9, 128), (0, 1), (1, 3))
"""From and to. Three go back, and each time other tokens follow."""
PAGE = Path(__file__).parents[1] / "docs/models.md"
TABLE = re.compile(r"(?<=<!-- support -->\n).*(?=<!-- /support -->)", re.DOTALL)
LAYER = re.compile(r"^\S+ (\(\w+\) )?")
"""The layer's path and class, with which a refusal starts."""
Kind = Literal[
    "direct", "fallback", "refused", "wrong logits", "crashed", "not built", "not measured"
]
PASSED: tuple[Kind, ...] = ("direct", "fallback")
LABELS = {"not built": "could not be built tiny"}


class Result(Record):
    kind: Kind
    reason: str = ""
    kl: float | None = None


def convert(model_type: str, earlier: Result | None) -> Result:
    try:
        model = _shallowest(model_type)
    except NotTiny as error:
        return Result(kind="not built", reason=str(error))
    with TemporaryDirectory() as name:
        folder = Path(name)
        try:
            given = _saved(model, folder / model_type)
            export(given, given.inputs["export"])
            route = choose_route(given.plan.job.recipe, trace_error_in(given.inputs["export"]))
            kind: Kind = "direct" if route == "direct" else "fallback"
            if earlier and earlier.kind == kind == "fallback":
                return earlier
            if kind == "fallback":  # What it falls back to, in half the time of a chunk.
                job = given.plan.job.but(recipe=given.plan.job.recipe.but(prefill_chunk=1))
                given = given.but(plan=given.plan.but(job=job))
            lower(given, folder / "lower")
        except (InputError, Unexportable) as error:
            return Result(kind="refused", reason=re.sub(rf"^{model_type}:? (?!\()", "", str(error)))
        kl = _largest_kl(PteRunner(folder / "lower/model.pte", CONTEXT), model)
    return Result(kind=kind if kl <= (BUDGETS["fp32"].max_kl or 0) else "wrong logits", kl=kl)


def _shallowest(model_type: str) -> Any:
    """Lowering takes seconds for each layer, so a second is kept only if it differs."""

    def parts(model: Any) -> set[str]:
        return {re.sub(r"\d+", "", name) for name in model.state_dict()}

    deep = tiny_model(model_type)
    with suppress(NotTiny):
        if parts(shallow := tiny_model(model_type, 1)) == parts(deep):
            return shallow
    return deep


def _saved(model: Any, folder: Path) -> StageInput:
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder)
    pieces = ["<pad>", "<eos>", "<bos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer: Any = transformers.PreTrainedTokenizerFast
    tokenizer(tokenizer_object=backend, eos_token="<eos>").save_pretrained(folder)
    settings = {"models": str(folder), "recipes": "xnnpack-fp32", "context": CONTEXT}
    (plan,) = preflight(document.validate(Pipeline, settings).jobs(), Workspace(folder.parent))
    assert isinstance(plan, JobPlan)
    (exported := folder.parent / "export").mkdir()
    inputs = {"export": exported}
    return StageInput(stage="", plan=plan, inputs=inputs, tools=folder.parent)


def _largest_kl(runner: PteRunner, model: Any) -> float:
    generator, tokens, kls = torch.Generator().manual_seed(0), list[int](), []
    for start, end in STEPS:
        tokens[start:] = torch.randint(3, VOCABULARY, (end - start,), generator=generator).tolist()
        runner.go_back(start)
        expected = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, -1:]
        kls.append(kl_between(expected, runner.feed(tokens[start:])))
    return float(torch.tensor(kls).nan_to_num(1e9).max())


def _child(model_type: str, path: Path, earlier: Result | None) -> None:
    with path.with_suffix(".log").open("w") as log, torch.no_grad():
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
        convert(model_type, earlier).write(path)


def measure(model_type: str, folder: Path) -> Result:
    """In a process of its own, so that an abort or a hang is one row of the table."""
    path = folder / f"{model_type}.json"
    arguments = (model_type, path, Result.read(path) if path.exists() else None)
    child = multiprocessing.get_context("fork").Process(target=_child, args=arguments)
    child.start()
    child.join(SECONDS)
    if child.exitcode != 0:
        reason = f"status {child.exitcode}" if child.exitcode else f"over {SECONDS} s"
        child.kill()
        Result(kind="crashed", reason=reason).write(path)
    return Result.read(path)


def text_type(model_type: str) -> str:
    """A multimodal type has the result of its text half, if that is a type of its own."""
    try:
        config = transformers.CONFIG_MAPPING[model_type]()
    except Exception:
        return model_type
    text: str = config.get_text_config(decoder=True).model_type
    return text if text in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else model_type


def decoder_types() -> list[str]:
    """The causal types, less those whose published models are encoders or encoder-decoders."""
    others = {"bert-generation", "trocr", *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES}
    types = []
    for name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        has_encoder = getattr(transformers.CONFIG_MAPPING[name], "is_encoder_decoder", False)
        if name not in others and not has_encoder:
            types.append(name)
    return types


def table(results: dict[str, Result]) -> str:
    counts = Counter(result.kind for result in results.values())
    built, passed = len(results) - counts["not built"], sum(counts[kind] for kind in PASSED)
    worst = max(each.kl or 0 for each in results.values() if each.kind in PASSED)
    lines = [
        f"Of the {len(results)} decoder types in transformers {transformers.__version__}, {built} "
        f"build tiny. {passed} of those convert ({passed / built:.0%}), "
        f"and {counts['crashed']} crash.",
        *[f"{n} are not measured, and count as built." for n in [counts["not measured"]] if n],
        f"No step's KL is over {worst:.1g}.",
        "\n| result | count | types |\n|---|---|---|",
    ]
    for kind in (*PASSED, "wrong logits", "crashed", "not built", "not measured"):
        if names := [f"`{name}`" for name, each in results.items() if each.kind == kind]:
            lines.append(f"| {LABELS.get(kind, kind)} | {len(names)} | {', '.join(names)} |")
    lines.append("\n| refused, since a layer | types |\n|---|---|")
    refused = defaultdict(list)
    for name, each in results.items():
        if each.kind == "refused":
            refused[LAYER.sub("", each.reason)].append(f"`{name}`")
    lines += [f"| {cause} | {', '.join(names)} |" for cause, names in sorted(refused.items())]
    return "\n".join(lines) + "\n"


def main(folder: Path, asked: list[str]) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    with torch.no_grad():  # Each child then starts with torch's imports done and its caches warm.
        convert("mixtral", None)
    gc.freeze()
    folder.mkdir(parents=True, exist_ok=True)
    for name in dict.fromkeys(map(text_type, asked or decoder_types())):
        result = measure(name, folder)
        print(name, result.kind, result.reason or result.kl, sep="\t", flush=True)
    write_table(folder)


def write_table(folder: Path) -> None:
    paths = {name: folder / f"{text_type(name)}.json" for name in decoder_types()}
    unknown = Result(kind="not measured")
    text = table({name: Result.read(p) if p.exists() else unknown for name, p in paths.items()})
    PAGE.write_text(TABLE.sub(lambda _: text, PAGE.read_text()))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
