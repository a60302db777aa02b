"""What react-native-executorch reads of a file whose inputs have no fixed length."""

import json
from typing import Any

SCHEMA = "get_model_schema"


def schema(inputs: int, limit: int, width: int, by_token: bool) -> str:
    """For a `forward` that takes so many rows of ids, all of one length."""
    tokens = {"kind": "range", "range": {"min": 1, "max": limit, "step": 1}}
    lengths = [{"paramSide": "input", "tensorIdx": at, "dimIdx": 1} for at in range(inputs)]
    output = [_constant(1), _constant(width)]
    if by_token:
        output.insert(1, tokens)
        lengths.append({"paramSide": "output", "tensorIdx": 0, "dimIdx": 1})
    method = {
        "inputs": [{"kind": "Tensor", "dtype": "int64", "shape": [_constant(1), tokens]}] * inputs,
        "outputs": [{"kind": "Tensor", "dtype": "float32", "shape": output}],
        "runtimeConstraints": [{"kind": "equality", "dims": lengths}],
    }
    return json.dumps({"forward": method})


def _constant(value: int) -> dict[str, Any]:
    return {"kind": "constant", "value": value}
