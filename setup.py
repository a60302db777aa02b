"""The extras. They are not in pyproject.toml, which cannot name a folder of this repository."""

from pathlib import Path

from setuptools import setup

LLAMA_FOLDER = Path(__file__).resolve().parent / "infra" / "llama"
LLAMA_VERSION = "0.3.38.post1+edgeproof"
"""That folder's. PyPI takes no version with a `+`, so nobody else's package there can match it."""

if LLAMA_FOLDER.exists():
    llama = f"edgeproof-llama @ {LLAMA_FOLDER.as_uri()}"
else:  # A source package, from which `make dist` builds the wheel.
    llama = f"edgeproof-llama=={LLAMA_VERSION}"

setup(
    extras_require={
        "onnx": ["onnx>=1.24", "onnxruntime>=1.32"],
        "gguf": [llama],
        # The checks use the engine's debugger, so it stops at the minor version that is tested.
        "litertlm": ["litert-lm-api>=0.20,<0.21", "litert-lm-builder>=0.18", "ai-edge-litert>=2.4"],
        "awq": ["compressed-tensors>=0.21"],
        # peft refuses to run beside gptqmodel alone.
        "awq-gemm": ["gptqmodel>=7", "optimum>=1.24"],
        "ray": ["prefect-ray>=0.6,<0.7"],
        # gptqmodel has no wheel, and its pypcre is compiled at install.
        "all": [
            "edgeproof[onnx,gguf,litertlm,awq,ray]",
            "edgeproof[awq-gemm]; sys_platform == 'linux'",
        ],
    }
)
