"""The file itself, as an app holds it: in a `Conversation`, and on the GPU backend."""

import gc
import re
from typing import Any

from edgeproof.checks.example import answered_example
from edgeproof.checks.probes import SHORT_EXCHANGES
from edgeproof.formats.interface import Subject
from edgeproof.formats.litertlm.checking.gpu import check_headroom, check_on_adapter
from edgeproof.formats.litertlm.checking.prompts import PromptChecks
from edgeproof.formats.litertlm.container import Container
from edgeproof.formats.litertlm.running.engine import open_engine, refusals
from edgeproof.formats.litertlm.running.parrot import conversation_in
from edgeproof.formats.litertlm.running.runner import EngineRunner
from edgeproof.formats.litertlm.running.speed import measure
from edgeproof.records.evidence import Evidence, Measurement, confirm, not_applicable

ANSWERS = "a Conversation gives the checked answers"
RETURNS = "it does not go back after a thought, which its recurrent layers cannot"
TURNS = 3
NEW_TOKENS = 16
TIMED_PROMPT = 384


def check_runtime(subject: Subject) -> Evidence:
    container = Container(subject.file)
    evidence = PromptChecks(subject.tokenizer, container.metadata(), container.tokenizer()).run()
    runner = EngineRunner(subject.file, subject.context)
    evidence += Evidence(
        measurements=(
            _returns(container),
            check_answers(subject, runner),
            check_headroom(subject),
            check_on_adapter(subject, runner),
        ),
        example=answered_example(runner, subject.tokenizer),
    )
    context = runner.context
    del runner
    gc.collect()
    speeds = measure(subject.file, context, min(TIMED_PROMPT, context // 2), NEW_TOKENS)
    return evidence + Evidence(metrics=dict(speeds))


def _returns(container: Container) -> Measurement:
    if not container.is_recurrent():
        return not_applicable("runtime", RETURNS, "it has none")
    fault = "it declares a channel, whose text the engine takes out of the cache by going back"
    return confirm("runtime", RETURNS, not container.metadata().channels, fault)


def check_answers(subject: Subject, runner: EngineRunner) -> Measurement:
    """The runner takes the same steps on its copy, so each token must be the same."""
    container = Container(subject.file)
    metadata = container.metadata()
    if not (metadata.jinja_prompt_template or metadata.HasField("prompt_templates")):
        return confirm(
            "runtime", ANSWERS, False, "it has no template, and a Conversation needs one"
        )
    marks = [mark for channel in metadata.channels for mark in (channel.start, channel.end)]
    settings = {"max_output_tokens": NEW_TOKENS, "filter_channel_content_from_kv_cache": False}
    runner.reset()
    with (
        open_engine(subject.file, max_num_tokens=runner.context) as engine,
        refusals("hold a conversation"),
        conversation_in(engine, [], None, **settings) as conversation,
    ):
        prompt = [] if engine.bos_token_id is None else [engine.bos_token_id]
        for turn, (question, _) in enumerate(SHORT_EXCHANGES[:TURNS], 1):
            prompt += engine.tokenize(conversation.render_message_to_string(question))
            if runner.position + len(prompt) + NEW_TOKENS + 1 >= runner.context:
                break
            tokens = _answer(runner, prompt)
            checked = engine.detokenize([each for each in tokens if each not in runner.stop_ids])
            given = _written(conversation.send_message(question))
            if _letters(given, marks) != _letters(checked, marks):
                fault = f"in turn {turn}, it wrote {given!r} for {checked!r}"
                return confirm("runtime", ANSWERS, False, fault)
            runner.prefill(tokens[-1:])
            prompt = []
    if not runner.position:
        return not_applicable("runtime", ANSWERS, "its context has no room for a question")
    return confirm("runtime", ANSWERS, True, "")


def _answer(runner: EngineRunner, prompt: list[int]) -> list[int]:
    """The greedy answer, with its stop token. The runner has been given all but its last token."""
    tokens = [int(runner.feed(prompt)[-1].argmax())]
    while len(tokens) < NEW_TOKENS and tokens[-1] not in runner.stop_ids:
        tokens.append(int(runner.feed(tokens[-1:])[-1].argmax()))
    return tokens


def _written(message: Any) -> str:
    thoughts = message.get("channels", {}).values()
    return "".join((*thoughts, *(part["text"] for part in message.get("content", ()))))


def _letters(text: str, marks: list[str]) -> list[str]:
    """Sorted, since thoughts are set apart, and in ASCII, since half a character is held back."""
    for mark in marks:
        text = text.replace(mark, "")
    return sorted(re.findall(r"[!-~]", text))
