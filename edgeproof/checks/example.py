"""The test prompt on a card: with tools where the template takes them, else a chat, else text."""

from contextlib import suppress

from edgeproof.checkpoint.tokenizer import Tokenizer, user
from edgeproof.checks import probes
from edgeproof.checks.decoding import greedy
from edgeproof.checks.runner import Runner
from edgeproof.checks.token_ids import CHATS, Chat
from edgeproof.errors import InputError
from edgeproof.records.evidence import Example

ANSWER_TOKENS = 48
"""Enough for a tool call in any family's spelling."""
QUESTION = Chat([user(probes.QUESTIONS[0])])
WITH_TOOLS = CHATS["tools with no system message"]
TEXT = "The capital of France is"


def takes_tools(tokenizer: Tokenizer) -> bool:
    with suppress(InputError):
        return tokenizer.render(*WITH_TOOLS) != tokenizer.render(WITH_TOOLS.messages)
    return False


def unanswered_example(tokenizer: Tokenizer, context: int) -> Example:
    """The fullest prompt that leaves room for an answer in the context."""
    chats = [QUESTION] if tokenizer.template else []
    if takes_tools(tokenizer):
        chats.insert(0, WITH_TOOLS)
    for chat in chats:
        prompt = tokenizer.render(*chat)
        ids = tokenizer.encode(prompt)
        if len(ids) + ANSWER_TOKENS < context:
            return Example(prompt=prompt, ids=ids, messages=chat.messages, tools=chat.tools)
    prompt = tokenizer.decode(tokenizer.plain(TEXT), special=True)
    return Example(prompt=prompt, ids=tokenizer.encode(prompt))


def with_answer(example: Example, answer: list[int], tokenizer: Tokenizer) -> Example:
    """Special tokens are spelt out, since they mark a tool call in most families."""
    return example.but(answer=tokenizer.decode(answer, special=True), answer_ids=answer)


def answered_example(runner: Runner, tokenizer: Tokenizer) -> Example:
    example = unanswered_example(tokenizer, runner.context)
    answer = greedy(runner, example.ids, tokenizer.stop_ids, ANSWER_TOKENS)
    return with_answer(example, answer, tokenizer)
