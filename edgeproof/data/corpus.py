"""Users' own text, for calibration or evaluation: a text file, or JSONL of text or chats."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgeproof.errors import InputError

if TYPE_CHECKING:
    from edgeproof.checkpoint.tokenizer import Message, Tokenizer

MAX_BYTES = 64 * 2**20
SHAPES = '{"text": "..."} or {"messages": [{"role": "user", "content": "..."}]}'


def read_documents(path: Path) -> list["str | list[Message]"]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(
                f"{path} is over the limit of {MAX_BYTES >> 20} MiB. Use a sample of it."
            )
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    if not text.strip():
        raise InputError(f"{path} holds no text.")
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        return [text.strip()]
    lines = enumerate(text.split("\n"), 1)
    return [_document(line, f"{path}, line {number}") for number, line in lines if line.strip()]


def _document(line: str, where: str) -> "str | list[Message]":
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where}: not JSON ({error}). Each line must be {SHAPES}.") from None
    match _lower_keys(row):
        case {"messages": [_, *_] as messages} | ([_, *_] as messages):
            return [_message(each, where) for each in messages]
        case {"text": str(text)} | str(text):
            return text
    raise InputError(f"{where}: each line must be {SHAPES}.")


def _message(message: Any, where: str) -> "Message":
    match _lower_keys(message):
        case {"role": str(role), "content": str(content)}:
            return {"role": role.strip().lower(), "content": content}
    raise InputError(f"{where}: each message needs a role and a content, both text.")


def _lower_keys(value: Any) -> Any:
    return {key.lower(): item for key, item in value.items()} if isinstance(value, dict) else value


def tokenize(path: Path, tokenizer: "Tokenizer") -> list[list[int]]:
    """Each document's tokens, without a leading BOS: whoever cuts windows adds one to each."""
    documents = [
        tokenizer.encode(each) if isinstance(each, str) else tokenizer.chat(each, answer=False)
        for each in read_documents(path)
    ]
    skip = len(tokenizer.prefix)
    return [each[skip:] if each[:skip] == tokenizer.prefix else each for each in documents]


def windows(documents: list[list[int]], prefix: list[int], length: int) -> list[list[int]]:
    """Long documents are split, and nothing is dropped."""
    step = length - len(prefix)
    return [prefix + each[at : at + step] for each in documents for at in range(0, len(each), step)]
