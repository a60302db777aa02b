"""ExecuTorch's own tokenizer, as `python -m`, since it aborts on some files."""

import json
import re
import subprocess
import sys
from pathlib import Path

from edgeproof.errors import RunnerError
from edgeproof.process.signals import check_not_killed


def run_native(path: Path, texts: list[str], ids: list[int]) -> tuple[list[list[int]], str]:
    """The ids of each text, and the text of the ids, decoded one by one as the runner does."""
    request = json.dumps([str(path), texts, ids]).encode()
    command = [sys.executable, "-P", "-m", __name__]
    done = subprocess.run(command, input=request, capture_output=True, check=False)
    check_not_killed("ExecuTorch's tokenizer", done.returncode)
    if done.returncode:
        log = done.stderr.decode(errors="replace").strip()
        causes = re.findall(r"(?:Failed to setup|Could not parse) .*", log)
        raise RunnerError(causes[0] if causes else log.rpartition("\n")[2])
    encoded, decoded = json.loads(done.stdout)
    return encoded, decoded


def _serve(path: str, texts: list[str], ids: list[int]) -> None:
    from pytorch_tokenizers import CppHFTokenizer

    native = CppHFTokenizer()
    native.load(path)

    def encode(text: str) -> list[int]:
        try:
            return list(native.encode(text, 0, 0))
        except RuntimeError:  # A character that the vocabulary lacks.
            return []

    json.dump([list(map(encode, texts)), "".join(map(native.decode, ids))], sys.stdout)


if __name__ == "__main__":
    _serve(*json.load(sys.stdin))
