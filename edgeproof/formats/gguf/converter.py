"""llama.cpp's converter, given our tensors in place of a checkpoint's files."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from edgeproof_llama import conversion, gguf
from huggingface_hub import ModelCardData
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from edgeproof.checkpoint.config import LAYER_KEYS
from edgeproof.checkpoint.files import read_json, write_json
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.errors import EdgeproofError, InputError
from edgeproof.formats.gguf.vocabulary import mend, write_for_converter
from edgeproof.formats.sampling import sampling_of

OTHER_RECIPES = "Choose a recipe of another format."
Tensors = Mapping[str, Callable[[], Tensor]]

for talkative in ("hf-to-gguf", gguf.__name__):
    logging.getLogger(talkative).setLevel(logging.ERROR)


class Converter:
    """The hooks that are put over one of its families' classes."""

    source: Tokenizer
    given: Tensors
    gguf_writer: Any
    hparams: dict[str, Any]
    dir_model: Path
    given_as: dict[str, str]
    in_fp32: Collection[str] = ()
    """The matrices whose inputs would overflow fp16, by the names that they were given under."""
    _SHARED_INPUT_MERGES = ()
    """Matrices that read one input stay apart, since their types may differ."""

    def index_local_tensors(self: Any, prefix: str) -> Tensors:
        """Our tensors, less those that the family drops, under the names that it gives them."""
        kept = {name: self.filter_tensors((name, make)) for name, make in self.given.items()}
        self.given_as = {item[0]: name for name, item in kept.items() if item}
        return dict(filter(None, kept.values()))

    def tensor_force_quant(self, name: str, *more: Any) -> Any:
        if self.given_as.get(name) in self.in_fp32:
            return gguf.GGMLQuantizationType.F32
        return super().tensor_force_quant(name, *more)  # type: ignore[misc]

    def get_vocab_base_pre(self, tokenizer: PreTrainedTokenizerBase) -> str:
        try:
            return str(super().get_vocab_base_pre(tokenizer))  # type: ignore[misc]
        except NotImplementedError:
            return "default"

    def set_vocab(self: Any) -> None:
        written = dict(self.gguf_writer.kv_data[0])
        try:
            super().set_vocab()  # type: ignore[misc]
        except (OSError, ValueError, TypeError, LookupError, AssertionError):
            # A family's code expects the kind of tokenizer that its first model had.
            self.gguf_writer.kv_data[0] = written
            if (self.dir_model / "tokenizer.model").exists():
                self._set_vocab_sentencepiece()
            else:
                self._set_vocab_gpt2()
        mend(self.gguf_writer, self.source, self.dir_model.name)

    def set_gguf_parameters(self) -> None:
        super().set_gguf_parameters()  # type: ignore[misc]
        writer = self.gguf_writer
        kinds = self.hparams.get("layer_types") or ()
        base = (self.hparams.get("rope_parameters") or {}).get("rope_theta")
        if base and gguf.Keys.Rope.FREQ_BASE.format(arch=writer.arch) not in writer.kv_data[0]:
            writer.add_rope_freq_base(base)  # Some families' code leaves it at 10,000.
        key = gguf.Keys.Attention.SLIDING_WINDOW_PATTERN.format(arch=writer.arch)
        if "sliding_attention" in kinds and key not in writer.kv_data[0]:
            # Left out, it is taken to be that of the family's first model. Old runtimes read only
            # a period.
            sliding = [kind == "sliding_attention" for kind in kinds]
            period = [*sliding, False].index(False) + 1
            regular = sliding == [(layer + 1) % period != 0 for layer in range(len(kinds))]
            writer.add_sliding_window_pattern(period if regular else sliding)


@contextmanager
def converting(
    source: Tokenizer, name: str, tensors: Tensors, credits: Mapping[str, Any] | None = None
) -> Iterator[Callable[[], Any]]:
    """Yields a function that makes a converter for these tensors. Each writes matrices in fp16."""
    config = read_json(source.path.with_name("config.json"))
    try:
        family = conversion.get_model_class(config["architectures"][0])
    except NotImplementedError:
        raise InputError(
            f"llama.cpp does not know {config['architectures'][0]}. {OTHER_RECIPES}"
        ) from None
    with TemporaryDirectory() as temporary, ExitStack() as stack:
        folder = Path(temporary) / name
        folder.mkdir()
        write_json(folder / "config.json", _spelled_out(config))
        write_json(folder / "generation_config.json", sampling_of(source))
        card = ModelCardData(**credits or {}).to_yaml()
        (folder / "README.md").write_text(f"---\n{card}\n---\n", encoding="utf-8")
        write_for_converter(source, config["vocab_size"], folder)
        arguments = (folder, gguf.LlamaFileType.MOSTLY_F16, folder)
        try:
            stack.enter_context(_reading_as_published(folder))
            if "impl" in family.__annotations__:  # It only chooses among others.
                family = type(family(*arguments).impl)
            members = {"model_arch": family.model_arch, "source": source, "given": tensors}
            # transformers has dropped the layers that draft further tokens.
            members["no_mtp"] = family.supports_mtp_export
            yield partial(
                type(family.__name__, (Converter, family), members), *arguments, eager=True
            )
        except (EdgeproofError, OSError, MemoryError):
            raise
        except Exception as error:  # Each family's code raises its own kinds.
            cause = f"{type(error).__name__}: {error}"
            raise InputError(
                f"llama.cpp's converter cannot take this {config['model_type']} model ({cause}). "
                f"{OTHER_RECIPES}"
            ) from None


@contextmanager
def _reading_as_published(folder: Path) -> Iterator[None]:
    """The converter reads a config through transformers, which drops keys and renames layers."""
    published = read_json(folder / "config.json")
    layers = {key: published[key] for key in LAYER_KEYS if published.get(key)}
    settings = published | conversion.ModelBase.load_hparams(folder, False) | layers
    read = staticmethod(lambda *arguments, **options: deepcopy(settings))
    with patch.object(conversion.ModelBase, "load_hparams", read):
        yield


def _spelled_out(config: dict[str, Any]) -> dict[str, Any]:
    """The config, with keys that the converter reads and transformers no longer saves."""
    rope = config.get("rope_parameters") or {}
    older = {"rotary_pct": rope.get("partial_rotary_factor", 1.0)}
    if "n_positions" in config:
        older["n_ctx"] = config["n_positions"]
    if rope.get("rope_type") == "yarn":
        both = dict.fromkeys(("rope_parameters", "rope_scaling"), {"mscale_all_dim": 0.0} | rope)
        config = config | both
    return older | config
