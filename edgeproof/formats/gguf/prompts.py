"""llama.cpp's own tokenizer and template engine give the prompts that the model was trained on."""

from itertools import takewhile

from edgeproof.checkpoint.tokenizer import Tokenizer, user
from edgeproof.checks.token_ids import Chat, Texts, contrast, rendered
from edgeproof.errors import InputError, RunnerError
from edgeproof.formats.gguf.library import Llama
from edgeproof.formats.gguf.serving import chats_for, trained_thinking
from edgeproof.records.evidence import Measurement, confirm, not_applicable

IDS = "llama.cpp's tokenizer gives the source's ids"
BOS = "a prompt has BOS as in training"
TEMPLATE = "llama.cpp renders chats as the source does"


def check_prompts(llama: Llama, source: Tokenizer) -> tuple[Measurement, ...]:
    return _ids(llama, source), _bos(llama, source), _chats(llama, source)


def _ids(llama: Llama, source: Tokenizer) -> Measurement:
    """Chats and everyday text must agree. Any other text that does not is stated."""
    texts = Texts(source.backend, rendered(source))
    everyday, unusual = texts.differences(list(map(llama.encode, texts.all)))
    if everyday:
        return confirm("runtime", IDS, False, f"it differs on {everyday[0]}")
    detail = f"it differs on: {'; '.join(unusual)}" if unusual else ""
    return Measurement(gate="runtime", name=IDS, status="passed", detail=detail)


def _bos(llama: Llama, source: Tokenizer) -> Measurement:
    """Where the source's chats and plain text start differently, a file can follow only one."""

    def count(ids: list[int]) -> int:
        return len(list(takewhile(lambda token: token == source.bos_id, ids)))

    counts = {"plain text": (count(llama.encode("a", framed=True)), count(source.opening("a")))}
    if source.template and llama.template:
        try:
            chat = llama.encode(llama.render([user("a")], True, None), framed=True)
        except RunnerError as error:
            return confirm("runtime", BOS, False, str(error))
        counts = {"a chat": (count(chat), count(source.chat([user("a")])))} | counts
    faults = [
        f"{kind} starts with {ours} BOS, and had {theirs} in training"
        for kind, (ours, theirs) in counts.items()
        if ours != theirs
    ]
    if (framed := llama.encode("a", framed=True))[-1:] != llama.encode("a")[-1:]:
        return confirm("runtime", BOS, False, f"every prompt ends in {llama.text_of(framed[-1])}")
    ours, theirs = counts.get("a chat", (None, None))
    if faults and ours is not None and ours == theirs != counts["plain text"][1]:
        return Measurement(gate="runtime", name=BOS, status="passed", detail=faults[0])
    return confirm("runtime", BOS, not faults, "; ".join(faults))


def _chats(llama: Llama, source: Tokenizer) -> Measurement:
    if not source.template:
        return not_applicable("runtime", TEMPLATE, "the source has no chat template")
    if not llama.template:
        return confirm("runtime", TEMPLATE, False, "the file has no chat template")
    for kind, chat in chats_for(source).items():
        if fault := _chat_fault(llama, source, chat):
            return confirm("runtime", TEMPLATE, False, f"with {kind}, {fault}")
    return confirm("runtime", TEMPLATE, True, "")


def _chat_fault(llama: Llama, source: Tokenizer, chat: Chat) -> str:
    try:
        before = source.chat(*chat)
    except InputError:  # Many templates refuse a system message, or tools.
        return ""
    thinking = trained_thinking(source.template) is not False
    try:
        ours = llama.encode(llama.render(*chat, thinking), framed=True)
    except RunnerError as error:
        return str(error)
    # A template may print the time, so the source's is rendered on both sides of these.
    if ours in (before, source.chat(*chat)):
        return ""
    fault = f"it gives {contrast(ours, before, source.backend)}"
    if trained_thinking(source.template) is None:
        return fault
    return f"{fault}. Servers always set enable_thinking: give it in chat_template_kwargs"
