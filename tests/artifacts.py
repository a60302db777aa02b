"""Artifact folders with a real manifest and card around random model bytes."""

import json
import random

from edgeproof.config.pipeline import Pipeline
from edgeproof.config.recipe import Recipe
from edgeproof.formats.executorch.traits import CONSTANTS_CHECK
from edgeproof.outcome import Outcome, Publication
from edgeproof.publish.card import write_card
from edgeproof.records.base import sha256
from edgeproof.records.evidence import Sample
from edgeproof.records.manifest import (
    MANIFEST,
    Attempt,
    Check,
    File,
    Layer,
    Manifest,
    Quantization,
    Source,
)
from edgeproof.workspace import Usage, files_in

MODEL_FILES = {
    "xnnpack-8da8w": "model.pte",
    "xnnpack-8da4w": "model.pte",
    "xnnpack-fp32": "model.pte",
    "litertlm-fp32": "model.litertlm",
    "litertlm-q8": "model.litertlm",
    "litertlm-q4": "model.litertlm",
    "pt2": "model.pt2",
    "onnx-fp32": "onnx/model.onnx",
    "onnx-q8": "onnx/model_quantized.onnx",
    "onnx-q4": "onnx/model_q4.onnx",
    "onnx-q4f16": "onnx/model_q4f16.onnx",
    "gguf-q8": "tiny-Q8_0.gguf",
    "gguf-q4": "tiny-Q4_0.gguf",
    "awq": "model.safetensors",
    "awq-gemm": "model.safetensors",
}


def manifest(recipe="xnnpack-8da8w", name="tiny", weights=0, kl=0.02, passed=True, **changes):
    recipe = Recipe.model_validate(recipe)
    noise = random.Random(weights)
    status = "passed" if passed else "failed"
    quantization = Quantization(
        bits_per_weight=recipe.bits + 0.5,
        layers=(Layer(name="layers.0.mlp", bits=recipe.bits, group_size=32, method="gptq"),),
        sizes_mb={"blocks": 106.2, "embedding": 28.3, "rest": 1.4},
        calibration="the model's own samples",
        held_out_kl=kl,
    )
    fields = {
        "name": name,
        "source": Source(
            name=f"acme/{name}",
            revision=f"{weights:040x}",
            digests={"model.safetensors": f"{weights:064x}"},
            model_type="gemma3_text",
            license="apache-2.0",
        ),
        "recipe": recipe.model_dump(mode="json"),
        "context": 2048,
        "window": 512,
        "versions": {"edgeproof": "0.1.0", "executorch": "1.6.0"},
        "gates": {"max_kl": 0.05, "waive": ["browser"]},
        "status": status,
        "reason": None if passed else f"parity: mean KL is {kl}, over 0.05, from position 512.",
        "checks": (
            Check(gate="parity", name="mean KL", status=status, value=kl, limit=0.05),
            Check(gate="parity", name="top-1", status="passed", value=0.93, limit=0.88),
            Check(gate="long-context", name="late KL", status="passed", value=0.01, limit=0.05),
            Check(gate="generation", name="stop tokens", status="passed"),
            Check(gate="runtime", name="stock runner", status="passed"),
            Check(gate="runtime", name=CONSTANTS_CHECK, status="passed"),
            Check(gate="generation", name="stop", status="not applicable", detail="no template"),
            Check(gate="runtime", name="browser: wasm", status="not run", detail="no Chromium"),
        ),
        "metrics": {
            "kl": kl,
            "kl_error": 0.001,
            "kl_p99": None,
            "top1": 0.93,
            "perplexity_ratio": 1.012,
            "size_mb": 17.0 * recipe.bits,
            "prefill_tok_s": 719.0,
            "decode_tok_s": 57.0,
            "first_bad_position": None if passed else 512,
        },
        "kl_by_position": tuple(
            (at, (kl if passed or at >= 512 else 0.02) * noise.uniform(0.5, 1.5))
            for at in range(0, 2048, 32)
        ),
        "samples": (
            Sample(prompt="What is love?", original="Love is patient.", artifact="Love is kind."),
        ),
        "quantization": quantization if recipe.bits < 32 else None,
        "files": {},
    }
    return Manifest(**fields | changes)


def artifact(folder, recipe="xnnpack-8da8w", weights=0, build=0, size=4096, **changes):
    """`weights` picks the source checkpoint, and `build` one of several conversions of it."""
    model = folder / MODEL_FILES[recipe]
    model.parent.mkdir(parents=True, exist_ok=True)
    noise = random.Random(f"{recipe} {weights} {build}")
    model.write_bytes(noise.randbytes(size))
    config = {"model_type": "gemma3_text"}
    if model.suffix == ".onnx":
        model.with_suffix(".onnx_data").write_bytes(noise.randbytes(size))
        config["transformers.js_config"] = {"use_external_data_format": {model.name: 1}}
    if model.suffix == ".gguf":
        (folder / "Modelfile").write_text(f"FROM ./{model.name}\n")
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_text(json.dumps({"file": name}))
    (folder / "LICENSE").write_text("The source's licence.\n")
    described = manifest(recipe, weights=weights, **changes)
    size_mb = sum(path.stat().st_size for path in model.parent.glob(f"{model.name}*")) / 1e6
    described = described.but(metrics=described.metrics | {"size_mb": size_mb})
    write_card(folder, described)
    files = {
        name: File(sha256=sha256(path), size=path.stat().st_size)
        for name, path in files_in(folder).items()
    }
    described.but(files=files).write(folder / MANIFEST)
    return folder


def publications(*places):
    return tuple(Publication(location=p, files=p, state="published", release="1") for p in places)


def outcome(folder, published=(), **changes):
    described = Manifest.read(folder / MANIFEST)
    pipeline = Pipeline(models=described.source.name, recipes=described.recipe["name"])
    job = pipeline.jobs()[0].but(name=described.name)
    usage = {"export": Usage(seconds=12.5, peak_mb=900)}
    changes["publications"] = publications(*published)
    return Outcome(job=job, folder=folder, manifest=described, usage=usage).but(**changes)


def contents(folder):
    return {name: path.read_bytes() for name, path in files_in(folder).items()}


def holds(files, folder):
    """Whether published files include all of an artifact's, byte for byte."""
    return contents(folder).items() <= files.items()


ATTEMPTS = (
    Attempt(
        remedy=None,
        changes={},
        status="failed",
        reason="parity: top-1 is 0.829 against a limit of 0.88.",
        metrics={"kl": 0.071, "top1": 0.829, "size_mb": 136.0},
    ),
    Attempt(
        remedy="rotation",
        changes={"methods": ["rotate"]},
        status="error",
        reason="No room.",
        metrics={},
    ),
    Attempt(
        remedy="a wider head",
        changes={"head_bits": 16},
        status="passed",
        reason=None,
        metrics={"kl": 0.02, "top1": 0.93, "size_mb": 172.5},
        final=True,
    ),
)


def point(size, score, kl, passed=True, model="tiny", **changes):
    """A sweep's outcome, with no folder."""
    (job,) = Pipeline(models=f"acme/{model}", recipes="xnnpack-8da4w").jobs()
    described = manifest("xnnpack-8da4w", model, kl=kl, passed=passed)
    metrics = {
        "download_mb": size,
        "size_mb": size - 0.5,
        "decode_tok_s": 9000 / size,
        "kl_error": kl / 10,
        "task_score": score,
        "task_score_original": 0.78,
        "task_drop_error": 0.01,
        "task_rows": 300,
    }
    return Outcome(
        job=job.but(recipe=job.recipe.but(name=f"xnnpack-8da4w-{size:g}mb")),
        manifest=described.but(metrics=described.metrics | metrics),
        chosen=False,
    ).but(**changes)
