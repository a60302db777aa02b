"""The stages that take an embedding model, a reranker or a classifier to a format's files."""

from itertools import chain
from pathlib import Path

import torch
from safetensors.torch import save_file

from edgeproof import formats
from edgeproof.checkpoint.device import on_device
from edgeproof.checks.probes import passage
from edgeproof.encoders.calibration import calibration_rows
from edgeproof.encoders.forward import Program
from edgeproof.encoders.network import EncoderNetwork
from edgeproof.encoders.packing import packed
from edgeproof.encoders.sidecars import load_program
from edgeproof.encoders.smoothing import read_gains, smooth, write_gains
from edgeproof.errors import InputError
from edgeproof.formats.encoder_interface import EncoderExport
from edgeproof.quantize.goal import Goal
from edgeproof.quantize.layout import Scheme
from edgeproof.quantize.model import quantize_model
from edgeproof.quantize.size import SizeModel
from edgeproof.stages.records import QUANTIZATION, SIDECARS, StageInput
from edgeproof.stages.steps.calibrate import ROWS, read_calibration

UNQUANTIZED = Scheme(blocks=())
OUR_TEXT = "edgeproof's own text"
MOST_ERROR = 1e-3
"""Of the largest output. Rounding in fp32 stays a hundred times under it."""


def export(given: StageInput, folder: Path) -> None:
    """Refuse a model whose layers do other things than we would write."""
    program = _program(given, folder / SIDECARS)
    network = EncoderNetwork(program, UNQUANTIZED, folder)
    (text,) = program.reader.encode([passage("prose")])
    expected = program.body(torch.tensor([text.ids]))[0]
    actual = network.states(torch.tensor([packed(text)]))
    if not (actual - expected).abs().max() <= MOST_ERROR * expected.abs().max():
        raise InputError(
            f"{given.plan.checkpoint.name}: its config.json asks for something that other "
            f"{program.encoder.config.model_type} models do not, and that edgeproof does not write."
        )


def accept(given: StageInput, folder: Path) -> None:
    exported = _export(given, folder / SIDECARS, folder)
    recipe = exported.recipe
    formats.get_for_encoders(recipe.format).accept(exported)
    if recipe.quantized:
        SizeModel(exported.network.inventory, exported.network.scheme).check(recipe)


def calibrate(given: StageInput, folder: Path) -> None:
    job = given.plan.job
    program = _program(given, folder / SIDECARS)
    mixes = job.recipe.own_samples and job.calibration_file
    files = [job.calibration_file, None] if mixes else [job.calibration_file]
    tokens = (job.recipe.calibration_tokens or 0) // len(files)
    parts = [calibration_rows(program, file, tokens, job.recipe.seed) for file in files]
    in_turn = chain.from_iterable(zip(*parts, strict=True))
    save_file({"rows": torch.stack(list(in_turn))}, folder / ROWS)


def quantize(given: StageInput, folder: Path) -> None:
    job = given.plan.job
    recipe = job.recipe
    network = _export(given, folder / SIDECARS, folder).network
    rows = read_calibration(given)
    with on_device(network.program.encoder, job.device):
        if network.scheme.smoothed:
            smooth(network, network.scheme.blocks[0])
        goal = Goal.of_encoder(given.plan.kind, job.gates)
        record = quantize_model(network, recipe, rows, goal)
    write_gains(network)
    source = record.calibration and record.calibration.replace("the model's own samples", OUR_TEXT)
    record.but(calibration=source).write(folder / QUANTIZATION)


def lower(given: StageInput, folder: Path) -> None:
    integers = given.inputs.get("quantize", given.inputs["export"])
    exported = _export(given, folder, integers)
    exported.network.gains = read_gains(integers)
    formats.get_for_encoders(exported.recipe.format).write(exported, folder)


def _program(given: StageInput, sidecars: Path) -> Program:
    return load_program(given.plan.checkpoint, given.plan.context, sidecars)


def _export(given: StageInput, sidecars: Path, integers: Path) -> EncoderExport:
    """`sidecars` gets the config and the tokenizer, and `integers` is the quantiser's folder."""
    plan = given.plan
    recipe = plan.job.recipe
    program = _program(given, sidecars)
    traits = formats.FORMATS[recipe.format]
    scheme = UNQUANTIZED
    if recipe.quantized:
        scheme = traits.encoder_scheme(recipe, program.encoder.config.model_type)
    if recipe.max_size:
        scheme = scheme.but(side_bytes=traits.room_beside(sidecars))
    return EncoderExport(
        EncoderNetwork(program, scheme, integers), recipe, plan.job.name, plan.credits
    )
