"""4-bit checkpoints, checked by loading the saved folder with stock transformers."""

import gc
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from edgeproof.checkpoint.files import read_json, write_json
from edgeproof.checkpoint.tokenizer import as_ids
from edgeproof.checkpoint.widen import widen_on_use
from edgeproof.checks.divergence import kl_between
from edgeproof.checks.example import answered_example
from edgeproof.checks.original import TransformersRunner
from edgeproof.checks.probes import passage
from edgeproof.errors import InputError, RunnerError
from edgeproof.formats.awq import packing
from edgeproof.formats.awq.half import check_fp16_range
from edgeproof.formats.awq.traits import quant_method
from edgeproof.formats.interface import Export, Subject, graph_network, tokenizer_beside
from edgeproof.quantize.graph_inventory import inventory_of
from edgeproof.records.evidence import Evidence, Measurement, confirm

PROMPT_TOKENS = 40
NEW_TOKENS = 8
GEMM_OUTPUTS = 32
"""On a CPU with AVX-512, gptqmodel refuses a layer whose outputs are not a multiple of this."""


def accept(export: Export) -> None:
    for node in export.graph.linears[:-1]:
        if node.transposed:
            raise InputError(
                f"transformers loads only linear layers quantised, and {node.name} is a Conv1D. "
                "Use an ExecuTorch, ONNX or GGUF recipe."
            )
    if export.recipe.format != "awq-gemm":
        return
    for matrix in inventory_of(export.graph).blocks:
        if matrix.rows % GEMM_OUTPUTS:
            raise InputError(
                f"awq-gemm takes layers whose outputs are a multiple of {GEMM_OUTPUTS}, and "
                f"{matrix.name} has {matrix.rows}. Use the awq recipe."
            )


network = graph_network


def write(export: Export, folder: Path) -> list[str]:
    model = export.model
    gemm = export.recipe.format == "awq-gemm"
    pack = packing.gemm if gemm else packing.compressed_tensors
    tensors: dict[str, Tensor] = {}
    layouts = {}
    for name, _ in model.named_parameters():  # A tied table is listed once.
        layer, _, kind = name.rpartition(".")
        matrix = export.weights.matrix(layer) if kind == "weight" else None
        if matrix:
            tensors |= {f"{layer}.{key}": tensor for key, tensor in pack(matrix).items()}
            layouts[layer] = (matrix.bits, matrix.group)
        else:
            tensors[name] = export.weights.tensor(name).bfloat16().contiguous()
    stored = model.state_dict()
    tensors |= {name: buffer for name, buffer in model.named_buffers() if name in stored}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})

    describe = packing.gemm_config if gemm else packing.compressed_tensors_config
    linears = [name for name, each in model.named_modules() if isinstance(each, nn.Linear)]
    changes = {
        "quantization_config": describe(layouts, [name for name in linears if name not in layouts]),
        "tie_word_embeddings": export.graph.tied,
        "dtype": "bfloat16",
        "torch_dtype": "bfloat16",
    }
    write_json(folder / "config.json", read_json(folder / "config.json") | changes)
    return []


def _from_pretrained(folder: Path, **options: Any) -> PreTrainedModel:
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            folder,
            trust_remote_code=False,
            use_safetensors=True,
            output_loading_info=True,
            **options,
        )
    except Exception as error:  # Each quantiser raises its own kinds.
        raise RunnerError(f"transformers cannot load it: {error}") from None
    keys = [*report["missing_keys"], *report["unexpected_keys"]]
    if keys:
        raise RunnerError(f"transformers finds {min(keys)} missing or unexpected")
    return model.eval()


load_tokenizer = tokenizer_beside


def load(file: Path, context: int) -> TransformersRunner:
    """Computing in fp32, which every CPU does quickly. `check_runtime` tries the defaults."""
    # compressed-tensors unpacks every matrix into the type given, where other loaders keep 4 bits.
    dtype = "auto" if quant_method(file.parent) == "compressed-tensors" else torch.float32
    model = _from_pretrained(file.parent, dtype=dtype, attn_implementation="eager")
    runner = TransformersRunner(model, context, as_ids(model.generation_config.eos_token_id))
    runner.feed([0])  # It unpacks on the first call, and needs the modules unchanged until then.
    runner.reset()
    widen_on_use(model)
    return runner


@torch.no_grad()
def check_runtime(subject: Subject) -> Evidence:
    prompt = subject.tokenizer.opening(passage("essay"))[:PROMPT_TOKENS]
    model = _from_pretrained(subject.file.parent)
    tokens = torch.tensor([prompt])
    logits = model(tokens).logits[0, :-1].float()
    clock: list[float] = []

    def tick(tokens: Tensor, scores: Tensor) -> Tensor:
        clock.append(time.perf_counter())
        return scores

    written = _generate(model, tokens, NEW_TOKENS, tick, min_new_tokens=NEW_TOKENS)
    logits = torch.cat([logits, *written.logits])
    ignored = [stop for stop in subject.tokenizer.stop_ids if not _stops_at(model, stop)]
    del model
    gc.collect()  # A model's modules refer to themselves, and two copies may not fit.
    fed = written.sequences[0, :-1].tolist()
    runner = load(subject.file, subject.context)
    checked = runner.feed(fed, keep=len(fed))
    example = answered_example(runner, subject.tokenizer)
    gemm = quant_method(subject.file.parent) == "awq"
    in_fp16 = [check_fp16_range(runner, [prompt, example.ids + example.answer_ids])] if gemm else []
    names = ", ".join(subject.tokenizer.decode([stop], special=True) for stop in ignored)
    return Evidence(
        measurements=(
            Measurement(
                gate="runtime",
                name="KL from fp32 to transformers' default loading and generate()",
                value=kl_between(checked, logits),
                limit="max_runtime_kl",
            ),
            confirm("runtime", "generate() stops", not ignored, f"it runs on after {names}"),
            *in_fp16,
        ),
        example=example,
        metrics={"decode_tok_s": (len(clock) - 1) / max(clock[-1] - clock[0], 1e-6)},
    )


def _stops_at(model: PreTrainedModel, stop: int) -> bool:
    def force(tokens: Tensor, scores: Tensor) -> Tensor:
        return torch.full_like(scores, -torch.inf).index_fill(1, torch.tensor(stop), 0)

    return len(_generate(model, torch.tensor([[0]]), 2, force).logits) == 1


def _generate(model: PreTrainedModel, tokens: Tensor, most: int, steer: Any, **options: Any) -> Any:
    """Greedily, and otherwise with the folder's own generation config."""
    try:
        return model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            do_sample=False,
            num_beams=1,
            max_new_tokens=most,
            logits_processor=[steer],
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        )
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        raise RunnerError(f"transformers cannot generate with it: {error}") from None
