"""The engine, on a file in a scratch folder, with what its debugger captures."""

import ctypes
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp
from typing import Any

import litert_lm
import torch
from litert_lm._ffi import _get_lib, get_checked
from safetensors.torch import load
from torch import Tensor

from edgeproof.errors import RunnerError
from edgeproof.formats.litertlm.container import Section, write_container

NO_CACHE = ":nocache"
"""By default the engine writes its packed weights beside the file."""
CAPTURES = "litert_lm_debugger"


@contextmanager
def refusals(what: str, position: int = 0) -> Iterator[None]:
    """Raise a RunnerError, in the engine's own words, if it fails."""
    _get_lib().litert_lm_clear_last_error()
    try:
        yield
    except RuntimeError as error:
        said = _get_lib().litert_lm_get_last_error_message()
        reason = said.decode(errors="replace") if said else str(error)
        first_line = reason.strip().partition("\n")[0]
        raise RunnerError(f"LiteRT-LM cannot {what}: {first_line}", position) from None


def backend(gpu: bool = False) -> Any:
    litert_lm.set_min_log_severity(litert_lm.LogSeverity.SILENT)
    if gpu:
        return litert_lm.Backend.GPU()
    return litert_lm.Backend.CPU(thread_count=torch.get_num_threads())


def open_engine(file: Path, gpu: bool = False, cache_dir: str = NO_CACHE, **settings: Any) -> Any:
    with refusals(f"load {file.name}"):
        return litert_lm.Engine(str(file), backend(gpu), cache_dir=cache_dir, **settings)


def rewind(session: Any, step: int) -> None:
    """The Python package does not wrap this call."""
    if _get_lib().litert_lm_session_rewind_to_step(ctypes.c_void_p(session._ptr), step):
        raise RuntimeError("the session does not rewind")


def rendered_history(conversation: Any) -> str:
    """The messages that it was made with. The Python package does not wrap this call either."""
    name = "litert_lm_conversation_render_preface_to_string"
    text = get_checked(_get_lib(), name, ctypes.c_char_p, ctypes.c_void_p(conversation._ptr))
    return str((text or b"").decode())


class WatchedEngine:
    """An engine whose steps' inputs and outputs can be read. They are files until they are."""

    def __init__(self, name: str, sections: Sequence[Section], **settings: Any) -> None:
        self.folder = Path(mkdtemp(prefix="edgeproof-"))
        weakref.finalize(self, rmtree, self.folder, ignore_errors=True)
        file = self.folder / name
        write_container(file, sections)
        self.engine = open_engine(
            file, cache_dir=str(self.folder), enable_debugger=True, **settings
        )
        for path in filter(Path.is_file, self.folder.iterdir()):
            path.unlink()  # The engine has them open, and a killed process then leaves nothing.

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """A prefill would capture every cache, twice. A file in the folder's place stops that."""
        captures = self.folder / CAPTURES
        rmtree(captures, ignore_errors=True)
        captures.touch()
        try:
            yield
        finally:
            captures.unlink()

    def captured(self, *names: str) -> list[list[Tensor]]:
        """For each name, such as `post_logits`, its tensors by step. All captures are deleted."""
        paths = list(self.folder.glob(f"{CAPTURES}/*/*.safetensors"))
        paths.sort(key=lambda path: (int(path.stem.rpartition("_")[2]), "decode" in path.name))
        found = [
            [load(path.read_bytes())[name] for path in paths if f"_{name}_step_" in path.name]
            for name in names
        ]
        for path in paths:
            path.unlink()
        return found
