"""LiteRT-LM, Google's runtime for phones' CPUs and GPUs."""

from pathlib import Path

from edgeproof.config.recipe import LitertlmRecipe
from edgeproof.errors import InputError, RunnerError
from edgeproof.formats.interface import Export, graph_network
from edgeproof.formats.litertlm.checking import runtime
from edgeproof.formats.litertlm.checking.prompts import PromptChecks
from edgeproof.formats.litertlm.container import (
    ACTIVATION_TYPE,
    DECODER,
    Section,
    SectionType,
    write_container,
)
from edgeproof.formats.litertlm.running.runner import EngineRunner
from edgeproof.formats.litertlm.running.tokenizer import HeldTokenizer
from edgeproof.formats.litertlm.writing import embedders
from edgeproof.formats.litertlm.writing.decoder import cache_length, decoder
from edgeproof.formats.litertlm.writing.metadata import llm_metadata, tokenizer_section
from edgeproof.formats.litertlm.writing.states import can_go_back, executor_metadata
from edgeproof.formats.ranges import nodes_in_range

MODEL = "model.litertlm"


def accept(export: Export) -> None:
    """The engine is given the tokenizer and the template that the file would have."""
    source = export.tokenizer
    if not source.stop_ids:
        raise InputError(
            "LiteRT-LM needs a stop token, and this model has none. Set eos_token_id in its "
            "generation_config.json."
        )
    metadata = llm_metadata(source, export.context, can_go_back(export.graph))
    try:
        found = PromptChecks(source, metadata, tokenizer_section(source)).run().measurements
        faults = [
            f'"{each.name}" fails: {each.detail}' for each in found if each.status == "failed"
        ]
    except RunnerError as error:
        faults = [str(error)]
    if faults:
        raise InputError(
            f"LiteRT-LM would not give this model the prompts of its training. {faults[0]}. "
            "Use an ExecuTorch or GGUF recipe."
        )


def write(export: Export, folder: Path) -> list[str]:
    graph = export.graph
    metadata = llm_metadata(export.tokenizer, export.context, can_go_back(graph))
    states = executor_metadata(graph, cache_length(export.context))
    precision = {ACTIVATION_TYPE: "fp32"} if _needs_fp32(export) else {}
    model = decoder(graph, export.weights, export.context)
    sections = [
        Section.of(SectionType.LlmMetadataProto, metadata.SerializeToString(deterministic=True)),
        Section.of(SectionType.ExecutorMetadataProto, states),
        tokenizer_section(export.tokenizer),
        Section.of_model(DECODER, model.pieces, precision),
    ]
    if embedders.layer_tables(graph):
        per_layer = embedders.per_layer_embedder(graph, export.weights)
        sections.append(Section.of_model("tf_lite_embedder", embedders.embedder().pieces))
        sections.append(Section.of_model("tf_lite_per_layer_embedder", per_layer.pieces))
    write_container(folder / MODEL, sections)
    return []


def _needs_fp32(export: Export) -> bool:
    """Whether a GPU must be asked for fp32, which takes twice the memory for caches."""
    recipe = export.recipe.of(LitertlmRecipe)
    if recipe.fp32_activations or not recipe.quantized:
        return True
    return len(nodes_in_range(export)) < len(export.graph.nodes)


network = graph_network
load = EngineRunner
load_tokenizer = HeldTokenizer
check_runtime = runtime.check_runtime
