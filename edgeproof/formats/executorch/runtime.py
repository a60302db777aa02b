"""Gate 4: the folder works in the stock runner."""

from itertools import cycle, islice

from edgeproof.checkpoint.tokenizer import user
from edgeproof.checks import probes
from edgeproof.checks.decoding import greedy
from edgeproof.formats.executorch.runner import PteRunner
from edgeproof.formats.executorch.stock import Reply, run_stock
from edgeproof.formats.interface import Subject
from edgeproof.records.evidence import Evidence, Measurement, confirm

NEW_TOKENS = 24


def check_stock_runner(subject: Subject) -> Evidence:
    tokenizer, context = subject.tokenizer, subject.context
    question = tokenizer.render([user(probes.QUESTIONS[0])])
    # Repeating the text hides nothing here: a long prompt only has to be taken.
    text = cycle(tokenizer.encode(probes.passage("filler")))
    filler = [*tokenizer.prefix, *islice(text, context)]
    if len(tokenizer.encode(question)) > context // 2:
        question = tokenizer.decode(filler[:16], special=True)
    lengths = (min(400, context // 2), context * 3 // 4)
    prompts = [question, *(tokenizer.decode(filler[:n], special=True) for n in lengths)]

    beside = [folder / "tokenizer.json" for folder in (subject.file.parent, tokenizer.path.parent)]
    shipped = next(path for path in beside if path.exists())
    session = run_stock(subject.file, shipped, [], [(p, NEW_TOKENS) for p in prompts])
    answer, timed, long = session.replies

    runner = PteRunner(subject.file, context)
    direct = greedy(runner, tokenizer.encode(question), runner.stop_ids, NEW_TOKENS)
    expected = "".join(tokenizer.decode([token], special=True) for token in direct)
    agrees = (
        _visible(answer.text).startswith(_visible(expected))
        and answer.new_tokens <= len(direct) + 2
    )
    return Evidence(
        measurements=(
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


def _takes(reply: Reply, count: int) -> Measurement:
    fault = f"a prompt of {count} tokens: {reply.error or f'it read {reply.prompt_tokens}'}"
    return confirm(
        "runtime", "TextLLMRunner takes a long prompt", reply.prompt_tokens == count, fault
    )
