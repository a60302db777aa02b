"""Run `.pte` files in whichever ExecuTorch is on the path, with a phone's settings.

Arguments: a JSON list of [file, tokenizer, prompt, steps], and the file for the results.
"""

import ctypes
import json
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

# The Python module around the bindings would first import all of ExecuTorch's compiler.
BINDINGS = [f"executorch.extension.pybindings.{name}" for name in ("_portable_lib", "_C")]
portable_lib = import_module(next(filter(find_spec, BINDINGS)))
WHEEL = Path(portable_lib.__file__).parents[2]


class Span(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_size_t))


def turn_weights_cache_on():
    """Before 1.6, Python has no call for it. An option is a 64-byte key and a variant."""
    split = next(WHEEL.glob("lib/libexecutorch.*"), None)
    native = ctypes.CDLL(str(split or portable_lib.__file__))
    find = native["_ZN10executorch7runtime17get_backend_classEPKc"]
    find.restype = ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p))
    backend = find(b"XnnpackBackend")

    def call(slot, value):
        option = ctypes.create_string_buffer(b"weight_cache_enabled".ljust(64, b"\0") + value, 324)
        method = ctypes.CFUNCTYPE(ctypes.c_uint32, *[ctypes.c_void_p] * 3)(backend[0][slot])
        span, context = Span(ctypes.addressof(option), 1), ctypes.create_string_buffer(64)
        assert method(backend, context, ctypes.byref(span)) == 0
        return option.raw[64]

    call(SET_OPTION, b"\1")
    assert call(SET_OPTION + 1, b"\0") == 1


SET_OPTION = 5
"""In a backend's virtual table, after two destructors, is_available, init and execute."""


def main(jobs, result):
    for folder in ("extension/llm/custom_ops", "kernels/quantized"):
        torch.ops.load_library(next((WHEEL / folder).glob("*_aot_lib.*")))
    portable_lib._unsafe_reset_threadpool(1)
    turn_weights_cache_on()
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    found = []
    for file, tokenizer, prompt, steps in jobs:
        module, counts = portable_lib._load_for_executorch(file), []
        logits = [
            module.forward((torch.tensor([tokens]), start + torch.arange(len(tokens))))[0][0, 0]
            for start, tokens in steps
        ]
        TextLLMRunner(file, tokenizer).generate(
            prompt,
            GenerationConfig(echo=False, max_new_tokens=4, temperature=0.0),
            None,
            lambda stats, counts=counts: counts.append(stats.num_prompt_tokens),
        )
        found.append([torch.stack(logits).tolist(), *counts])
    Path(result).write_text(json.dumps([str(WHEEL), found]))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2])
