"""What the files hold, and what they compute in onnxruntime."""

import json
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import onnx
import onnxruntime as ort
import pytest
import torch
from transformers import AutoTokenizer

from edgeproof.checkpoint.files import read_json, write_json
from edgeproof.checkpoint.sidecars import write_sidecars
from edgeproof.checkpoint.source import resolve
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.divergence import kl_between
from edgeproof.checks.verdict import judge
from edgeproof.config.gates import BUDGETS
from edgeproof.config.pipeline import Model
from edgeproof.config.recipe import Recipe
from edgeproof.errors import InputError, RunnerError
from edgeproof.formats import FORMATS
from edgeproof.formats.interface import Export, Subject
from edgeproof.formats.onnx import format as fmt
from edgeproof.formats.onnx.checking import batches, buffers
from edgeproof.formats.onnx.checking.buffers import check_buffers
from edgeproof.formats.onnx.checking.headroom import check_headroom
from edgeproof.formats.onnx.folder import merge_config
from edgeproof.formats.onnx.running.external import messages
from edgeproof.formats.onnx.running.runner import OnnxRunner, session_options
from edgeproof.formats.onnx.writing import attention, data, decoder, matrix, wasm
from edgeproof.graph.evaluate import Evaluator
from edgeproof.graph.nodes import Graph
from edgeproof.graph.trace import trace
from edgeproof.quantize.goal import Goal
from edgeproof.quantize.head import mend_head, sample_tokens
from edgeproof.quantize.rounding import round_activations, round_to
from edgeproof.quantize.size import SizeModel
from edgeproof.quantize.store import EMBEDDING, Weights
from edgeproof.stages.machine import Machine
from edgeproof.stages.verify import verify_artifact
from edgeproof.workspace import Workspace
from tests import models
from tests.jobs import largest_kl, random_tokens

pytestmark = pytest.mark.in_process
TOOLS = Path(__file__).parents[2] / ".tools"
CONTEXT = 128


def exported(root, model, dtype="q4", context=CONTEXT, mend=False, **settings):
    """A folder, and the graph with its weights. Quantised models mix 4 and 8 bits."""
    recipe, folder = Recipe.model_validate({"base": f"onnx-{dtype}", **settings}), root / "web"
    model.requires_grad_(False)
    if not folder.exists():
        source = resolve(str(models.save(model, root / "source")), Workspace.open())
        write_sidecars(source, model, folder)
    graph, weights = trace("tiny", model, context), Weights(model.get_parameter, root)
    weights.clear()
    if recipe.bits < 32:
        scheme = FORMATS["onnx"].scheme(recipe, "direct")
        for node in graph.linears:
            layout = scheme.blocks[-1 if node is graph.head or "down" in node.name else 0]
            if min(weights.tensor(node.weight).shape) >= 16:
                weights.put_matrix(node.name, round_to(weights.tensor(node.weight), layout))
        for node in graph.tables[1:]:
            weights.put_matrix(
                node.name, round_to(weights.tensor(node.weight), scheme.other_tables[0])
            )
        if not graph.tied:
            table = weights.tensor(graph.embedding.weight)
            weights.put_matrix(EMBEDDING, round_to(table, scheme.tables[0]))
    export = Export(graph, weights, model, Tokenizer(folder), recipe, context)
    if mend:
        network = fmt.network(export)
        mend_head(network, recipe, Goal.of(recipe), sample_tokens(export.tokenizer, context))
        weights.put_head_columns(network.scheme.head_columns)
    published = read_json(folder / "config.json")
    fmt.write(export, folder)
    merged = merge_config(published, read_json(folder / "config.json"))
    write_json(folder / "config.json", merged)  # As publishing does, for a second dtype.
    return Subject(
        folder / "onnx" / fmt.FILES[dtype], context, export.tokenizer, model, TOOLS
    ), export


class RoundingInputs(Evaluator):
    """As MatMulNBits does: to 8 bits, in the blocks of the matrix."""

    def __init__(self, graph, weight, matrices):
        super().__init__(graph, weight)
        self.matrices = matrices

    def linear(self, node, x):
        if stored := self.matrices.get(node.weight):
            x = round_activations(x, matrix.block_of(stored))
        return super().linear(node, x)


def dequantized_logits(export, tokens, int8_inputs=False):
    graph, weights = export.graph, export.weights
    stored = {node.weight: weights.matrix(node.name) for node in graph.linears + graph.tables[1:]}
    stored.setdefault(graph.embedding.weight, weights.matrix(EMBEDDING))

    def weight(name):
        return stored[name].dequantize() if stored.get(name) else weights.tensor(name)

    evaluator = RoundingInputs(graph, weight, stored if int8_inputs else {})
    return evaluator.run(torch.tensor([tokens]))[0]


def assert_computes_with_its_integers(file, export, tokens, first_step):
    """What rounding the activations costs differs thirtyfold between the tiny families.

    So the file is held to that cost as torch finds it, and must be exact without the rounding.
    """
    exact = dequantized_logits(export, tokens)

    def kl():
        runner = fmt.load(file, 0)
        first = runner.feed(tokens[:first_step], first_step)
        return kl_between(exact, torch.cat([first, runner.feed(tokens[first_step:])]))

    def keep_activations(graph):
        for attribute in messages(graph, onnx.AttributeProto):
            if attribute.name == "accuracy_level":
                attribute.i = 0

    as_shipped = kl()
    rewrite(file, keep_activations)
    unrounded = kl()
    of_rounding = kl_between(exact, dequantized_logits(export, tokens, int8_inputs=True))
    assert as_shipped < 1.5 * of_rounding
    assert unrounded < (5e-5 if export.recipe.half else 1e-6)


def rewrite(file, change):
    model = onnx.load(file, load_external_data=False)
    change(model.graph)
    file.write_bytes(model.SerializeToString())


def folded(file, head_size=None):
    """A runner, and the operators that are left once its session has loaded."""
    options = session_options()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(file.with_name("folded.onnx"))
    if head_size:
        options.add_free_dimension_override_by_name(wasm.DIMENSION, head_size)
    runner = OnnxRunner(file, 0, ort.InferenceSession(file, options))
    graph = onnx.load(options.optimized_model_filepath, load_external_data=False).graph
    return runner, Counter(node.op_type for node in graph.node)


def shrink_buffers(monkeypatch, values=128 * CONTEXT):
    """So that tiny models need chunks of queries, and those wider than 128 a cut MLP."""
    for module in (attention, decoder):
        monkeypatch.setattr(module, "BUFFER_VALUES", values)


def overflowing():
    """Gemma 3 with a residual stream past fp16's range, as the real ones have."""
    model = models.tiny_model("gemma3")
    model.model.layers[0].post_feedforward_layernorm.weight.data += 50_000
    return model


@pytest.mark.parametrize(("family", "dtype"), [("llama", "q8"), ("qwen2", "q4f16")])
def test_outliers_in_the_heads_input_go_around_its_integers(tmp_path, family, dtype):
    """As in GPT-2, one huge number adds the same to every logit, and takes its block's range."""
    model, tokens = models.tiny_model(family), random_tokens(40)

    def kl_and_size(**settings):
        file = exported(tmp_path, model, dtype, mend=True, **settings)[0].file
        size = FORMATS["onnx"].model_bytes(file.parents[1])
        return largest_kl(fmt.load(file, 0), model, tokens, [1, 9]), size

    model.lm_head.weight.data[:, 5] = 2**-6
    usual_kl, usual_size = kl_and_size()
    model.model.norm.weight.data[5] = 1000
    kl, size = kl_and_size()
    assert kl < 1.5 * usual_kl
    assert 8 * 2 * models.VOCABULARY < size - usual_size < 8 * 5 * models.VOCABULARY
    if dtype == "q4f16":
        limited_kl, limited_size = kl_and_size(max_size=0.01)
        assert limited_kl > 1.5 * kl
        assert limited_size < usual_size + 8 * 2 * models.VOCABULARY


@pytest.mark.parametrize("family", [*models.FAMILIES, "granite"])
def test_fp32_matches_transformers_in_any_steps_and_in_a_padded_batch(tmp_path, family):
    model, tokens = models.tiny_model(family), random_tokens(70)
    runner = fmt.load(exported(tmp_path, model, "fp32")[0].file, 0)
    assert runner.context == CONTEXT
    draw = random.Random(family)
    splits = ([draw.choice([1, 1, 2, 3, draw.randint(4, 70)]) for _ in range(9)] for _ in range(4))
    for steps in ([20, 1, 1, 7], [1], [70], *splits):  # Each one starts with a reset.
        assert largest_kl(runner, model, tokens, steps) < 1e-8, steps
    expected = model(torch.tensor([tokens[:30]])).logits[0, -batches.KEEP - batches.DECODED :]
    for pads in (1, 21, draw.randint(2, 30)):
        actual = batches.logits_of(runner, batches.padded(tokens[:30], pads))
        torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("dtype", ["q8", "q4", "q4f16"])
@pytest.mark.parametrize("family", models.FAMILIES)
def test_quantised_files_compute_with_the_quantisers_integers(tmp_path, family, dtype):
    subject, export = exported(tmp_path, models.tiny_model(family), dtype)
    assert_computes_with_its_integers(subject.file, export, random_tokens(40), 39)


@pytest.mark.parametrize(
    ("dtype", "settings"), [("q8", {}), ("q4", {}), ("q4", {"group_size": 96})]
)
def test_wasms_branches_are_the_same_product(tmp_path, monkeypatch, dtype, settings):
    monkeypatch.setattr(wasm, "lacks_fused_multiply", lambda b: b.op("Less", 0, 1))
    model = models.tiny_model("qwen2", hidden_size=96, intermediate_size=192, head_dim=48)
    model.model.layers[0].mlp.up_proj.weight.data[:96] = 0  # Whole blocks of activations are zero.
    subject, export = exported(tmp_path, model, dtype, **settings)
    runner, used = folded(subject.file, 48 + 1)
    assert (used["MatMulNBits"], used["BitShift"], used["If"]) == (0, 0, 2 * 4 + 1)
    tokens = random_tokens(30)
    expected = dequantized_logits(export, tokens)
    assert kl_between(expected[:20], runner.feed(tokens[:20], 20)) < 1e-6  # In floats.
    in_integers = torch.cat([runner.feed(tokens[20:29], 9), runner.feed(tokens[29:])])
    assert kl_between(expected[20:], in_integers) < 0.002


def test_natively_only_packed_weights_are_left_and_a_tied_table_is_stored_once(tmp_path):
    subject, _ = exported(tmp_path, models.tiny_model("gemma3"))
    stored = onnx.load(subject.file, load_external_data=False).graph.initializer
    tables = [each for each in stored if each.dims[:1] == [models.VOCABULARY]]
    assert [each.data_type for each in tables] == [onnx.TensorProto.UINT8, onnx.TensorProto.FLOAT16]
    _, used = folded(subject.file)
    assert (used["MatMulNBits"], used["GroupQueryAttention"]) == (2 * 4 + 1, 2)
    assert used["If"] == used["MatMul"] == 0


@pytest.mark.parametrize("dtype", ["fp32", "q4"])
@pytest.mark.parametrize("family", ["gemma4", "llama"])
def test_large_matrices_are_split_over_data_files(tmp_path, monkeypatch, family, dtype):
    model, tokens = models.tiny_model(family), [*random_tokens(40), 0, 79, 80, 383]
    whole = fmt.load(exported(tmp_path / "whole", model, dtype)[0].file, 0).feed(tokens, 44)
    monkeypatch.setattr(matrix, "PIECE_WEIGHTS", 5000)
    monkeypatch.setattr(data, "MAX_BYTES", 25_000)
    file = exported(tmp_path / "split", model, dtype)[0].file
    sizes = [path.stat().st_size for path in file.parent.glob("*_data*")]
    settings = json.loads((file.parents[1] / "config.json").read_text())["transformers.js_config"]
    assert settings["use_external_data_format"] == {file.name: len(sizes)}
    assert len(sizes) > 2
    assert max(sizes) <= 25_000
    runner = fmt.load(file, 0)
    assert kl_between(whole, runner.feed(tokens, 44)) < 1e-5
    with pytest.raises(RunnerError, match="rejected 1 tokens at position 44"):
        runner.feed([models.VOCABULARY])


@pytest.mark.parametrize("shape", [(262_144, 5376), (256_000, 64), (21_504, 5376), (16, 73_728)])
def test_no_piece_of_a_real_matrix_is_over_the_limit_in_fp32(shape):
    rows = [len(range(shape[0])[span]) for span in matrix.spans(*shape)]
    assert sum(rows) == shape[0]
    assert 4 * max(rows) * shape[1] <= data.MAX_BYTES


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma3", {}),
        ("gemma2", {}),
        ("gemma4", {}),
        ("phi3", {"hidden_size": 64, "head_dim": 16, "rope_parameters": {"rope_theta": 1e4}}),
        ("llama", {"mlp_bias": True}),
    ],
)
def test_chunks_and_a_cut_mlp_match_transformers_within_the_buffer(
    tmp_path, monkeypatch, family, changes
):
    shrink_buffers(monkeypatch)
    monkeypatch.setattr(matrix, "PIECE_WEIGHTS", 5000)
    model = models.tiny_model(family, intermediate_size=320, **changes)
    file, tokens = exported(tmp_path, model, "fp32")[0].file, random_tokens(CONTEXT)
    runner = fmt.load(file, 0)
    assert largest_kl(runner, model, tokens, [3, 70, 1, 50]) < 1e-8
    expected = model(torch.tensor([tokens[:70]])).logits[0, -batches.KEEP - batches.DECODED :]
    actual = batches.logits_of(runner, batches.padded(tokens[:70], 21))
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)
    assert check_buffers(file, tokens)[0].value * 2**20 == 4 * decoder.BUFFER_VALUES


@pytest.mark.parametrize("dtype", ["q8", "q4", "q4f16"])
def test_quantised_files_in_chunks_keep_their_integers_and_predicted_size(
    tmp_path, monkeypatch, dtype
):
    shrink_buffers(monkeypatch)
    monkeypatch.setattr(matrix, "PIECE_WEIGHTS", 20_000)
    model = models.tiny_model("llama", intermediate_size=256, num_hidden_layers=6)
    subject, export = exported(tmp_path, model, dtype)
    assert_computes_with_its_integers(subject.file, export, random_tokens(CONTEXT), CONTEXT - 1)
    sizes = SizeModel(fmt.network(export).inventory, export.scheme)
    choice = {name: each[-1 if "down" in name else 0] for name, each in sizes.layouts.items()}
    size = FORMATS["onnx"].model_bytes(subject.file) / 1e6
    assert size <= sizes.total_mb(choice)


def test_nine_heads_at_2048_tokens_fit_webgpu_only_in_chunks(tmp_path, monkeypatch):
    shape = {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 8}
    model = models.tiny_model("llama", num_hidden_layers=1, **shape)

    def checks():
        file = exported(tmp_path, model, "fp32", 2048)[0].file
        return [judge(each, BUDGETS["fp32"]) for each in check_buffers(file, random_tokens(2048))]

    assert [check.status for check in checks()] == ["passed", "passed"]
    monkeypatch.setattr(attention, "BUFFER_VALUES", 2**40)
    largest, _ = checks()
    assert (largest.status, largest.value) == ("failed", 9 * 2048 * 2048 * 4 / 2**20)
    assert "2048 tokens needs 144 MiB in the scores of" in largest.detail


def test_a_fault_in_the_chunks_alone_fails(tmp_path, monkeypatch):
    shrink_buffers(monkeypatch, 4 * 120**2)
    file = exported(tmp_path, models.tiny_model("llama"), "fp32")[0].file

    def see_the_future(graph):
        for node in messages(graph, onnx.NodeProto):
            if node.op_type == "Less":
                node.input[1] = node.input[0]

    rewrite(file, see_the_future)
    _, agreement = check_buffers(file, random_tokens(CONTEXT))
    assert judge(agreement, BUDGETS["4bit"]).status == "failed"


@pytest.mark.parametrize(
    ("family", "layers"),
    [
        ("gemma4", ["key_values.0", "key_values.1"]),
        ("lfm2", ["conv.0", "key_values.1", "conv.2"]),
        ("qwen3_5", ["conv.0", "recurrent.0", "key_values.1", "conv.2", "recurrent.2"]),
    ],
)
def test_state_has_transformers_js_names_and_python_still_reads_the_tokenizer(
    tmp_path, family, layers
):
    subject, _ = exported(tmp_path, models.tiny_model(family), "fp32")
    names = (".".join(name.split(".")[:2]) for name in fmt.load(subject.file, 0).past)
    assert list(dict.fromkeys(names)) == [f"past_{layer}" for layer in layers]
    tokenizer = AutoTokenizer.from_pretrained(subject.file.parents[1])
    assert tokenizer.encode("Café 42") == subject.tokenizer.plain("Café 42")


def test_layers_that_share_a_cache_compute_only_the_wanted_tokens(tmp_path):
    file = exported(tmp_path, models.tiny_model("gemma4"), "fp32")[0].file
    events = buffers._profile(file, random_tokens(40))
    tokens = {
        event["name"].split("/")[0]: event["args"]["output_type_shape"][0]["float"][1]
        for event in events
        if "q_proj/MatMul" in event["name"]
    }
    assert list(tokens.values()) == [40, 40, batches.KEEP, batches.KEEP]


def test_a_model_without_attention_is_refused():
    graph = trace("tiny", models.tiny_model("lfm2"), CONTEXT)
    nodes = tuple(node for node in graph.nodes if node not in graph.attentions)
    with pytest.raises(InputError, match="has no attention"):
        fmt.accept(Export(Graph(nodes=nodes, rotations=()), None, None, None, None, CONTEXT))


def test_zero_keeps_every_positions_logits(tmp_path):
    runner = fmt.load(exported(tmp_path, models.tiny_model("cohere2"), "fp32")[0].file, 0)
    tokens = torch.tensor([random_tokens(9)]).numpy()
    every, last = (runner.run(["logits"], tokens, tokens * 0 + 1, keep)[0] for keep in (0, 2))
    assert every.shape == (1, 9, models.VOCABULARY)
    torch.testing.assert_close(every[:, -2:], last)


def test_fp16_is_kept_away_from_what_would_overflow(tmp_path):
    subject, export = exported(tmp_path, overflowing(), "q4f16")
    tokens, runner = random_tokens(40), fmt.load(subject.file, 0)
    assert check_headroom(subject.file, [tokens]).value >= 4
    assert runner.inputs["past_key_values.0.key"].type == "tensor(float16)"
    assert kl_between(dequantized_logits(export, tokens), runner.feed(tokens, 40)) < 0.004


def test_an_fp16_graph_without_headroom_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(fmt, "half_nodes", lambda export: set(export.graph.by_name))
    subject, _ = exported(tmp_path, overflowing(), "q4f16")
    found = check_headroom(subject.file, [random_tokens(40)])
    assert (found.limit, found.value) == ("min_fp16_headroom", 0)
    assert "post_feedforward_layernorm" in found.detail


def test_headroom_is_measured_after_an_attention_that_may_take_chunks(tmp_path, monkeypatch):
    shrink_buffers(monkeypatch)
    monkeypatch.setattr(fmt, "half_nodes", lambda export: set(export.graph.by_name))
    model = models.tiny_model("gemma3")
    model.model.layers[0].self_attn.o_proj.weight.data *= 5000
    found = check_headroom(exported(tmp_path, model, "q4f16")[0].file, [random_tokens(40)])
    assert found.value < 4
    assert "o_proj" in found.detail


def test_dtypes_share_a_config():
    def config(dtype, counts):
        return {"transformers.js_config": {"dtype": dtype, "use_external_data_format": counts}}

    first, second = config("q4", {"model_q4.onnx": 2}), config("fp32", {"model.onnx": 5})
    assert merge_config(first, second) == config("q4", {"model_q4.onnx": 2, "model.onnx": 5})
    assert merge_config({}, second) == second
    assert merge_config(config("q8", True), second) == config("q8", {"model": 1, "model.onnx": 5})


def test_another_tools_file_may_lie_beside_its_config_and_return_every_logit(tmp_path):
    model = models.tiny_model("llama")
    file = exported(tmp_path, model, "fp32")[0].file

    def without_keep(graph):
        graph.input.remove(next(x for x in graph.input if x.name == "num_logits_to_keep"))
        graph.initializer.append(
            onnx.numpy_helper.from_array(torch.tensor(0).numpy(), "num_logits_to_keep")
        )

    rewrite(file, without_keep)
    for path in file.parent.iterdir():
        path.rename(file.parents[1] / path.name)
    runner = OnnxRunner(file.parents[1] / file.name, CONTEXT)
    assert runner.stop_ids == [models.EOS, models.END_OF_TURN]
    assert largest_kl(runner, model, random_tokens(20), [9, 1]) < 1e-8


def test_files_that_cannot_run_are_refused(tmp_path):
    file = exported(tmp_path, models.tiny_model("llama"), "fp32")[0].file
    file.with_suffix(".onnx_data").write_bytes(b"cut short")
    with pytest.raises(RunnerError, match=r"cannot load model\.onnx"):
        fmt.load(file, CONTEXT)


def test_weight_files_are_found_wherever_the_graph_names_them_and_without_torch(tmp_path):
    def stored(location):
        tensor = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
        tensor.external_data.add(key="location", value=location)
        return tensor

    def graph(node, location):
        return onnx.helper.make_graph([node], "graph", [], [], [stored(location)])

    constant = onnx.helper.make_node("Constant", [], [], value=stored("./parts/constant"))
    branch = onnx.helper.make_node("If", [], [], then_branch=graph(constant, "branch"))
    model, file = onnx.helper.make_model(graph(branch, "weights.bin")), tmp_path / "web/[m].onnx"
    model.graph.sparse_initializer.add(values=stored("sparse"))
    model.graph.initializer.extend(map(stored, ["lost", "../outside", str(tmp_path / "outside")]))
    read = ["[m].onnx", "[m].onnx_data", "branch", "parts/constant", "sparse", "weights.bin"]
    (tmp_path / "web/parts").mkdir(parents=True)
    for name in [*read, "[m].onnx.bak", "../outside"]:
        (file.parent / name).touch()
    file.write_bytes(model.SerializeToString())
    assert FORMATS["onnx"].weight_files(file) == [file.parent / name for name in read]
    script = (
        "import sys, pathlib; from edgeproof.formats import FORMATS;"
        "FORMATS['onnx'].weight_files(pathlib.Path(sys.argv[1])); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, file], check=True)


@pytest.mark.in_children
def test_zeroed_weights_under_any_name_end_a_cached_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEPROOF_NODE", "none")
    file = exported(tmp_path, models.tiny_model("llama"), "fp32")[0].file
    onnx.save(onnx.load(file), file, save_as_external_data=True, location="weights.bin")
    file.with_suffix(".onnx_data").unlink()
    weights = file.with_name("weights.bin")

    def verify():
        machine = Machine(Workspace.open())
        return verify_artifact(
            file, Model(model=str(tmp_path / "source")), "fp32", CONTEXT, machine
        )

    verify()
    kept, size = verify(), weights.stat().st_size
    assert (kept.cached, kept.manifest.reason) == (True, None)
    assert kept.manifest.metrics["size_mb"] == pytest.approx((size + file.stat().st_size) / 1e6)
    weights.write_bytes(bytes(size))
    assert verify().manifest.status == "failed"
    file.write_bytes(file.read_bytes()[:1000])
    assert "cannot load model.onnx" in verify().manifest.reason
