"""AutoRound's `light` settings, groups of 32, on our calibration tokens, in its own environment."""

import sys

from auto_round import AutoRound
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer


def main(checkpoint: str, calibration: str, out: str) -> None:
    rows = load_file(calibration)["rows"]
    rounder = AutoRound(
        AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32"),
        AutoTokenizer.from_pretrained(checkpoint),
        scheme="W4A16",
        group_size=32,
        dataset=list(rows.split(1)),
        nsamples=len(rows),
        seqlen=rows.shape[1],
        iters=50,
        lr=5e-3,
        device_map="cpu",
        amp=False,
        enable_torch_compile=False,
    )
    rounder.quantize()
    rounder.save_quantized(out, format="llm_compressor")


if __name__ == "__main__":
    main(*sys.argv[1:])
