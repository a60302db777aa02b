"""`.pte` files in ExecuTorch's aarch64 libraries, on an emulated core. `install` sets them up."""

import re
import struct
import subprocess
from pathlib import Path

import torch

TOOLS = Path(__file__).parents[2] / ".tools/arm"
KERNELS = TOOLS / "wheels/executorch/extension/llm/custom_ops/libcustom_ops_aot_lib.so"


class Core:
    """One process serves every file, since the torch that the kernels link is slow to load."""

    def __init__(self, cpu, folder):
        self.listing, self.position = folder / "instructions.txt", 0
        command = [
            TOOLS / "conda/bin/qemu-execve-aarch64",
            *("-cpu", cpu, "-d", "in_asm", "-D", self.listing),
            *("-L", TOOLS / "conda/aarch64-conda-linux-gnu/sysroot"),
            *("-E", f"LD_LIBRARY_PATH={TOOLS / 'lib'}"),
            *(TOOLS / "forward", KERNELS),
        ]
        self.process = subprocess.Popen(
            command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def load(self, file):
        self._send(file.resolve())

    def go_back(self, position):
        self.position = position

    def feed(self, tokens):
        self._send(self.position, *tokens)
        self.position += len(tokens)
        header = self.process.stdout.read(8)
        assert header, f"The emulator ended with status {self.process.wait()}."
        (size,) = struct.unpack("<q", header)
        logits = bytearray(self.process.stdout.read(4 * size))
        return torch.frombuffer(logits, dtype=torch.float32)[None]

    def instructions(self):
        """The mnemonics of all the code that it has entered."""
        return set(re.findall(r"^0x\w+: +\w+ +(\w+)", self.listing.read_text(), re.MULTILINE))

    def _send(self, *words):
        self.process.stdin.write(" ".join(map(str, words)).encode() + b"\n")
        self.process.stdin.flush()
