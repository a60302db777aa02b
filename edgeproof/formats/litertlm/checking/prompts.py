"""The engine's tokenizer, template and parsers give the model its training's ids, turn by turn."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from os.path import commonprefix
from typing import Any

from edgeproof.checkpoint.replies import split_thoughts
from edgeproof.checkpoint.tokenizer import Message, Tokenizer, Tools, render
from edgeproof.checks.example import takes_tools
from edgeproof.checks.prompts import chat_fault, check_ids
from edgeproof.checks.token_ids import CHATS, Chat, Texts, contrast, rendered
from edgeproof.errors import InputError, RunnerError
from edgeproof.formats.litertlm.container import Section
from edgeproof.formats.litertlm.running.engine import refusals
from edgeproof.formats.litertlm.running.parrot import Parrot, conversation_in
from edgeproof.formats.litertlm.writing.metadata import GENERIC, parser_for, thought_marks
from edgeproof.records.evidence import Evidence, Measurement, confirm, not_applicable

IDS = "the engine's tokenizer gives the source's ids"
TEMPLATE = "the engine renders chats as the source does"
TURNS = "a Conversation's later turns have training's ids"
THOUGHTS = "a Conversation goes on after a thought as in training"
CALLS = "a Conversation reads a tool call, and takes its result as in training"
NO_TEMPLATE = "the source has no chat template"
KEPT = "earlier turns stay as the model read them, where training would write them anew"
NO_PARSER = "LiteRT-LM has no parser for its tool calls: they reach an app as the answer's text."
NO_CHANNEL = (
    "LiteRT-LM does not set its thoughts apart: they reach an app in the text, in their marks."
)
QUESTION, ANSWER, FOLLOW_UP = CHATS["several turns"].messages
THOUGHT = "Africa."
THINKING = {"enable_thinking": True}
Variables = dict[str, Any]


@dataclass(frozen=True)
class Scene:
    """A chat in which the model gives one answer to every message."""

    first: list[Message]
    said: list[int]
    """That answer's tokens, with the one that it stops at."""
    answer: Message
    sent: Message
    """The app's reply, which it gives twice."""
    reply: Message
    """The same as training would have had it."""
    tools: Tools = None
    variables: Variables | None = None


class PromptChecks:
    def __init__(self, source: Tokenizer, metadata: Any, tokenizer: Section) -> None:
        self.source = source
        self.has_channels = bool(metadata.channels)
        vocabulary = max(source.backend.get_vocab().values()) + 1
        self.parrot = partial(Parrot, metadata, tokenizer, vocabulary)

    def run(self) -> Evidence:
        source = self.source
        parrot = self.parrot()
        texts = Texts(source.backend, rendered(source))
        with refusals("read text"):
            ids = check_ids(IDS, texts, [parrot.engine.tokenize(text) for text in texts.all])
        found = [ids, self.chats(parrot)]
        if not source.template:
            found += [
                not_applicable("runtime", name, NO_TEMPLATE) for name in (TURNS, THOUGHTS, CALLS)
            ]
            return Evidence(measurements=tuple(found))
        found += [self.play(TURNS, self.turns()), self.thoughts(), self.calls()]
        warnings = []
        if takes_tools(source) and parser_for(source) == GENERIC:
            warnings.append(NO_PARSER)
        if thought_marks(source) and not self.has_channels:
            warnings.append(NO_CHANNEL)
        return Evidence(measurements=tuple(found), warnings=tuple(warnings))

    def trained(self, chat: Chat, variables: Variables | None = None) -> list[int]:
        source = self.source
        if not variables:
            return source.chat(*chat)
        template = (chat.tools and source.templates.get("tool_use")) or source.template
        return source.encode(render(template or "", *chat, source.special | variables))

    def chats(self, parrot: Parrot) -> Measurement:
        """Each as the first prompt of a conversation, with thinking left alone, on and off."""
        chats = {kind: chat for kind, chat in CHATS.items() if chat.answer}
        switches: list[Variables] = [{}]
        if "enable_thinking" in (self.source.template or ""):
            switches += [THINKING, {"enable_thinking": False}]
        if not self.source.template:
            chats = {"plain text": CHATS["a question"]}

        def actual(chat: Chat, variables: Variables) -> list[int]:
            text = parrot.render(chat.messages, chat.tools, extra_context=variables)
            return parrot.start + list(parrot.engine.tokenize(text))

        for variables in switches:
            sides = (partial(side, variables=variables) for side in (actual, self.trained))
            fault = chat_fault(chats, next(sides), next(sides), self.source.backend)
            if fault:
                setting = "".join(f" when {name} is {value}" for name, value in variables.items())
                return confirm("runtime", TEMPLATE, False, fault + setting)
        return confirm("runtime", TEMPLATE, True, "")

    def turns(self) -> Scene:
        first = [QUESTION]
        with suppress(InputError):  # Many templates refuse a system message.
            with_system = CHATS["a system message"].messages[:2]
            self.source.render(with_system)
            first = with_system
        said = self._after_thought(self.source.render(first), self._words(first))
        return Scene(first, said, ANSWER, FOLLOW_UP, FOLLOW_UP)

    def thoughts(self) -> Measurement:
        marks = thought_marks(self.source)
        if not marks:
            return not_applicable("runtime", THOUGHTS, "its template has no marks for thoughts")
        opening, closing = marks
        prompt = self.source.decode(self.trained(Chat([QUESTION]), THINKING), special=True)
        if prompt.rstrip().endswith(closing):
            return not_applicable("runtime", THOUGHTS, "its template closes every thought")
        start = "" if prompt.rstrip().endswith(opening) else f"{opening}\n"
        said = self.source.encode(f"{start}{THOUGHT}\n{closing}") + self._words([QUESTION])
        answer = ANSWER | {"reasoning_content": THOUGHT}
        scene = Scene([QUESTION], said, answer, FOLLOW_UP, FOLLOW_UP, variables=THINKING)
        return self.play(THOUGHTS, scene)

    def calls(self) -> Measurement:
        if not takes_tools(self.source):
            return not_applicable("runtime", CALLS, "its template takes no tools")
        if parser_for(self.source) == GENERIC:
            return not_applicable("runtime", CALLS, "the engine has no parser for its calls")
        (question, call, result), _, tools = CHATS["a tool call"]
        prompt = self.source.chat([question], True, tools)
        whole = self.source.chat([question, call], False, tools)
        said = self._until_stop(whole[len(commonprefix([prompt, whole])) :])
        said = self._after_thought(self.source.decode(prompt, special=True), said)
        returned = {"type": "tool_response", "name": result["name"], "response": result["content"]}
        sent = {"role": "tool", "content": [returned]}
        return self.play(CALLS, Scene([question], said, call, sent, result, tools))

    def play(self, name: str, scene: Scene) -> Measurement:
        try:
            with refusals("hold the conversation"):
                fault, rewritten = self._play(scene)
        except RunnerError as error:
            return confirm("runtime", name, False, str(error))
        if fault:
            return confirm("runtime", name, False, fault)
        return Measurement(
            gate="runtime", name=name, status="passed", detail=KEPT if rewritten else ""
        )

    def _play(self, scene: Scene) -> tuple[str, bool]:
        """The first fault, or "", and whether training would have rewritten an earlier turn."""
        parrot = self.parrot(scene.said)
        settings = {"extra_context": scene.variables, "max_output_tokens": len(scene.said) + 1}
        chat = list(scene.first)
        message = chat[-1]
        held: list[int] = []
        rewritten = False
        with conversation_in(parrot.engine, chat[:-1], scene.tools, **settings) as conversation:
            for turn in (1, 2, 3):
                read = _as_trained(conversation.send_message(message))
                if read != _as_trained(scene.answer):
                    return f"it reads the answer as {read}", rewritten
                actual = parrot.last_prompt()
                expected = self.trained(Chat(chat, True, scene.tools), scene.variables)
                if actual != expected:
                    if not self._only_keeps(actual, expected, held):
                        found = contrast(actual, expected, self.source.backend)
                        return f"in turn {turn}, it gives {found}", rewritten
                    rewritten = True
                held = actual + scene.said
                chat += [scene.answer, scene.reply]
                message = scene.sent
        return "", rewritten

    def _only_keeps(self, actual: list[int], expected: list[int], held: list[int]) -> bool:
        """Whether all that is new is right, from the last answer's stop token on."""
        new = actual[len(held) - 1 :]
        return bool(held) and actual[: len(held)] == held and expected[-len(new) :] == new

    def _words(self, first: list[Message]) -> list[int]:
        """The answer as the model would write it, with its stop token and with no thought."""
        source = self.source
        prompt = source.render(first)
        before, text, after = source.render([*first, ANSWER, FOLLOW_UP]).rpartition(
            ANSWER["content"]
        )
        lead = before.removeprefix(prompt) if before.startswith(prompt) else ""
        return self._until_stop(source.encode(split_thoughts(lead)[1] + text + after))

    def _after_thought(self, prompt: str, said: list[int]) -> list[int]:
        """The same, after the end of any thought that the prompt has opened."""
        opening, closing = thought_marks(self.source) or ("", "")
        if prompt.rstrip().endswith(opening) and closing not in self.source.decode(said, True):
            return self.source.encode(closing) + said
        return said

    def _until_stop(self, tokens: list[int]) -> list[int]:
        stops = [at for at, token in enumerate(tokens) if token in self.source.stop_ids]
        return tokens[: stops[0] + 1] if stops else tokens + self.source.stop_ids[:1]


def _as_trained(message: Any) -> dict[str, Any]:
    """What an answer says, thinks and calls, whether it is the engine's message or training's."""
    content = message.get("content") or ""
    text = content if isinstance(content, str) else "".join(part["text"] for part in content)
    thought = message.get("reasoning_content") or "".join(message.get("channels", {}).values())
    inline, text = split_thoughts(text)
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return {"text": text.strip(), "thought": (thought or inline).strip(), "calls": calls}
