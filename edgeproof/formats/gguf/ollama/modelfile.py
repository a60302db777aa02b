"""Ollama's files. It reads `template` and `params` in place of the Modelfile from the Hub."""

from pathlib import Path

from edgeproof.checkpoint.files import read_json, write_json
from edgeproof.checkpoint.stop_strings import stop_strings
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.formats.gguf.ollama.frames import Unlearnable
from edgeproof.formats.gguf.ollama.template import TEMPLATES, restate
from edgeproof.formats.gguf.ollama.tools import Tool
from edgeproof.formats.gguf.traits import MODELFILE
from edgeproof.formats.sampling import sampling_of

NAMES = {"repetition_penalty": "repeat_penalty"}


def write_modelfile(source: Tokenizer, file: Path, context: int, tools: list[Tool]) -> None:
    """Writes nothing where Ollama would give the model other prompts than its training's."""
    try:
        template = go_template(source, tools)
    except Unlearnable:
        return
    parameters: dict[str, object] = {"stop": _stops(source), "num_ctx": context}
    parameters |= {NAMES.get(key, key): value for key, value in sampling_of(source).items()}
    text = TEMPLATES.get_template("Modelfile.jinja").render(
        file=file.name, template=template, parameters=parameters
    )
    file.with_name(MODELFILE).write_text(text, encoding="utf-8")
    write_json(file.with_name("params"), parameters)
    if template:
        file.with_name("template").write_text(template, encoding="utf-8")


def go_template(source: Tokenizer, tools: list[Tool]) -> str | None:
    """The template for Ollama, or None for a model with no chats. Raises Unlearnable."""
    if not source.template:
        return None
    if read_json(source.path.with_name("config.json"))["model_type"].startswith("gemma4"):
        raise Unlearnable("Ollama puts a renderer of its own in place of any Gemma 4 template")
    return restate(source, tools)


def _stops(source: Tokenizer) -> list[str]:
    """The stop strings that a Modelfile can hold. Ollama also stops at the file's own tokens."""
    texts = [source.decode([token], special=True) for token in source.stop_ids]
    texts += stop_strings(source)
    return [text for text in texts if text.strip() and text.isprintable() and '"' not in text]
