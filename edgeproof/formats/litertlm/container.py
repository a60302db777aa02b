"""The `.litertlm` container: a header, and sections that each start on a block's boundary."""

import mmap
import re
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import flatbuffers
from ai_edge_litert import schema_py_generated as tflite
from google.protobuf.message import DecodeError
from litert_lm_builder import litertlm_core as core
from litert_lm_builder import litertlm_header_schema_py_generated as schema
from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata

from edgeproof.errors import RunnerError

SectionType = schema.AnySectionDataType
TOKENIZERS = (SectionType.HF_Tokenizer_Zlib, SectionType.SP_Tokenizer)
MODEL_TYPE = "model_type"
DECODER = "tf_lite_prefill_decode"
ACTIVATION_TYPE = "prefer_activation_type"
PREAMBLE = struct.Struct("<8s3I4xQ")
"""The magic word, the version, and where the header ends."""
VERSION = (core.LITERTLM_MAJOR_VERSION, core.LITERTLM_MINOR_VERSION, core.LITERTLM_PATCH_VERSION)
PIECE_BYTES = 2**24
MOST_TOKENIZER_BYTES = 2**29
UNREADABLE = (struct.error, TypeError, AttributeError, ValueError)
"""What a damaged flatbuffer raises."""
Pieces = Callable[[], Iterator[bytes]]
"""Gives some bytes a piece at a time, so that a model is never in memory as a whole."""


@dataclass(frozen=True)
class Section:
    type: int
    pieces: Pieces
    labels: Mapping[str, str] = field(default_factory=dict)
    begin: int = 0
    """Where it starts, if it was read from a file."""

    @classmethod
    def of(cls, type: int, content: bytes) -> "Section":
        return cls(type, lambda: iter([content]))

    @classmethod
    def of_tokenizer(cls, text: bytes) -> "Section":
        """From the bytes of a `tokenizer.json`."""
        content = struct.pack("<Q", len(text)) + zlib.compress(text)
        return cls.of(SectionType.HF_Tokenizer_Zlib, content)

    @classmethod
    def of_model(cls, role: str, pieces: Pieces, labels: Mapping[str, str] = {}) -> "Section":
        return cls(SectionType.TFLiteModel, pieces, {MODEL_TYPE: role, **labels})

    def content(self) -> bytes:
        return b"".join(self.pieces())


def write_container(file: Path, sections: Sequence[Section]) -> None:
    """Google's builder adds a random id and the time, so the same inputs would give other bytes."""
    spans = []
    with file.open("wb") as stream:
        stream.seek(PREAMBLE.size + len(_header(sections, [(1, 1)] * len(sections))))
        for section in sections:
            stream.write(bytes(-stream.tell() % core.BLOCK_SIZE))
            begin = stream.tell()
            stream.writelines(section.pieces())
            spans.append((begin, stream.tell()))
        header = _header(sections, spans)
        stream.seek(0)
        stream.write(PREAMBLE.pack(core.HEADER_MAGIC_BYTES, *VERSION, PREAMBLE.size + len(header)))
        stream.write(header)


def _header(sections: Sequence[Section], spans: Sequence[tuple[int, int]]) -> bytes:
    objects = [
        schema.SectionObjectT(_pairs(section.labels), begin, end, section.type)
        for section, (begin, end) in zip(sections, spans, strict=True)
    ]
    header = schema.LiteRTLMMetaDataT(
        systemMetadata=schema.SystemMetadataT(_pairs({"Authors": "edgeproof"})),
        sectionMetadata=schema.SectionMetadataT(objects),
    )
    builder = flatbuffers.Builder()
    builder.Finish(header.Pack(builder))
    return bytes(builder.Output())


def _pairs(labels: Mapping[str, str]) -> list[Any]:
    return [
        schema.KeyValuePairT(key, schema.VData.StringValue, schema.StringValueT(text))
        for key, text in labels.items()
    ]


class Container:
    """The sections of anyone's file. One that cannot be read raises a RunnerError."""

    def __init__(self, file: Path) -> None:
        self.file = file
        with file.open("rb") as stream:
            start = stream.read(core.BLOCK_SIZE)
        if not start.startswith(core.HEADER_MAGIC_BYTES):
            raise RunnerError(f"{file.name} is not a LiteRT-LM file")
        try:
            listed = schema.LiteRTLMMetaData.GetRootAs(start, PREAMBLE.size).SectionMetadata()
            self.sections = [
                self._section(listed.Objects(at)) for at in range(listed.ObjectsLength())
            ]
        except UNREADABLE:
            raise RunnerError(f"the header of {file.name} cannot be read") from None

    def metadata(self) -> Any:
        """Its `LlmMetadata`."""
        section = self._first("metadata", lambda each: each.type == SectionType.LlmMetadataProto)
        try:
            return LlmMetadata.FromString(section.content())
        except DecodeError:
            raise RunnerError(f"the metadata in {self.file.name} cannot be read") from None

    def decoder(self) -> Section:
        return self._first(
            "text model",
            lambda each: (
                each.type == SectionType.TFLiteModel
                and each.labels.get(MODEL_TYPE, DECODER).lower() == DECODER
            ),
        )

    def vocabulary(self) -> int:
        """How many logits its text model gives."""
        shapes = self._shapes("decode", "logits")
        if not shapes:
            raise RunnerError(f"the text model in {self.file.name} gives no logits")
        return shapes[0][-1]

    def is_recurrent(self) -> bool:
        """Whether it keeps a state that is not by position."""
        return bool(self._shapes("decode", r"kv_cache_[cr]_\d+"))

    def cache_length(self) -> int | None:
        """How many positions its mask covers, if it has one."""
        return next((shape[-1] for shape in self._shapes("decode", "mask|attn_mask")), None)

    def prefill_lengths(self) -> list[int]:
        """How many tokens each of its steps for prompts takes. 1 stands for any number."""
        return [shape[-1] for shape in self._shapes("prefill", "input_pos|positions")] or [1]

    def tokenizer(self) -> Section:
        return self._first("tokenizer", lambda each: each.type in TOKENIZERS)

    def tokenizer_json(self) -> str:
        """The text of its tokenizer, which must be of the Hugging Face kind."""
        try:
            content = self.tokenizer().content()[struct.calcsize("<Q") :]
            return zlib.decompressobj().decompress(content, MOST_TOKENIZER_BYTES).decode()
        except (zlib.error, UnicodeDecodeError):
            raise RunnerError(f"the tokenizer in {self.file.name} cannot be read") from None

    def _shapes(self, prefix: str, names: str) -> list[list[int]]:
        """Of the inputs and outputs whose names match, in the signatures with this prefix."""
        with self.file.open("rb") as stream:
            mapped = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        shapes = []
        with suppress(*UNREADABLE):
            model = tflite.Model.GetRootAs(mapped, self.decoder().begin)
            for index in range(model.SignatureDefsLength()):
                signature = tflite.SignatureDefT.InitFromObj(model.SignatureDefs(index))
                subgraph = model.Subgraphs(signature.subgraphIndex)
                if _text(signature.signatureKey).startswith(prefix):
                    shapes += [
                        subgraph.Tensors(each.tensorIndex).ShapeAsNumpy().tolist()
                        for each in (*signature.inputs, *signature.outputs)
                        if re.fullmatch(names, _text(each.name))
                    ]
        return shapes

    def _first(self, what: str, matches: Callable[[Section], bool]) -> Section:
        section = next(filter(matches, self.sections), None)
        if section is None:
            raise RunnerError(f"{self.file.name} has no {what}")
        return section

    def _section(self, listed: Any) -> Section:
        if listed.EndOffset() > self.file.stat().st_size:
            raise RunnerError(f"{self.file.name} is cut short: its header lists more bytes")
        labels = {}
        for pair in map(listed.Items, range(listed.ItemsLength())):
            if pair.ValueType() == schema.VData.StringValue:
                value = schema.StringValue()
                value.Init(pair.Value().Bytes, pair.Value().Pos)
                labels[_text(pair.Key())] = _text(value.Value())
        pieces = partial(_read, self.file, listed.BeginOffset(), listed.EndOffset())
        return Section(listed.DataType(), pieces, labels, listed.BeginOffset())


def _text(stored: bytes) -> str:
    return stored.decode(errors="replace")


def _read(file: Path, begin: int, end: int) -> Iterator[bytes]:
    with file.open("rb") as stream:
        stream.seek(begin)
        for start in range(begin, end, PIECE_BYTES):
            yield stream.read(min(PIECE_BYTES, end - start))
