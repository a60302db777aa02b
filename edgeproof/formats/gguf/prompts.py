"""llama.cpp's own tokenizer and template engine give the prompts that the model was trained on."""

from itertools import takewhile

from edgeproof.checkpoint.tokenizer import Tokenizer, user
from edgeproof.checks.prompts import chat_fault, check_ids
from edgeproof.checks.token_ids import Chat, Texts, rendered
from edgeproof.errors import RunnerError
from edgeproof.formats.gguf.library import Llama
from edgeproof.formats.gguf.serving import chats_for, trained_thinking
from edgeproof.records.evidence import Measurement, confirm, not_applicable

IDS = "llama.cpp's tokenizer gives the source's ids"
BOS = "a prompt has BOS as in training"
TEMPLATE = "llama.cpp renders chats as the source does"


def check_prompts(llama: Llama, source: Tokenizer) -> tuple[Measurement, ...]:
    return _ids(llama, source), _bos(llama, source), _chats(llama, source)


def _ids(llama: Llama, source: Tokenizer) -> Measurement:
    texts = Texts(source.backend, rendered(source))
    return check_ids(IDS, texts, [llama.encode(text) for text in texts.all])


def _bos(llama: Llama, source: Tokenizer) -> Measurement:
    """The check that a prompt starts with as many BOS as in training.

    Where the source's chats and plain text start differently, a file can follow only one.
    """

    def count(ids: list[int]) -> int:
        return len(list(takewhile(lambda token: token == source.bos_id, ids)))

    def fault(kind: str, actual: list[int], trained: list[int]) -> str:
        if count(actual) == count(trained):
            return ""
        return f"{kind} starts with {count(actual)} BOS, and had {count(trained)} in training"

    plain = llama.encode("a", framed=True)
    if plain[-1:] != llama.encode("a")[-1:]:
        return confirm("runtime", BOS, False, f"every prompt ends in {llama.text_of(plain[-1])}")
    in_text = fault("plain text", plain, source.opening("a"))
    if not source.template or not llama.template:
        return confirm("runtime", BOS, not in_text, in_text)
    try:
        chat = llama.encode(llama.render([user("a")], True, None), framed=True)
    except RunnerError as error:
        return confirm("runtime", BOS, False, str(error))
    in_chat = fault("a chat", chat, source.chat([user("a")]))
    if not in_chat and count(chat) != count(source.opening("a")):
        return Measurement(gate="runtime", name=BOS, status="passed", detail=in_text)
    faults = "; ".join(filter(None, (in_chat, in_text)))
    return confirm("runtime", BOS, not faults, faults)


def _chats(llama: Llama, source: Tokenizer) -> Measurement:
    if not source.template:
        return not_applicable("runtime", TEMPLATE, "the source has no chat template")
    if not llama.template:
        return confirm("runtime", TEMPLATE, False, "the file has no chat template")
    thinking = trained_thinking(source.template)

    def actual(chat: Chat) -> list[int]:
        return llama.encode(llama.render(*chat, thinking is not False), framed=True)

    fault = chat_fault(chats_for(source), actual, lambda chat: source.chat(*chat), source.backend)
    if fault and thinking is not None:
        fault += ". Servers always set enable_thinking: give it in chat_template_kwargs"
    return confirm("runtime", TEMPLATE, not fault, fault)
