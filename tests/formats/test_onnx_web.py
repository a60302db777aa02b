"""The runtime gate, in real Node and Chromium."""

import json
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import onnx
import psutil
import pytest
import torch

from edgeproof.checks.divergence import kl_between
from edgeproof.checks.verdict import judge
from edgeproof.config.gates import BUDGETS
from edgeproof.errors import EdgeproofError, RunnerError
from edgeproof.formats.onnx import format as fmt
from edgeproof.formats.onnx.checking import batches, runtime
from edgeproof.formats.onnx.running import javascript
from edgeproof.formats.onnx.running.external import messages
from edgeproof.formats.onnx.running.programs import find_node, missing_runtimes
from edgeproof.formats.onnx.running.server import serving
from edgeproof.formats.onnx.writing import attention, data, matrix, model_type
from tests import models
from tests.formats.test_onnx import TOOLS, exported, rewrite, shrink_buffers
from tests.jobs import random_tokens

DTYPES = {
    "gemma2": "fp32",
    "gemma4": "q4",
    "gemma3n": "q4f16",
    "cohere2": "q4",
    "lfm2": "q8",
    "qwen3_5": "fp32",
    "phi3": "q4",
    "ministral3": "fp32",
    "gpt2": "fp32",
}
"""Between them, these families have every kind of node."""
PROMPTS = "node: makes the prompts of training"


def verdicts(evidence, budget="4bit"):
    return {each.name: judge(each, BUDGETS[budget]) for each in evidence.measurements}


def failed(evidence, budget="4bit"):
    return {name for name, check in verdicts(evidence, budget).items() if check.status == "failed"}


def expectation_of(subject):
    return runtime.prepare(fmt.load(subject.file, 0), subject.tokenizer, 40)


def edit(subject, name, **changes):
    path = subject.file.parents[1] / name
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def subject(tmp_path):
    return exported(tmp_path, models.tiny_model("gemma3"), "fp32")[0]


@pytest.mark.parametrize("family", DTYPES)
def test_every_kind_of_layer_passes_in_node_and_chromium(tmp_path, monkeypatch, family):
    monkeypatch.setattr(matrix, "PIECE_WEIGHTS", 10_000)
    monkeypatch.setattr(data, "MAX_BYTES", 50_000)
    if family.startswith("gemma"):
        shrink_buffers(monkeypatch, 2048)
    dtype = DTYPES[family]
    evidence = fmt.check_runtime(exported(tmp_path, models.tiny_model(family), dtype)[0])
    checks = verdicts(evidence, "fp32" if dtype == "fp32" else "8bit")
    headroom = checks.pop("fp16 headroom")
    assert headroom.status == ("passed" if dtype == "q4f16" else "not applicable")
    assert [check for check in checks.values() if check.status != "passed"] == []
    assert len(checks) == 3 + 2 * 7
    assert "CPU provider" in checks["node: loads and runs"].detail
    assert "default WASM build" in checks["browser: loads and runs"].detail
    assert evidence.metrics["wasm_decode_tok_s"] > 0


def on_webgpu(subject, *steps):
    """The report, and its KL from onnxruntime's CPU kernels."""
    rows = [[random_tokens(count, seed)] for seed, count in enumerate(steps)]
    batch = javascript.Batch(steps=rows, padding=[3], keep=8)
    report = javascript.run(subject.file, "webgpu", javascript.Request(batches=(batch,)), TOOLS)
    expected = batches.logits_of(fmt.load(subject.file, 0), batch)
    return report, kl_between(expected, runtime.floats(report.logits[0]).view_as(expected))


def test_webgpus_int8_kernels_agree_with_onnxruntime_within_the_buffer(tmp_path, monkeypatch):
    shrink_buffers(monkeypatch)
    monkeypatch.setattr(matrix, "PIECE_WEIGHTS", 128 * 128)
    shape = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
    subject, _ = exported(tmp_path, models.tiny_model(initializer_range=0.1, **shape))
    report, kl = on_webgpu(subject, 36, 70, 1)  # The second step is taken in chunks.
    assert kl < 0.001
    assert report.largest_buffer <= 4 * 128 * 128
    int8 = [shader for shader in report.shaders if "dot4I8Packed" in shader]
    # For 4-bit and 8-bit weights, and for a prompt's tiles and a single token.
    kinds = {("AlignWithZeroPoint" in shader, "tile_B" in shader) for shader in int8}
    assert len(kinds) == 4


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5"])
def test_webgpu_agrees_on_capped_attention_and_on_states(tmp_path, family):
    _, kl = on_webgpu(exported(tmp_path, models.tiny_model(family), "fp32")[0], 36, 1)
    assert kl < 1e-5


def test_the_browser_takes_wasms_branch(tmp_path):
    subject, _ = exported(tmp_path, models.tiny_model("llama"))
    expected = expectation_of(subject)

    def spoil_the_other(graph):
        for branch in messages(graph, onnx.GraphProto):
            if [node.op_type for node in branch.node] == ["MatMulNBits"]:
                branch.node.append(onnx.helper.make_node("Neg", branch.node[0].output, ["wrong"]))
                branch.output[0].name = branch.node[1].output[0] = f"{branch.name}/wrong"

    rewrite(subject.file, spoil_the_other)
    assert kl_between(expected.logits["logits"], expectation_of(subject).logits["logits"]) > 0.5
    assert not failed(runtime.check_provider(subject, "wasm", expected))


def test_transformers_js_loads_each_type_that_is_kept():
    library = javascript.install(TOOLS) / "node_modules/@huggingface/transformers/src"
    script = Path(__file__).with_name("model_types.mjs")
    command = [find_node(), script, library, *sorted(model_type.LOADED)]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == ""


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5"])
def test_a_state_that_takes_in_padding_fails(tmp_path, monkeypatch, family):
    monkeypatch.setenv("EDGEPROOF_NODE", "none")
    monkeypatch.setattr(attention.Sequence, "real", torch.tensor(1.0))
    subject, _ = exported(tmp_path, models.tiny_model(family, pad_token_id=None), "fp32")
    assert failed(fmt.check_runtime(subject), "fp32") == {"left-padded row KL"}


def test_webgpu_has_only_its_default_limits(subject):
    def grow(graph):
        value = graph.node.pop().input[0]
        for name, values in {"rows": [2**18, 1, 1], "axes": [0]}.items():
            graph.initializer.append(onnx.numpy_helper.from_array(np.array(values), name))
        graph.node.append(onnx.helper.make_node("Expand", [value, "rows"], ["large"]))
        graph.node.append(onnx.helper.make_node("ReduceMax", ["large", "axes"], ["logits"]))

    rewrite(subject.file, grow)
    with pytest.raises(RunnerError, match=r"exceeds the max buffer size limit \(268435456\)"):
        on_webgpu(subject, 1)


def test_two_dtypes_load_from_one_folder(tmp_path):
    model = models.tiny_model("llama")
    for subject in [exported(tmp_path, model, dtype)[0] for dtype in ("q8", "q4")]:
        evidence = runtime.check_provider(subject, "cpu", expectation_of(subject))
        assert verdicts(evidence)["node: logits KL"].value < 1e-4


def test_a_missing_bos_a_second_one_and_a_missing_stop_token_fail(subject):
    edit(
        subject,
        "tokenizer_config.json",
        add_bos_token=False,
        chat_template="<bos>" + models.TEMPLATE,
    )
    edit(subject, "generation_config.json", eos_token_id=models.EOS)
    evidence = runtime.check_provider(subject, "cpu", expectation_of(subject))
    assert failed(evidence) == {PROMPTS, "node: stops"}
    details = {name: check.detail for name, check in verdicts(evidence).items()}
    assert details[PROMPTS].startswith("with plain text, it gives ['C', ")
    assert "for ['<bos>', 'C', " in details[PROMPTS]
    assert "add_bos_token" in details[PROMPTS]
    assert f"['<end_of_turn>']. Add [{models.END_OF_TURN}]" in details["node: stops"]


@pytest.mark.parametrize(
    ("before", "fault"),
    [
        ("<bos>", "with a question in a pipeline, it gives ['<bos>', '<start_of_turn>', "),
        ("{{ 'x' if messages | length > 2 }}", "with several turns, it gives ['x', "),
    ],
)
def test_a_chat_that_transformers_js_renders_otherwise_fails(subject, before, fault):
    edit(subject, "tokenizer_config.json", chat_template=before + models.TEMPLATE)
    evidence = runtime.check_provider(subject, "cpu", expectation_of(subject))
    assert failed(evidence) == {PROMPTS}
    assert verdicts(evidence)[PROMPTS].detail.startswith(fault)


def test_text_that_transformers_js_splits_otherwise_fails(subject):
    edit(subject, "tokenizer.json", normalizer={"type": "Lowercase"})
    evidence = runtime.check_provider(subject, "cpu", expectation_of(subject))
    assert "node: its tokenizer gives the source's ids" in failed(evidence)


def test_tools_that_transformers_js_writes_otherwise_fail(tmp_path):
    subject, _ = exported(tmp_path, models.tiny_model("llama"), "fp32")
    subject.tokenizer.template = models.TOOL_TEMPLATE
    expected = expectation_of(subject)
    assert failed(runtime.check_provider(subject, "cpu", expected)) == {PROMPTS}
    edit(subject, "tokenizer_config.json", chat_template=models.TOOL_TEMPLATE)
    assert not failed(runtime.check_provider(subject, "cpu", expected))


def test_logits_and_answers_that_change_from_run_to_run_fail(subject):
    def add_noise(graph):
        value = graph.node.pop().input[0]
        graph.node.append(onnx.helper.make_node("RandomNormalLike", [value], ["noise"], scale=3.0))
        graph.node.append(onnx.helper.make_node("Add", [value, "noise"], ["logits"]))

    expected = expectation_of(subject)
    rewrite(subject.file, add_noise)
    assert failed(runtime.check_provider(subject, "cpu", expected)) == {
        "node: logits KL",
        "node: left-padded row KL",
        "node: same answer three times",
    }


def test_a_graph_that_attends_to_padding_fails(subject, monkeypatch):
    def drop_bias(graph):
        for node in graph.node:
            if node.op_type == "GroupQueryAttention":
                node.input[10] = ""

    rewrite(subject.file, drop_bias)
    monkeypatch.setenv("EDGEPROOF_BROWSER", "none")
    evidence = fmt.check_runtime(subject)
    assert failed(evidence, "fp32") == {"left-padded row KL", "node: left-padded row KL"}
    assert verdicts(evidence)["browser: loads and runs"].status == "not run"


def test_a_folder_that_only_the_browser_cannot_load_fails(subject):
    edit(subject, "config.json", **{"transformers.js_config": {}})
    evidence = fmt.check_runtime(subject)
    assert failed(evidence) == {"browser: loads and runs"}
    assert "model.onnx_data" in verdicts(evidence)["browser: loads and runs"].detail


def test_a_folder_that_node_cannot_load_fails_without_naming_its_path(subject):
    expected = expectation_of(subject)
    subject.file.with_suffix(".onnx_data").unlink()
    check = verdicts(runtime.check_provider(subject, "cpu", expected))["node: loads and runs"]
    assert check.status == "failed"
    assert "model.onnx_data" in check.detail
    assert str(subject.file.parents[1]) not in check.detail


def test_a_graph_that_takes_no_batch_fails(subject, monkeypatch):
    def one_row(graph):
        graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1

    rewrite(subject.file, one_row)
    monkeypatch.setenv("EDGEPROOF_NODE", "none")
    assert failed(fmt.check_runtime(subject)) == {"left-padded row"}


@pytest.mark.parametrize(
    ("variable", "script", "message"),
    [
        ("BROWSER", "exit 127", "The browser could not finish.*EDGEPROOF_BROWSER"),
        ("NODE", "echo no memory; exit 9", "status 9. no memory"),
        ("NODE", "kill -SEGV $$", "Node could not finish"),
    ],
)
def test_a_program_that_gives_only_its_version_is_not_the_files_fault(
    subject, tmp_path, monkeypatch, variable, script, message
):
    program = tmp_path / "program"
    program.write_text(f'#!/bin/sh\n[ "$1" = --version ] && exec echo 22.1\n{script}')
    program.chmod(0o755)
    monkeypatch.setenv(f"EDGEPROOF_{variable}", str(program))
    with pytest.raises(EdgeproofError, match=message) as raised:
        runtime.check_provider(
            subject, "cpu" if variable == "NODE" else "wasm", expectation_of(subject)
        )
    assert raised.type is EdgeproofError


def test_a_time_out_is_not_the_files_fault(subject, monkeypatch):
    monkeypatch.setattr(javascript, "RUN_SECONDS", 0)
    with pytest.raises(EdgeproofError, match="it took over 0 s") as raised:
        runtime.check_provider(subject, "cpu", expectation_of(subject))
    assert raised.type is EdgeproofError


@pytest.mark.parametrize(
    ("provider", "sent", "kind", "message"),
    [
        ("cpu", signal.SIGKILL, EdgeproofError, r"Node was killed \(SIGKILL\)"),
        ("cpu", signal.SIGABRT, RunnerError, "Node exited with status -6"),
        ("wasm", signal.SIGKILL, EdgeproofError, "The browser could not finish"),
    ],
)
def test_only_a_native_crash_while_running_is_the_files_fault(
    subject, tmp_path, monkeypatch, provider, sent, kind, message
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    endless, us = javascript.Request(questions=("a",) * 10**5), psutil.Process()
    others = set(us.children())
    with ThreadPoolExecutor() as pool:
        running = pool.submit(javascript.run, subject.file, provider, endless, TOOLS)
        victims = []
        while not victims and not running.done():
            time.sleep(0.1)
            nodes = list(set(us.children()) - others)
            if provider == "wasm":
                victims = [each for node in nodes for each in node.children()]
            elif any(tmp_path.glob("edgeproof-*/report.json")):
                victims = nodes
        victims[0].send_signal(sent)
    with pytest.raises(kind, match=message) as raised:
        running.result()
    assert raised.type is kind


def test_without_node_neither_check_is_run(subject, monkeypatch, tmp_path):
    monkeypatch.setenv("EDGEPROOF_NODE", "none")
    checks = verdicts(fmt.check_runtime(replace(subject, tools=tmp_path / "tools")))
    assert missing_runtimes() == {"node", "browser"}
    statuses = [check.status for name, check in checks.items() if ": " in name]
    assert statuses == ["not run", "not run"]
    assert not (tmp_path / "tools").exists()


def test_a_failed_install_says_what_to_do_and_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("npm_config_offline", "true")
    monkeypatch.setenv("npm_config_cache", str(tmp_path / "empty"))
    with pytest.raises(EdgeproofError, match=r"npm could not install.*EDGEPROOF_NODE=none"):
        javascript.install(tmp_path)
    assert not list(tmp_path.glob("*/installed"))


def test_node_and_the_browser_end_with_a_killed_caller(subject):
    script = (
        "import sys; from pathlib import Path;"
        "from edgeproof.formats.onnx.running.javascript import *;"
        "request = Request(questions=('a',) * 10**5);"
        "run(Path(sys.argv[1]), 'wasm', request, Path(sys.argv[2]))"
    )
    with psutil.Popen([sys.executable, "-c", script, subject.file, TOOLS]) as caller:
        while len(children := caller.children(recursive=True)) < 4:
            assert caller.poll() is None
            time.sleep(0.1)
        caller.kill()
    _, alive = psutil.wait_procs(children, timeout=20)
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []


def test_the_server_gives_out_only_the_model(subject):
    folder = subject.file.parents[1]
    (folder / "notes.txt").write_text("private")
    with serving(folder, javascript.install(TOOLS)) as url:

        def status(path, **headers):
            connection = HTTPConnection(urlsplit(url).netloc)
            connection.request("GET", path, headers=headers)
            with connection.getresponse() as response:
                return response.status

        assert status("/model/config.json") == 200
        assert status("/model/notes.txt") == status("/model/../source/config.json") == 404
        assert status("/model/config.json", Host="elsewhere.invalid") == 403
