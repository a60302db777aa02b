"""llm-compressor's AWQ, groups of 32, on our calibration tokens, in its own environment."""

import sys

from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.awq import AWQModifier
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer


def main(checkpoint: str, calibration: str, out: str) -> None:
    rows = load_file(calibration)["rows"].tolist()
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32")
    weights = {
        "num_bits": 4,
        "type": "int",
        "symmetric": True,
        "strategy": "group",
        "group_size": 32,
    }
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    oneshot(
        model=model,
        processor=AutoTokenizer.from_pretrained(checkpoint),
        dataset=Dataset.from_dict(
            {"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]}
        ),
        recipe=[AWQModifier(ignore=["lm_head"], config_groups=groups)],
        num_calibration_samples=len(rows),
        max_seq_length=len(rows[0]),
    )
    model.bfloat16().save_pretrained(out, save_compressed=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
