"""The original in its own library: sentence-transformers, or transformers for a classifier."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from edgeproof.checkpoint.auto_tokenizer import load_tokenizer
from edgeproof.checkpoint.device import choose_device
from edgeproof.checkpoint.encoder import Encoder
from edgeproof.checkpoint.files import MODULE_FILE, MODULES, read_json, write_json
from edgeproof.checkpoint.record import Checkpoint
from edgeproof.encoders.outputs import Model, Served, batches
from edgeproof.records.encoding import DOCUMENT, EMBEDDER, QUERY, TAGGER, Text, parts_of

SETTINGS = "config_sentence_transformers.json"
KEPT = ("model_type", "prompts", "default_prompt_name", "truncate_dim")
"""Other settings may name code to import, or change no output."""


def original_of(checkpoint: Checkpoint, encoder: Encoder, device: str) -> Model:
    device = choose_device(device, sum(weight.nbytes for weight in encoder.parameters()))
    tokenizer = load_tokenizer(checkpoint).auto
    tokenizer.chat_template = None
    tokenizer.model_max_length = encoder.encoding.limit
    tokenizer.padding_side = "right"  # On the left, padding would move a text's positions.
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if encoder.encoding.labels:
        return Served(_Classifier(encoder, tokenizer, device), encoder.encoding)
    return _SentenceTransformers(checkpoint, encoder, tokenizer, device)


def _pads_safely(encoder: Encoder, tokenizer: Any) -> bool:
    """A decoder's head finds a text's end by the config's padding token."""
    return (
        not hasattr(encoder.model, "score") or encoder.config.pad_token_id == tokenizer.pad_token_id
    )


class _Classifier:
    def __init__(self, encoder: Encoder, tokenizer: Any, device: str) -> None:
        self.encoder = encoder.to(device)
        self.tokenizer = tokenizer
        self.device = device

    def run(self, texts: Sequence[Text]) -> list[Tensor]:
        if len(texts) > 1 and not _pads_safely(self.encoder, self.tokenizer):
            return [self.run([text])[0] for text in texts]
        columns = map(list, zip(*map(parts_of, texts), strict=True))
        inputs = self.tokenizer(*columns, padding=True, truncation=True, return_tensors="pt")
        logits: Tensor = self.encoder.model(**inputs.to(self.device)).logits.cpu()
        if self.encoder.encoding.kind != TAGGER:
            return list(logits)
        lengths = inputs["attention_mask"].sum(1).tolist()
        return [logits[at, :length] for at, length in enumerate(lengths)]


class _SentenceTransformers:
    """It loads a copy that has the merged weights, and only the files that were resolved."""

    def __init__(
        self, checkpoint: Checkpoint, encoder: Encoder, tokenizer: Any, device: str
    ) -> None:
        from sentence_transformers import CrossEncoder, SentenceTransformer

        self.encoding = encoder.encoding
        self.pads = _pads_safely(encoder, tokenizer)
        kind = SentenceTransformer if self.encoding.kind == EMBEDDER else CrossEncoder
        with TemporaryDirectory() as name:
            folder = Path(name)
            encoder.model.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            _write_modules(checkpoint, encoder, folder)
            options = {"dtype": torch.float32, "attn_implementation": "eager"}
            self.model: Any = kind(name, device=device, local_files_only=True, model_kwargs=options)

    def outputs(self, texts: Sequence[Text], prompt_name: str | None = None) -> list[Tensor]:
        found: dict[int, Tensor] = {}
        for batch in batches(texts):
            outputs = self._run([texts[at] for at in batch], prompt_name)
            found |= zip(batch, outputs.cpu().reshape(len(batch), -1), strict=True)
        return [found[at] for at in range(len(texts))]

    def _run(self, texts: list[Text], prompt_name: str | None) -> Tensor:
        options = {"convert_to_tensor": True, "show_progress_bar": False}
        size = len(texts) if self.pads else 1
        if self.encoding.kind == EMBEDDER:
            methods = {QUERY: "encode_query", DOCUMENT: "encode_document", None: "encode"}
            outputs = getattr(self.model, methods[prompt_name])(texts, batch_size=size, **options)
        else:
            logits = torch.nn.Identity()
            outputs = self.model.predict(texts, batch_size=size, activation_fn=logits, **options)
        return torch.as_tensor(outputs)


def _write_modules(checkpoint: Checkpoint, encoder: Encoder, folder: Path) -> None:
    encoding = encoder.encoding
    listed = checkpoint.file(MODULES)
    if not listed:
        return
    modules = json.loads(listed.read_bytes())
    if not encoding.pooling:
        modules = modules[:1]
    kept = [{key: each[key] for key in ("name", "path", "type")} for each in modules]
    kept[0]["path"] = ""
    write_json(folder / MODULES, kept)
    settings = checkpoint.json_file(SETTINGS)
    write_json(folder / SETTINGS, {key: settings[key] for key in KEPT if key in settings})
    transformer = {"max_seq_length": encoding.limit, "do_lower_case": encoding.lower_case}
    task = "feature-extraction" if encoding.pooling else "sequence-classification"
    write_json(folder / "sentence_bert_config.json", transformer | {"transformer_task": task})
    for name in filter(MODULE_FILE.fullmatch, checkpoint.full.digests | checkpoint.digests):
        source = checkpoint.file(name)
        assert source
        (folder / name).parent.mkdir(exist_ok=True)
        if name.endswith(".json"):
            write_json(folder / name, read_json(source))
        else:
            shutil.copyfile(source, folder / name)
