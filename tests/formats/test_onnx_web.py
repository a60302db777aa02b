"""The runtime gate and the chat page, in real Node and Chromium."""

import json
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from http.client import HTTPConnection
from urllib.parse import urlsplit

import onnx
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from edgeproof.checkpoint.tokenizer import user
from edgeproof.checks.decoding import greedy
from edgeproof.checks.verdict import judge
from edgeproof.config.gates import BUDGETS
from edgeproof.errors import EdgeproofError
from edgeproof.formats.onnx import data, javascript, matrix, runtime, widen
from edgeproof.formats.onnx import format as fmt
from edgeproof.formats.onnx.server import serving
from tests import models
from tests.formats.test_onnx import TOOLS, exported, rewrite

DTYPES = {"gemma2": "fp32", "gemma": "q4f16", "mistral": "q8", "qwen3": "fp32"}


def verdicts(evidence, budget="4bit"):
    return {each.name: judge(each, BUDGETS[budget]) for each in evidence.measurements}


def failed(evidence, budget="4bit"):
    return {name for name, check in verdicts(evidence, budget).items() if check.status == "failed"}


def trial_of(subject):
    return runtime.prepare(fmt.load(subject.file, 0), subject.tokenizer, 40)


def edit(subject, name, **changes):
    path = subject.file.parents[1] / name
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def subject(tmp_path):
    return exported(tmp_path, models.tiny_model("gemma3"), "fp32")[0]


@pytest.mark.parametrize("family", models.FAMILIES)
def test_every_family_passes_in_node_and_chromium(tmp_path, monkeypatch, family):
    monkeypatch.setattr(matrix, "PIECE_WEIGHTS", 10_000)
    monkeypatch.setattr(data, "MAX_BYTES", 50_000)
    dtype = DTYPES.get(family, "q4")
    evidence = fmt.check_runtime(exported(tmp_path, models.tiny_model(family), dtype)[0])
    checks = verdicts(evidence, "fp32" if dtype == "fp32" else "8bit")
    headroom = checks.pop("fp16 headroom")
    assert headroom.status == ("passed" if dtype == "q4f16" else "not applicable")
    assert [check for check in checks.values() if check.status != "passed"] == []
    assert len(checks) == 1 + 2 * 7
    assert "CPU provider" in checks["node: loads and runs"].detail
    assert "default WASM build" in checks["browser: loads and runs"].detail
    assert evidence.metrics["wasm_decode_tok_s"] > 0


@pytest.mark.parametrize(("family", "widened"), [("gemma3", False), ("gemma2", True)])
def test_software_webgpu_agrees_with_onnxruntime(tmp_path, monkeypatch, family, widened):
    if not widened:
        monkeypatch.setattr(widen, "MAX_WEIGHTS", 0)
    subject, _ = exported(tmp_path, models.tiny_model(family))
    trial = trial_of(subject)
    logits_only = javascript.Request(batches=trial.request.batches[:1])
    trial = runtime.Trial(logits_only, {}, {"logits": trial.logits["logits"]})
    checks = verdicts(runtime.check_provider(subject, "webgpu", trial))
    assert checks["browser: logits KL"].value < 0.001


def test_two_dtypes_load_from_one_folder(tmp_path):
    model = models.tiny_model("llama")
    for subject in [exported(tmp_path, model, dtype)[0] for dtype in ("q8", "q4")]:
        evidence = runtime.check_provider(subject, "cpu", trial_of(subject))
        assert verdicts(evidence)["node: logits KL"].value < 1e-4


def test_a_missing_bos_a_second_one_and_a_missing_stop_token_fail(subject):
    edit(
        subject,
        "tokenizer_config.json",
        add_bos_token=False,
        chat_template="<bos>" + models.TEMPLATE,
    )
    edit(subject, "generation_config.json", eos_token_id=models.EOS)
    evidence = runtime.check_provider(subject, "cpu", trial_of(subject))
    assert failed(evidence) == {"node: plain prompt ids", "node: chat prompt ids", "node: stops"}
    assert "add_bos_token" in verdicts(evidence)["node: plain prompt ids"].detail
    assert f"[{models.END_OF_TURN}]" in verdicts(evidence)["node: stops"].detail


def test_logits_and_answers_that_change_from_run_to_run_fail(subject):
    def add_noise(graph):
        value = graph.node.pop().input[0]
        graph.node.append(onnx.helper.make_node("RandomNormalLike", [value], ["noise"], scale=3.0))
        graph.node.append(onnx.helper.make_node("Add", [value, "noise"], ["logits"]))

    trial = trial_of(subject)
    rewrite(subject.file, add_noise)
    assert failed(runtime.check_provider(subject, "cpu", trial)) == {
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


def test_without_node_neither_check_is_run(subject, monkeypatch, tmp_path):
    monkeypatch.setenv("EDGEPROOF_NODE", "none")
    checks = verdicts(fmt.check_runtime(replace(subject, tools=tmp_path / "tools")))
    assert javascript.missing_runtimes() == {"node", "browser"}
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
        "import sys; from pathlib import Path; from edgeproof.formats.onnx.javascript import *;"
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


def test_the_chat_page_streams_the_models_answer_as_text(subject, tmp_path):
    folder = shutil.copytree(subject.file.parents[1], tmp_path / "<i>tiny")
    question, tokenizer = "<b>Hello</b>", subject.tokenizer
    start = greedy(
        fmt.load(subject.file, 0), tokenizer.chat([user(question)]), tokenizer.stop_ids, 9
    )
    script = (
        "import sys; from pathlib import Path; from edgeproof.formats.onnx.page import serve_chat;"
        # A shell starts its background jobs with Ctrl-C ignored.
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "serve_chat(*map(Path, sys.argv[1:])); assert 'torch' not in sys.modules"
    )
    command = [sys.executable, "-c", script, folder, folder / "onnx/model.onnx", TOOLS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[1]
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=javascript.find_browser())
                page, requested = browser.new_page(), []
                page.on("request", lambda request: requested.append(request.url))
                page.goto(url)
                expect(page.get_by_role("status")).to_have_text("Ready", timeout=120_000)
                page.get_by_label("Message").fill(question)
                page.keyboard.press("Enter")
                expect(page.get_by_role("status")).to_contain_text("tok/s", timeout=120_000)
                expect(page.locator("#send")).to_be_enabled(timeout=120_000)
                assert page.locator("h1").text_content() == "<i>tiny"
                assert page.locator(".user").text_content() == question
                answer = page.locator(".assistant").text_content()
        finally:
            server.send_signal(signal.SIGINT)
    assert answer.startswith(tokenizer.decode(start).rstrip("\ufffd"))
    assert all(each.startswith((url, f"blob:{url}")) for each in requested)
    assert server.returncode == 0
