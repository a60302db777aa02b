"""The folder works in the stock runner, under phone settings."""

from itertools import cycle, islice

from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks import probes
from edgeproof.checks.decoding import greedy
from edgeproof.checks.example import ANSWER_TOKENS, unanswered_example, with_answer
from edgeproof.formats.executorch.checking.constants import check_constants
from edgeproof.formats.executorch.running.runner import PteRunner
from edgeproof.formats.executorch.running.stock_runner import Reply, run_stock
from edgeproof.formats.interface import Subject
from edgeproof.records.evidence import Evidence, Measurement, confirm

NEW_TOKENS = 24


def check_stock_runner(subject: Subject) -> Evidence:
    tokenizer = subject.tokenizer
    context = subject.context
    example = unanswered_example(tokenizer, context)
    # Repeating the text hides nothing here: a long prompt only has to be taken.
    text = cycle(tokenizer.encode(probes.passage("filler")))
    filler = [*tokenizer.prefix, *islice(text, context)]
    checked = _as_stock_would(PteRunner(subject.file, context), example.ids)

    lengths = (min(400, context // 2), context * 3 // 4)
    prompts = [tokenizer.decode(filler[:n], special=True) for n in lengths]
    asked = [(example.prompt, ANSWER_TOKENS), *((prompt, NEW_TOKENS) for prompt in prompts)]
    session = run_stock(subject.file, tokenizer.path, asked)
    answer, timed, long = session.replies
    return Evidence(
        measurements=(
            check_answer(answer, checked, tokenizer),
            _takes(long, len(tokenizer.encode(prompts[-1]))),
            check_constants(subject.file),
        ),
        metrics={
            "prefill_tok_s": timed.prefill_tok_s,
            "decode_tok_s": timed.decode_tok_s,
            "ram_mb": round(session.ram_mb),
        },
        example=with_answer(example, checked, tokenizer),
    )


def _as_stock_would(runner: PteRunner, prompt: list[int]) -> list[int]:
    """It keeps the stop token, and never stops at its first."""
    tokens = greedy(runner, prompt, (), ANSWER_TOKENS)
    stops = (at for at, token in enumerate(tokens) if at and token in runner.stop_ids)
    return tokens[: next(stops, len(tokens)) + 1]


def check_answer(reply: Reply, checked: list[int], tokenizer: Tokenizer) -> Measurement:
    """The runner decodes token by token, and drops lone bytes that are not printable ASCII."""
    expected = "".join(tokenizer.decode([token], special=True) for token in checked)
    written = iter(reply.text)
    agrees = (
        reply.new_tokens == len(checked)
        and _ascii(reply.text) == _ascii(expected)
        and all(letter in written for letter in expected if letter.isalpha())
    )
    fault = (
        f"it wrote {reply.text!r} in {reply.new_tokens} tokens, not {expected!r} in {len(checked)}"
    )
    return confirm(
        "runtime", "TextLLMRunner gives the checked answer", agrees, reply.error or fault
    )


def _ascii(text: str) -> str:
    return "".join(character for character in text if "!" <= character <= "~")


def _takes(reply: Reply, count: int) -> Measurement:
    fault = f"a prompt of {count} tokens: {reply.error or f'it read {reply.prompt_tokens}'}"
    return confirm(
        "runtime", "TextLLMRunner takes a long prompt", reply.prompt_tokens == count, fault
    )
