"""ExecuTorch's own export of a published shape, with random weights.

python -m benchmarks.executorch_examples SHAPE FILE
"""

import sys
from importlib.resources import files
from pathlib import Path
from runpy import run_module
from typing import Any
from unittest.mock import patch

from benchmarks.random_models import SHAPES
from edgeproof.checkpoint.files import write_json

CONTEXT = 2048
SHARED = {"use_hf_rope": True, "use_qk_norm": True, "qk_norm_before_rope": True}
NAMES = {
    "hidden_size": "dim",
    "intermediate_size": "hidden_dim",
    "num_attention_heads": "n_heads",
    "num_key_value_heads": "n_kv_heads",
}
LLAMA_LIKE: dict[str, tuple[str, str, dict[str, Any], list[str]]] = {
    "lfm2-350m": ("lfm2_350m", "lfm2/config/lfm2_xnnpack_q8da4w.yaml", {}, []),
    "qwen3.5-0.8b": (
        "qwen3_5_0_8b",
        "qwen3_5/config/qwen3_5_xnnpack_fp32.yaml",
        {"partial_rotary_factor": 0.25, "use_q_gate": True, "rms_norm_add_unit_offset": True},
        ["++quantization.qmode=8da4w"],
    ),
}
"""The class, its recipe, what its parameters add to the shape, and what makes it 4-bit."""
PER_LAYER_ROWS = 1024
"""All of them would add 9 GB to an export in fp32. A step reads one, however many there are."""


def export_llm(shape: str, file: Path) -> None:
    name, recipe, extra, overrides = LLAMA_LIKE[shape]
    sizes = {NAMES.get(key, key): value for key, value in SHAPES[shape].items()}
    sizes = {key: sizes[key] for key in sizes.keys() - {"model_type", "block_auto_adjust_ff_dim"}}
    params = file.with_suffix(".params.json")
    write_json(params, sizes | SHARED | extra | {"n_layers": len(sizes["layer_types"])})
    sys.argv[1:] = [
        *("--config", str(files("executorch.examples.models") / recipe)),
        f"++base.model_class={name}",
        f"++base.params={params}",
        f"++export.max_context_length={CONTEXT}",
        f"++export.max_seq_length={CONTEXT}",
        f"++export.output_name={file}",
        f"hydra.run.dir={file.with_suffix('.hydra')}",
        *overrides,
    ]
    # Without a checkpoint it would download the trained one.
    download = "executorch.examples.models.llama.export_llama_lib."
    with patch(download + "download_and_convert_hf_checkpoint", return_value=None):
        run_module("executorch.extension.llm.export.export_llm", run_name="__main__")


def export_gemma4(file: Path) -> None:
    from executorch.examples.models.gemma4.export_gemma4 import export_single_pte
    from executorch.examples.models.gemma4.text_decoder.gemma4_config import Gemma4Config

    e2b = Gemma4Config(vocab_size_per_layer_input=PER_LAYER_ROWS)
    with patch.object(Gemma4Config, "from_config", return_value=e2b):
        export_single_pte(
            None, str(file), max_seq_len=CONTEXT, include_audio=False, include_vision=False
        )


if __name__ == "__main__":
    shape, file = sys.argv[1], Path(sys.argv[2]).absolute()
    if shape in LLAMA_LIKE:
        export_llm(shape, file)
    else:
        export_gemma4(file)
