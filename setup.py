"""The extras. They are not in pyproject.toml, which cannot name a folder of this repository."""

from pathlib import Path

from setuptools import setup

LLAMA = Path(__file__).resolve().parent / "infra" / "llama"

setup(
    extras_require={
        "onnx": ["onnx>=1.24", "onnxruntime>=1.32"],
        "gguf": [f"edgeproof-llama @ {LLAMA.as_uri()}"],
        "awq": ["compressed-tensors>=0.21"],
        # peft refuses to run beside gptqmodel alone.
        "awq-gemm": ["gptqmodel>=7", "optimum>=1.24"],
        "ray": ["prefect-ray>=0.6,<0.7"],
        # gptqmodel has no wheel, and its pypcre is compiled at install.
        "all": ["edgeproof[onnx,gguf,awq,ray]", "edgeproof[awq-gemm]; sys_platform == 'linux'"],
    }
)
