"""Find the constants that ExecuTorch before 1.6 frees while XNNPACK still reads them.

With the weights cache on, and up to 1.4.0 without it, a delegate keeps only what is packed.
The runtime installed with edgeproof keeps them all, so running the file there cannot show this.
"""

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

from edgeproof.formats.executorch.library import PROGRAM_SCHEMA, XNNPACK_SCHEMA, packaged
from edgeproof.formats.executorch.traits import CONSTANTS_CHECK
from edgeproof.formats.executorch.writing.container import Table, flatc
from edgeproof.records.evidence import Measurement, confirm, not_applicable

PACKED = {"filter_id", "bias_id"}
PACKS_SECOND_INPUT = {"XNNBatchMatrixMultiply", "XNNPReLU"}


def check_constants(file: Path) -> Measurement:
    with file.open("rb") as pte:
        graphs = _tables(XNNPACK_SCHEMA, list(_delegates(pte)))
    if not graphs:
        return not_applicable("runtime", CONSTANTS_CHECK, "it has no XNNPACK delegate in a segment")
    readers = [kind for graph in graphs for kind in _unpacked_readers(graph)]
    fault = (
        f"{len(readers)} XNNPACK operations ({', '.join(sorted(set(readers)))}) read constants "
        "that phones free, and would crash or give NaN. Convert it again with edgeproof"
    )
    return confirm("runtime", CONSTANTS_CHECK, not readers, fault)


def _delegates(pte: IO[bytes]) -> Iterator[bytes]:
    """The flatbuffer of each XNNPACK delegate."""
    magic, size, base = struct.unpack("<8x4s4xQQ", pte.read(32))
    if magic != b"eh00":
        return
    (program,) = _tables(PROGRAM_SCHEMA, [_read(pte, 0, size)])
    for delegate in (each for plan in program["execution_plan"] for each in plan["delegates"]):
        if delegate["id"] == "XnnpackBackend" and delegate["processed"]["location"] == "SEGMENT":
            start = base + program["segments"][delegate["processed"]["index"]]["offset"]
            offset, length = struct.unpack("<10xII", _read(pte, start, 18))
            yield _read(pte, start + offset, length)


def _read(file: IO[bytes], start: int, size: int) -> bytes:
    file.seek(start)
    return file.read(size)


def _tables(schema: str, buffers: list[bytes]) -> list[Table]:
    with TemporaryDirectory() as folder:
        paths = [Path(folder, f"{index}.bin") for index in range(len(buffers))]
        for path, buffer in zip(paths, buffers, strict=True):
            path.write_bytes(buffer)
        options = ("--json", "--strict-json", "--defaults-json", "--raw-binary", "-o", folder)
        flatc(*options, packaged(schema), "--", *paths)
        # flatc writes infinity as C does, and only integers and names are read here.
        texts = (path.with_suffix(".json").read_text() for path in paths)
        return [json.loads(text.replace("inf,", "0,").replace("inf\n", "0\n")) for text in texts]


def _unpacked_readers(graph: Table) -> Iterator[str]:
    values = (each["xvalue_union"] for each in graph["xvalues"])
    tensors = (value.get("tensor_value", value) for value in values)
    constants = {tensor["id_out"] for tensor in tensors if tensor["constant_buffer_idx"]}
    for node in graph["xnodes"]:
        kind = node["xnode_union_type"]
        fields = node["xnode_union"]
        packed = PACKED | ({"input2_id"} if kind in PACKS_SECOND_INPUT else set())
        if any(fields[k] in constants for k in fields.keys() - packed if k.endswith("_id")):
            yield kind.removeprefix("XNN")
