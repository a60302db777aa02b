"""The files that a model keeps its tensors in."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import onnx
from google.protobuf.message import DecodeError, Message

M = TypeVar("M", bound=Message)


def messages(parent: Message, kind: type[M]) -> Iterator[M]:
    """All of one kind, at any depth: in subgraphs, attributes, sparse tensors and functions."""
    if isinstance(parent, kind):
        yield parent
    for field, value in parent.ListFields():
        if field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                yield from messages(child, kind)


def external_files(file: Path) -> set[Path]:
    """Those that exist. A model that cannot be parsed has none, and fails when it is loaded."""
    try:
        model = onnx.load(file, "protobuf", load_external_data=False)
    except DecodeError:
        return set()
    names = {
        os.path.normpath(os.fsdecode(entry.value))
        for tensor in messages(model, onnx.TensorProto)
        for entry in tensor.external_data
        if entry.key == "location"
    }
    # onnxruntime refuses a path that leaves the model's folder.
    inside = (name for name in names if not os.path.isabs(name) and ".." not in Path(name).parts)
    return set(filter(os.path.isfile, (file.parent / name for name in inside)))
