"""The tokenizer, templates and special tokens that `AutoTokenizer` gives for a checkpoint."""

from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tokenizers
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from edgeproof.checkpoint import tekken
from edgeproof.checkpoint.files import (
    TOKENIZER_FILE,
    VOCABULARY_FILE,
    names_in,
    read_json,
    write_json,
)
from edgeproof.checkpoint.record import Checkpoint
from edgeproof.checkpoint.tokenizer import SETTINGS
from edgeproof.checkpoint.validate import check_not_lfs_pointer
from edgeproof.errors import InputError

Files = dict[str, Path]
SENTENCE = "the words of a sentence"


@dataclass(frozen=True)
class Loaded:
    auto: PreTrainedTokenizerBase
    """AutoTokenizer's, which has the templates and the special tokens."""
    settings: dict[str, Any]
    readings: dict[str, tokenizers.Tokenizer]
    """By who gives them. A model's own class keeps only the vocabulary of tokenizer.json."""

    @property
    def backend(self) -> tokenizers.Tokenizer:
        """The training's ids."""
        return next(iter(self.readings.values()))

    @property
    def special(self) -> dict[str, str]:
        """Without the defaults of a class that the vocabulary lacks."""
        roles = self.auto.special_tokens_map.items()
        return {role: text for role, text in roles if self.backend.token_to_id(text) is not None}

    @property
    def adds_bos(self) -> bool:
        return bool(self.backend.encode("a").special_tokens_mask[:1] == [1])


def portable(settings: dict[str, Any]) -> dict[str, Any]:
    """Without the keys that hold a path on this machine, or name remote code."""
    local = ("name_or_path", "_file", "_dir", "auto_map", "is_local", "local_files_only")
    return {
        key: value for key, value in settings.items() if not key.endswith(local) and key != "token"
    }


def _files(checkpoint: Checkpoint) -> tuple[Files, dict[str, Any]]:
    """The tokenizer's files and settings. An adapter with a vocabulary takes none of its base's."""
    files = {n: checkpoint.folder / n for n in checkpoint.digests if TOKENIZER_FILE.fullmatch(n)}
    settings = _settings(files)
    if tekken.is_tekken_only(files):
        settings = tekken.SETTINGS | settings
    if not checkpoint.base or any(map(VOCABULARY_FILE.fullmatch, files)):
        return files, settings
    inherited, defaults = _files(checkpoint.base)
    if settings.get("chat_template") or any("chat_template" in name for name in files):
        inherited = {name: path for name, path in inherited.items() if "chat_template" not in name}
        defaults.pop("chat_template", None)
    return inherited | files, defaults | settings


def load_tokenizer(checkpoint: Checkpoint) -> Loaded:
    name = checkpoint.name
    files, settings = _files(checkpoint)
    with _copied(name, files, settings) as copy:
        auto = _auto(copy, name, checkpoint)
        readings = _reading(auto)
        if "tokenizer.json" in files and not (readings and type(auto) is PreTrainedTokenizerFast):
            written = {"tokenizer.json": _backend(PreTrainedTokenizerFast.from_pretrained(copy))}
            # The file holds the rules that the trainer had, unless `legacy` asks for newer ones.
            readings = readings | written if settings.get("legacy") is False else written | readings
    if not readings:
        raise InputError(
            f"{name}: {type(auto).__name__} makes no usable tokenizer of {_vocabulary(files)}. "
            f"Correct tokenizer_class in {SETTINGS}, or save a tokenizer.json beside it."
        )
    return Loaded(auto, settings, readings)


def load_shipped(folder: Path, checkpoint: Checkpoint) -> Loaded:
    """Only AutoTokenizer's reading of an artifact that was made from the checkpoint."""
    files = {name: folder / name for name in names_in(folder) if TOKENIZER_FILE.fullmatch(name)}
    with _copied("the folder", files, _settings(files)) as copy:
        auto = _auto(copy, checkpoint.name, checkpoint)
    return Loaded(auto, _settings(files), _reading(auto))


def _settings(files: Files) -> dict[str, Any]:
    return portable(read_json(files[SETTINGS])) if SETTINGS in files else {}


def _vocabulary(files: Files) -> str:
    names = filter(VOCABULARY_FILE.fullmatch, files)
    return "tokenizer.json" if "tokenizer.json" in files else next(names)


@contextmanager
def _copied(name: str, files: Files, settings: dict[str, Any]) -> Iterator[Path]:
    """A folder of these files alone, without the BOM that transformers cannot read."""
    with TemporaryDirectory() as temporary:
        copy = Path(temporary)
        for file, path in files.items():
            check_not_lfs_pointer(path)
            (copy / file).parent.mkdir(exist_ok=True)
            (copy / file).write_bytes(path.read_bytes().removeprefix(BOM_UTF8))
            if file in ("special_tokens_map.json", "added_tokens.json", "chat_template.json"):
                write_json(copy / file, read_json(path))
            elif file.endswith(".jinja"):
                _check_utf8(name, file, path)
        write_json(copy / SETTINGS, settings)
        try:
            yield copy
        except Exception as error:  # Each class and converter raises its own kinds.
            cause = f"{type(error).__name__}: {error}".replace(temporary, name)
            raise InputError(f"{name}: {_vocabulary(files)} cannot be read: {cause}") from None


def _check_utf8(name: str, file: str, path: Path) -> None:
    try:
        path.read_text(encoding="utf-8")
    except UnicodeDecodeError:
        raise InputError(f"{name}: {file} is not UTF-8. Save it as UTF-8.") from None


def _auto(copy: Path, name: str, checkpoint: Checkpoint) -> PreTrainedTokenizerBase:
    """It chooses the class by the model's type and name too."""
    declared = checkpoint.full.json_file("config.json")
    config = AutoConfig.for_model(declared["model_type"])
    config.name_or_path = name
    config.tokenizer_class = declared.get("tokenizer_class")
    auto = AutoTokenizer.from_pretrained(
        copy, config=config, trust_remote_code=False, mistral_format=False
    )
    if not auto.chat_template and (copy / "chat_template.json").exists():  # A processor's.
        auto.chat_template = read_json(copy / "chat_template.json").get("chat_template")
    return auto


def _backend(loaded: Any) -> tokenizers.Tokenizer:
    """A trainer saves its own truncation and padding with the tokenizer."""
    backend: tokenizers.Tokenizer = loaded.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    return backend


def _reading(auto: PreTrainedTokenizerBase) -> dict[str, tokenizers.Tokenizer]:
    """Nothing unless words come back from their ids: the class may be for another vocabulary."""
    with suppress(Exception):  # It has no backend, or that lacks the class's unknown token.
        backend = _backend(auto)
        if (
            backend.decode(backend.encode(SENTENCE, add_special_tokens=False).ids).strip()
            == SENTENCE
        ):
            return {"AutoTokenizer": backend}
    return {}
