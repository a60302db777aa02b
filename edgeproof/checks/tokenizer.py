"""The folder's ids, chats and special tokens are the source's, as transformers loads it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers

from edgeproof.checkpoint.auto_tokenizer import Loaded, load_shipped, load_tokenizer
from edgeproof.checkpoint.record import Checkpoint
from edgeproof.checkpoint.tokenizer import SETTINGS, Tokenizer, named, render
from edgeproof.checks.prompts import chat_fault
from edgeproof.checks.token_ids import CHATS, Chat, Texts, contrast, encoded, rendered
from edgeproof.errors import InputError
from edgeproof.records.evidence import Evidence, Measurement, confirm, not_applicable

IDS = "tokenizer.json gives the source's ids"
AUTO_IDS = "AutoTokenizer gives the source's ids"
SPECIAL = "special tokens are the source's"
TEMPLATES = "chats render as the source's do"
REACT_NATIVE = "chats render in React Native as the source's do"
Render = Callable[[Chat], str]
Variables = dict[str, Any]


def check_tokenizer(folder: Path, checkpoint: Checkpoint, foreign: bool = False) -> Evidence:
    """A `foreign` folder's app passes `chat_template_kwargs`. Ours must not need them."""
    if not (folder / "tokenizer.json").exists():
        why = "no tokenizer.json is beside the model"
        return Evidence(measurements=(not_applicable("runtime", IDS, why),))
    source = load_tokenizer(checkpoint)
    # ExecuTorch lacks some rules. The check of its own tokenizer states the text that needs them.
    phones = any(path.suffix.lower() == ".pte" for path in folder.iterdir())
    try:
        shipped = Tokenizer(folder)
        loaded = load_shipped(folder, checkpoint)
    except InputError as error:
        return Evidence(measurements=(_unless(IDS, str(error).replace(f"{folder}/", "")),))
    chats = rendered(shipped)
    found = [_ids(IDS, shipped.backend, source, chats, exact=not phones)]
    if not (folder / SETTINGS).exists():
        why = f"no {SETTINGS} is beside the model"
        found += [not_applicable("runtime", name, why) for name in (SPECIAL, TEMPLATES)]
        return Evidence(measurements=tuple(found))
    trained = checkpoint.chat_template_kwargs
    passed = trained if foreign else {}
    found += [
        _auto_ids(loaded, source, chats, exact=not phones),
        _unless(SPECIAL, _special_fault(shipped, loaded, source)),
        _templates(shipped, loaded, source, trained, passed),
    ]
    if phones and source.auto.chat_template:
        found.append(_unless(REACT_NATIVE, _react_native_fault(loaded, source, trained)))
    return Evidence(measurements=tuple(found))


def _unless(name: str, fault: str) -> Measurement:
    return confirm("runtime", name, not fault, fault)


def _ids_fault(
    actual: tokenizers.Tokenizer, source: tokenizers.Tokenizer, chats: dict[str, str], exact: bool
) -> str:
    texts = Texts(source, chats)
    everyday, unusual = texts.differences(encoded(actual, texts.all))
    faults = everyday + (unusual if exact else [])
    if faults:
        return f"they differ on {faults[0]}"
    vocabulary = actual.get_vocab()
    moved = [(i, t) for t, i in source.get_vocab().items() if vocabulary.get(t) != i]
    if moved:
        return f"{len(moved)} of the source's tokens have another id or none, as {min(moved)[1]!r}"
    ours, theirs = (each.encode("").ids for each in (actual, source))
    return "" if ours == theirs else f"plain text is given {contrast(ours, theirs, source)}"


def _ids(
    name: str, actual: tokenizers.Tokenizer, source: Loaded, chats: dict[str, str], exact: bool
) -> Measurement:
    """Where the source has two readings, either passes, and the second is stated."""
    (_, trained), *others = source.readings.items()
    fault = _ids_fault(actual, trained, chats, exact)
    for reader, other in others if fault else ():
        if not _ids_fault(actual, other, chats, exact):
            note = f"they are those of the source's {reader}. From the training's, {fault}"
            return Measurement(gate="runtime", name=name, status="passed", detail=note)
    return _unless(name, fault)


def _auto_ids(loaded: Loaded, source: Loaded, chats: dict[str, str], exact: bool) -> Measurement:
    if not loaded.readings:
        fault = f"{type(loaded.auto).__name__} makes no usable tokenizer of the files"
        if "AutoTokenizer" not in source.readings:
            return not_applicable("runtime", AUTO_IDS, f"{fault}, nor of the source's")
        return _unless(AUTO_IDS, fault)
    return _ids(AUTO_IDS, loaded.backend, source, chats, exact)


def _special_fault(shipped: Tokenizer, loaded: Loaded, source: Loaded) -> str:
    for role, token in source.special.items():
        for found in (loaded.auto.special_tokens_map.get(role), shipped.special.get(role, token)):
            if found != token:
                return f"{role} is {found!r}, not {token!r}"
    # Transformers.js runs the step that adds BOS only where the settings ask for it.
    if source.adds_bos and loaded.settings.get("add_bos_token") is False:
        return f"add_bos_token is false in {SETTINGS}, and the source starts with BOS"
    return ""


def _templates(
    shipped: Tokenizer, loaded: Loaded, source: Loaded, trained: Variables, passed: Variables
) -> Measurement:
    """transformers prefers .jinja files, and other clients read only the settings."""
    names = named(source.auto.chat_template)
    saved = named(loaded.settings.get("chat_template"))
    if not names and not shipped.templates:
        return not_applicable("runtime", TEMPLATES, "the source has no chat template")
    if not names:
        return _unless(TEMPLATES, "the folder has a chat template, and the source has none")
    readings = [("", named(loaded.auto.chat_template), loaded.auto.special_tokens_map)]
    readings += [(f" in {SETTINGS}", saved, shipped.special)] if saved else []
    for where, templates, special in readings:
        for name, template in names.items():
            if name not in templates:
                return _unless(TEMPLATES, f"the template {name!r} is missing{where}")
            # No client gives tools to the default template while there is one for them.
            tools = name != "default" or "tool_use" not in names
            chats = {kind: chat for kind, chat in CHATS.items() if tools or not chat.tools}
            ours = partial(_rendered, templates[name], special | passed)
            fault = _chat_fault(ours, source, template, chats, trained)
            if fault:
                return _unless(TEMPLATES, f"the template {name!r}{where}, {fault}")
    return _unless(TEMPLATES, "")


def _react_native_fault(loaded: Loaded, source: Loaded, trained: Variables) -> str:
    """It takes one template from the settings, and gives it no special tokens."""
    saved = named(loaded.settings.get("chat_template"))
    if not saved:
        return f"{SETTINGS} has no chat_template, and React Native reads no other file"
    template = saved.get("default") or next(iter(saved.values()))
    fault = _chat_fault(partial(_rendered, template, {}), source, None, CHATS, trained)
    return fault and (
        f"the template, {fault}. React Native uses only the default one, and gives it no "
        "bos_token or eos_token. Convert the model again"
    )


def _rendered(template: str, variables: Variables, chat: Chat) -> str:
    return render(template, *chat, variables)


def _chat_fault(
    ours: Render, source: Loaded, template: str | None, chats: dict[str, Chat], trained: Variables
) -> str:
    def theirs(chat: Chat) -> list[int]:
        try:
            text = source.auto.apply_chat_template(
                chat.messages,
                tools=chat.tools,
                chat_template=template,
                add_generation_prompt=chat.answer,
                tokenize=False,
                **trained,
            )
        except Exception as error:  # A template raises what it likes.
            raise InputError(str(error)) from None
        return encoded(source.backend, [str(text)])[0]

    def actual(chat: Chat) -> list[int]:
        return encoded(source.backend, [ours(chat)])[0]

    return chat_fault(chats, actual, theirs, source.backend)
