"""The ExecuTorch format, and gate 4: the folder works in the stock runner."""

from itertools import cycle, islice
from os.path import commonprefix
from pathlib import Path

from edgeproof.checkpoint.tokenizer import Tokenizer, user
from edgeproof.checks import probes
from edgeproof.checks.decoding import greedy
from edgeproof.config.recipe import Recipe
from edgeproof.formats.executorch.lower import write_pte
from edgeproof.formats.executorch.runner import PteRunner
from edgeproof.formats.executorch.stock import Reply, run_stock
from edgeproof.formats.interface import Export, Subject
from edgeproof.graph.nodes import Graph
from edgeproof.quantize.layout import Layout, Scheme
from edgeproof.records.evidence import Evidence, Measurement, confirm

NEW_TOKENS = 24


def accept(graph: Graph, tokenizer: Tokenizer, recipe: Recipe) -> None:
    """ExecuTorch takes any shapes."""


def scheme(recipe: Recipe) -> Scheme:
    rows = Layout(bits=8)
    groups = (recipe.group_size,) if recipe.group_size else (32,)
    grouped = Layout(bits=4, groups=groups, scale_type="bfloat16")
    return Scheme(
        low=grouped if recipe.bits == 4 else rows,
        high=rows,
        table=rows,
        head=grouped.but(groups=(32,)) if recipe.head_bits == 4 else None,
        int8_activations=True,
        bytes_per_node=1500,
    )


def write(export: Export, folder: Path) -> None:
    tokenizer, chunk = export.tokenizer, export.recipe.prefill_chunk
    graph, weights, context = export.graph, export.weights, export.context
    write_pte(
        folder / "model.pte", graph, weights, context, chunk, tokenizer.bos_id, tokenizer.stop_ids
    )


def load(file: Path, context: int) -> PteRunner:
    return PteRunner(file, context)


def check_runtime(subject: Subject) -> Evidence:
    tokenizer, context = subject.tokenizer, subject.context
    question = tokenizer.render([user(probes.QUESTIONS[0])])
    # Repeating the text hides nothing here: a long prompt only has to be taken.
    text = cycle(tokenizer.encode(probes.passage("filler")))
    filler = [*tokenizer.prefix, *islice(text, context)]
    if len(tokenizer.encode(question)) > context // 2:
        question = tokenizer.decode(filler[:16], special=True)
    lengths = (min(400, context // 2), context * 3 // 4)
    prompts = [question, *(tokenizer.decode(filler[:n], special=True) for n in lengths)]
    texts = [question, *map(probes.passage, ("prose", "code", "languages"))]

    beside = [folder / "tokenizer.json" for folder in (subject.file.parent, tokenizer.path.parent)]
    shipped = next(path for path in beside if path.exists())
    session = run_stock(subject.file, shipped, texts, [(p, NEW_TOKENS) for p in prompts])
    answer, timed, long = session.replies

    runner = load(subject.file, context)
    direct = greedy(runner, tokenizer.encode(question), runner.stop_ids, NEW_TOKENS)
    expected = "".join(tokenizer.decode([token], special=True) for token in direct)
    agrees = (
        _visible(answer.text).startswith(_visible(expected))
        and answer.new_tokens <= len(direct) + 2
    )
    return Evidence(
        measurements=(
            _same_ids(session.ids, [tokenizer.encode(text) for text in texts]),
            confirm(
                "runtime",
                "TextLLMRunner gives the checked answer",
                not answer.error and (agrees or not direct),
                answer.error or f"it wrote {answer.text!r}, not {expected!r}",
            ),
            _takes(long, len(tokenizer.encode(prompts[-1]))),
        ),
        metrics={"prefill_tok_s": timed.prefill_tok_s, "decode_tok_s": timed.decode_tok_s},
    )


def _visible(text: str) -> str:
    """The runner decodes token by token, and drops lone bytes that are not printable ASCII."""
    return "".join(character for character in text if "!" <= character <= "~")


def _same_ids(actual: list[list[int]], expected: list[list[int]]) -> Measurement:
    name = "the runner's tokenizer agrees with tokenizer.json"
    for ours, theirs in zip(actual, expected, strict=True):
        if ours != theirs:
            at = len(commonprefix([ours, theirs]))
            return confirm(
                "runtime",
                name,
                False,
                f"it gives {ours[at : at + 4]} for {theirs[at : at + 4]}",
                at,
            )
    return confirm("runtime", name, True, "")


def _takes(reply: Reply, count: int) -> Measurement:
    fault = f"a prompt of {count} tokens: {reply.error or f'it read {reply.prompt_tokens}'}"
    return confirm(
        "runtime", "TextLLMRunner takes a long prompt", reply.prompt_tokens == count, fault
    )
