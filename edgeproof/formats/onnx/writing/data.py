"""Stream tensors into the data files that Transformers.js fetches beside a model."""

from pathlib import Path

import torch
from onnx import TensorProto
from torch import Tensor

MAX_BYTES = 256_000_000
"""For a data file, and so for a tensor: browsers fail to allocate or cache larger buffers."""
INLINE_BYTES = 1024
ALIGNMENT = 64
TYPES = {
    torch.float32: TensorProto.FLOAT,
    torch.float16: TensorProto.FLOAT16,
    torch.bool: TensorProto.BOOL,
    torch.int8: TensorProto.INT8,
    torch.uint8: TensorProto.UINT8,
    torch.int32: TensorProto.INT32,
    torch.int64: TensorProto.INT64,
}


class DataFiles:
    def __init__(self, model: Path) -> None:
        self.model = model
        self.count = self.used = 0

    def add(self, name: str, tensor: Tensor) -> TensorProto:
        proto = TensorProto(name=name, data_type=TYPES[tensor.dtype], dims=tensor.shape)
        data = tensor.detach().contiguous().numpy()
        if data.nbytes <= INLINE_BYTES:
            proto.raw_data = data.tobytes()
            return proto
        offset = self.used + -self.used % ALIGNMENT
        if not self.count or offset + data.nbytes > MAX_BYTES:
            self.count = self.count + 1
            offset = 0
        location = f"{self.model.name}_data" + (f"_{self.count - 1}" if self.count > 1 else "")
        with self.model.with_name(location).open("r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(data.data)
        self.used = offset + data.nbytes
        proto.data_location = TensorProto.EXTERNAL
        for key, value in {"location": location, "offset": offset, "length": data.nbytes}.items():
            proto.external_data.add(key=key, value=str(value))
        return proto
