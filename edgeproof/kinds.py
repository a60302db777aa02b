"""The kinds of model that are converted, and all that the pipeline needs to know of each."""

from collections.abc import Mapping
from dataclasses import dataclass

from edgeproof.errors import InputError
from edgeproof.records.encoding import ENCODING, NOUNS
from edgeproof.records.evidence import Gate
from edgeproof.records.manifest import DEFAULT_KIND, Manifest


@dataclass(frozen=True)
class Kind:
    """Its functions are named as `module:function`, since they import torch and planning cannot."""

    name: str
    hub_tag: str
    """The `pipeline_tag` of its card."""
    load: str
    """Gives the original, in fp32."""
    functions: Mapping[str, str]
    """By stage: what makes its probes and calibration inputs, and what measures each gate."""
    gates: tuple[Gate, ...]
    """Those that every file of this kind must pass."""
    files: tuple[str, ...]
    """What every artifact has beside its model."""
    optional_files: tuple[str, ...]
    """Patterns of the files that an artifact cannot go without, if it was made with them."""


TEXT_GENERATION = Kind(
    name=DEFAULT_KIND,
    hub_tag="text-generation",
    load="edgeproof.checkpoint.load:load_model",
    functions={
        "reference": "edgeproof.checks.reference:write_reference",
        "calibrate": "edgeproof.quantize.calibration:calibration_rows",
        "parity": "edgeproof.checks.text_generation:parity",
        "longer-probes": "edgeproof.checks.text_generation:longer_probes",
        "kept-apart": "edgeproof.checks.text_generation:kept_apart",
        "long-context": "edgeproof.checks.text_generation:long_context",
        "generation": "edgeproof.checks.text_generation:generation",
    },
    gates=("parity", "long-context", "generation", "runtime"),
    files=("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
    optional_files=("chat_template.jinja", "additional_chat_templates/*", "model*.index.json"),
)

ENCODERS = tuple(
    Kind(
        name=name,
        hub_tag=name,
        load="edgeproof.checkpoint.encoder:load_encoder",
        functions={},
        gates=("parity", "long-context", "runtime"),
        files=("config.json", ENCODING, "tokenizer.json", "tokenizer_config.json"),
        optional_files=("tokenizer.model",),
    )
    for name in NOUNS
)
"""Their stages have functions of their own, which the table of stages names."""

KINDS = {kind.name: kind for kind in (TEXT_GENERATION, *ENCODERS)}


def kind_of(manifest: Manifest) -> Kind:
    if manifest.kind not in KINDS:
        raise InputError(f"{manifest.name} is a {manifest.kind} model. Upgrade edgeproof for it.")
    return KINDS[manifest.kind]
