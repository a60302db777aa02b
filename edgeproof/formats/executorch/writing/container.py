"""The bytes of a `.pte`: ExecuTorch's published schemas, its own `flatc`, and the data segments."""

import hashlib
import json
import shutil
import struct
import tempfile
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from edgeproof.errors import EdgeproofError
from edgeproof.formats.executorch.library import FLATC, PROGRAM_SCHEMA, packaged
from edgeproof.process.subprocesses import run
from edgeproof.records.base import fingerprint

Table = dict[str, Any]
ALIGNMENT = 128


def union(field: str, kind: str, **table: Any) -> Table:
    return {f"{field}_type": kind, field: table}


def flatc(*arguments: str | Path) -> None:
    done = run([packaged(FLATC), *arguments])
    if done.status != 0:
        raise EdgeproofError(f"flatc ended with status {done.status}: {done.errors[-400:]}")


def flatbuffer(schema: str, table: Table) -> bytes:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "table.json").write_text(json.dumps(table))
        flatc("--binary", "-o", folder / "out", packaged(schema), folder / "table.json")
        return next((folder / "out").iterdir()).read_bytes()


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def raw(tensor: Tensor) -> memoryview:
    return tensor.contiguous().flatten().view(torch.uint8).numpy().data


class Container:
    """Collects a program's data in two scratch files, so that weights are never all in memory.

    Kernels read constants from the first segment, and delegates read segments by name. A name may
    cover a part of the first segment: that is how the embedding and a tied head share one table.
    """

    def __init__(self, constants: IO[bytes], others: IO[bytes]) -> None:
        self.constants = constants
        self.others = others
        self.constant_offsets = [0]  # Index 0 is reserved for tensors without data.
        self.constant_indices: dict[str, int] = {}
        self.segments: list[tuple[IO[bytes], int, int]] = []
        self.names: dict[str, int] = {}

    def add_constant(self, tensor: Tensor) -> int:
        digest = _digest(tensor)
        if digest not in self.constant_indices:
            self.constant_indices[digest] = len(self.constant_offsets)
            self.constant_offsets.append(_append(self.constants, raw(tensor)))
        return self.constant_indices[digest]

    def add_segment(self, data: bytes | memoryview) -> int:
        self.segments.append((self.others, _append(self.others, data), len(data)))
        return len(self.segments)

    def add_named(self, tensor: Tensor, *packed_with: Tensor) -> str:
        """Named for all that is packed: the weights cache shares by name, between programs too."""
        digest = _digest(tensor)
        name = fingerprint(digest, list(tensor.shape), [_digest(each) for each in packed_with])
        if name in self.names:
            return name
        if digest in self.constant_indices:
            offset = self.constant_offsets[self.constant_indices[digest]]
            self.segments.append((self.constants, offset, tensor.nbytes))
        else:
            self.add_segment(raw(tensor))
        self.names[name] = len(self.segments)
        return name

    def write(self, path: Path, methods: list[Table]) -> None:
        self.constants.write(bytes(ALIGNMENT))  # XNNPACK may read past the end of the last one.
        constants_size = self.constants.tell()
        segments = [{"offset": 0, "size": constants_size}] + [
            {"offset": offset + (constants_size if file is self.others else 0), "size": size}
            for file, offset, size in self.segments
        ]
        program = flatbuffer(
            PROGRAM_SCHEMA,
            {
                "execution_plan": methods,
                "constant_buffer": [],
                "backend_delegate_data": [],
                "segments": segments,
                "constant_segment": {"segment_index": 0, "offsets": self.constant_offsets},
                "named_data": [{"key": k, "segment_index": i} for k, i in self.names.items()],
            },
        )
        # The 32-byte extended header goes after the root offset and the magic, and moves the root.
        size = len(program) + 32
        data_size = constants_size + self.others.tell()
        root = int.from_bytes(program[:4], "little") + 32
        header = struct.pack(
            "<I4s4sIQQQ", root, program[4:8], b"eh00", 32, size, aligned(size), data_size
        )
        with path.open("wb") as out:
            _append(out, header + program[8:])
            for file in (self.constants, self.others):
                file.seek(0)
                shutil.copyfileobj(file, out)


def _digest(tensor: Tensor) -> str:
    return hashlib.sha256(raw(tensor)).hexdigest()


def _append(file: IO[bytes], data: bytes | memoryview) -> int:
    offset = file.tell()
    file.write(data)
    file.write(bytes(aligned(len(data)) - len(data)))
    return offset
