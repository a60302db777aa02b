"""Any decoder with a cache, ours or another tool's, in onnxruntime on the CPU."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import torch
from torch import Tensor

from edgeproof.checkpoint.files import read_json
from edgeproof.errors import RunnerError
from edgeproof.formats.onnx.folder import declared_context, folder_of, stop_ids
from edgeproof.formats.onnx.writing.wasm import DIMENSION

CACHE_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
PAST = "past_key_values"
FATAL = 4


def session_options(threads: int | None = None) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads or torch.get_num_threads()
    options.log_severity_level = FATAL  # Errors are raised as well as logged.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def open_session(file: Path, options: Any) -> Any:
    try:
        return ort.InferenceSession(file, options, ["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no base class.
        raise RunnerError(f"onnxruntime cannot load {file.name}: {error}") from None


class OnnxRunner:
    keeps_all = True

    def __init__(self, file: Path, context: int, session: Any = None) -> None:
        self.file = file
        self.session = session or open_session(file, session_options())
        self.inputs = {each.name: each for each in self.session.get_inputs()}
        self.past = [name for name in self.inputs if name.startswith("past_")]
        if "input_ids" not in self.inputs or not any(PAST in name for name in self.past):
            raise RunnerError(
                f"{file.name} is not a decoder with a cache: it needs the inputs input_ids and "
                f"{PAST}.N.key/value. Export it for text generation with past."
            )
        self.context = declared_context(self.session.get_modelmeta().custom_metadata_map) or context
        self.stop_ids = stop_ids(folder_of(file))
        self.reset()

    def reset(self) -> None:
        self.cache: dict[str, Any] = {}
        self.position = 0

    def feed(self, tokens: Sequence[int], keep: int = 1) -> Tensor:
        mask = np.ones((1, self.position + len(tokens)), np.int64)
        return self.step(np.array([tokens], np.int64), mask, keep)[0]

    def step(self, tokens: Any, mask: Any, keep: int) -> Tensor:
        """Append [batch, new] tokens under a [batch, all] mask. Returns [batch, keep, logits]."""
        present = [name.replace(PAST, "present").replace("past", "present") for name in self.past]
        logits, *cache = self.run(["logits", *present], tokens, mask, keep)
        self.cache = dict(zip(self.past, cache, strict=True))
        self.position += tokens.shape[1]
        return torch.from_numpy(logits[:, -keep:]).float()

    def run(self, outputs: list[str], tokens: Any, mask: Any, keep: int) -> list[Any]:
        offered = {
            "input_ids": tokens,
            "attention_mask": mask,
            "position_ids": (mask.cumsum(1) - 1).clip(0)[:, -tokens.shape[1] :],
            "num_logits_to_keep": np.array(keep, np.int64),
            "use_cache_branch": np.array([bool(self.cache)]),
        }
        feeds = {name: value for name, value in offered.items() if name in self.inputs}
        try:
            cache = self.cache or {name: self._empty(name, len(tokens)) for name in self.past}
            return list(self.session.run(outputs, feeds | cache))
        except Exception as error:
            raise RunnerError(
                f"onnxruntime rejected {tokens.shape[1]} tokens at position {self.position} of "
                f"{self.file.name}: {error}",
                self.position,
            ) from None

    def _empty(self, name: str, batch: int) -> Any:
        shape = self.inputs[name].shape
        dtype = CACHE_TYPES[self.inputs[name].type]
        if not name.startswith(PAST):  # The state of a convolution or a recurrence.
            return np.zeros((batch, *shape[1:]), dtype)
        _, heads, _, size = shape
        if size == DIMENSION:
            size = 0
        elif not isinstance(size, int):  # Newer onnxruntime-genai builders leave it symbolic.
            described = read_json(folder_of(self.file) / "genai_config.json")
            size = described["model"]["decoder"]["head_size"]
        return np.zeros((batch, heads, 0, size), dtype)
