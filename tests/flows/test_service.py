"""`edgeproof up` and `edgeproof deploy`, with their real servers."""

import json
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright
from prefect.settings import temporary_settings

from edgeproof.config.pipeline import Pipeline
from edgeproof.config.recipe import built_in
from edgeproof.errors import InputError
from edgeproof.formats.onnx.running.programs import find_browser
from edgeproof.outcome import Advice
from edgeproof.records.manifest import read_manifest
from edgeproof.service import embedded
from edgeproof.service.deploy import deploy, deployments
from edgeproof.service.up import up
from edgeproof.tasks import show
from edgeproof.workspace import Workspace
from tests.artifacts import point
from tests.flows.watch import Family, eventually, mlflow_runs, stages_among

EDGEPROOF = [sys.executable, "-m", "edgeproof"]
# A sixth field is the second.
PIPELINE = """
name: nightly
models: ./model
recipes: xnnpack-fp32
context: 128
gates: {min_top1: 0.995}
targets: ./target
schedule: "* * * * * */5"
"""
ENDED = {"COMPLETED", "FAILED", "CRASHED", "CANCELLED"}


@dataclass
class Service:
    folder: Path
    family: Family
    process: subprocess.Popen
    prefect: str
    mlflow: str

    def api(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.prefect}/api/{path}", data, headers)
        with urllib.request.urlopen(request, timeout=120) as response:
            return json.loads(response.read() or "null")

    def deployment(self, name):
        return self.api(f"deployments/name/{name}")["id"]

    def schedules(self, name):
        found = self.api(f"deployments/name/edgeproof-pipeline/{name}")["schedules"]
        return [each["schedule"]["cron"] for each in found if each["active"]]

    def start(self, name, **parameters):
        path = f"deployments/{self.deployment(name)}/create_flow_run"
        return self.api(path, {"parameters": parameters})["id"]

    def ending(self, run_id):
        eventually(lambda: self.api(f"flow_runs/{run_id}")["state_type"] in ENDED, step=1)
        return self.api(f"flow_runs/{run_id}")["state"]

    def runs(self, name, *states):
        filters = {
            "deployments": {"id": {"any_": [self.deployment(name)]}},
            "flow_runs": {"state": {"type": {"any_": states}}},
        }
        return self.api("flow_runs/filter", filters | {"sort": "START_TIME_ASC"})

    def tasks(self, run_id):
        """Their states by name, once the last has been recorded."""

        def states():
            tasks = self.api("task_runs/filter", {"flow_runs": {"id": {"any_": [run_id]}}})
            return {task["name"]: task["state_name"] for task in tasks}

        eventually(lambda: states().get("show the results") == "Completed")
        return states()

    def steps(self, run_id):
        return {name.split(" · ")[0] for name in self.tasks(run_id)}

    def table(self, run_id):
        of_run = {"flow_run_id": {"any_": [run_id]}, "key": {"any_": ["edgeproof-results"]}}
        (table,) = self.api("artifacts/filter", {"artifacts": of_run})
        return table

    def log(self, run_id):
        """Once its process has ended."""
        eventually(lambda: all(run_id not in flow_run_of(each) for each in self.family.alive()))
        lines = self.api("logs/filter", {"logs": {"flow_run_id": {"any_": [run_id]}}})
        return "\n".join(line["message"] for line in lines)


def flow_run_of(process):
    with suppress(psutil.Error):
        return process.environ().get("PREFECT__FLOW_RUN_ID", "")
    return ""


@pytest.fixture(scope="module")
def service(run, tiny, home, tmp_path_factory):
    run("earlier", models=tiny("gemma3"))
    server = embedded._servers[Workspace(home)]
    with temporary_settings({"api.url": f"{server.url}/api"}):
        _, scheduled = deployments(Pipeline(name="former", models="a/b", schedule="0 3 * * *"))
        scheduled.apply()
    folder = tmp_path_factory.mktemp("service")
    shutil.copytree(tiny("gemma3"), folder / "model")
    (folder / "pipeline.yaml").write_text(PIPELINE)
    with Family(EDGEPROOF_HOME=home, PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS=5) as family:
        command = [
            *EDGEPROOF,
            "up",
            folder / "pipeline.yaml",
            "--prefect-port=0",
            "--mlflow-port=0",
        ]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen(command, env=family.environment, **output)
        urls = re.findall(r"http://\S+", "".join(process.stdout.readline() for _ in range(3)))
        assert len(urls) == 2, process.stderr.read()
        yield Service(folder, family, process, *urls)
    process.communicate()


@pytest.fixture(scope="module")
def firings(service, tiny):
    """The first two scheduled runs, one after the weights change, and what each published."""
    name = "edgeproof-pipeline/nightly"

    def published():
        return read_manifest(service.folder / "target/model/xnnpack-fp32").source

    def converted():
        return [
            run for run in service.runs(name, "COMPLETED") if "lower" in service.steps(run["id"])
        ]

    try:
        eventually(lambda: len(service.runs(name, "COMPLETED")) >= 2, step=1)
        first, second, *_ = service.runs(name, "COMPLETED")
        before = published()
        weights = shutil.copy(tiny("gemma3", seed=1) / "model.safetensors", service.folder)
        os.replace(weights, service.folder / "model/model.safetensors")
        third = eventually(converted, step=2)[0]
    finally:
        service.api(f"deployments/{service.deployment(name)}/pause_deployment", {})
    eventually(lambda: not service.runs(name, "PENDING", "RUNNING"), step=1)
    return [first, second, third], before, published()


@pytest.fixture
def quiet(service, firings):
    """The service with its schedule paused."""
    return service


def test_a_schedule_publishes_and_converts_only_what_changed(service, firings):
    runs, before, after = firings
    first, second, third = (service.steps(run["id"]) for run in runs)
    assert all(run["auto_scheduled"] for run in runs)
    assert "publish" in first
    assert not second & {"download", "export", "lower", "parity"}
    assert third >= {"download", "export", "lower", "parity", "publish"}
    assert before.digests["model.safetensors"] != after.digests["model.safetensors"]


def test_a_renamed_pipeline_leaves_no_schedule_behind(quiet):
    assert quiet.schedules("former") == []
    assert not quiet.runs("edgeproof-pipeline/former", "SCHEDULED")
    assert quiet.schedules("nightly") == ["* * * * * */5"]


def test_deploying_a_renamed_file_removes_its_old_schedule_and_no_other(quiet, tmp_path, capsys):
    quiet.api("work_pools/", {"name": "idle", "type": "process"})
    yearly = "0 3 1 1 *"
    with temporary_settings({"api.url": f"{quiet.prefect}/api"}):
        for name, model, file in (
            ("old", "a/b", "one.yaml"),
            ("beside", "a/b", "two.yaml"),
            ("unrelated", "c/d", "one.yaml"),
            ("new", "a/b", "one.yaml"),
        ):
            deploy(Pipeline(name=name, models=model, schedule=yearly), "idle", tmp_path / file)
    assert quiet.schedules("old") == []
    assert all(quiet.schedules(name) == [yearly] for name in ("beside", "unrelated", "new"))
    assert "Removed the schedule of old" in capsys.readouterr().out


def test_firings_that_overlap_are_dropped(quiet):
    done = quiet.runs("edgeproof-pipeline/nightly", "COMPLETED")
    assert all(a["end_time"] <= b["start_time"] for a, b in pairwise(done))
    assert quiet.runs("edgeproof-pipeline/nightly", "CANCELLED")


def test_earlier_runs_are_visible_and_everything_listens_on_loopback(quiet):
    assert quiet.api("flow_runs/filter", {"flow_runs": {"name": {"any_": ["earlier"]}}})
    addresses = set()
    for process in quiet.family.alive():
        with suppress(psutil.NoSuchProcess):
            addresses |= {c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"}
    assert addresses == {"127.0.0.1"}


def widest_results():
    path = "/home/someone/checkpoints/" + "a_long_name_" * 9
    failed = point(65, 0.77, 0.000123, passed=False, model="a_long_name_" * 5, chosen=None)
    advice = Advice(text="Allow a larger file.", command=f"edgeproof convert {path} --max-size 70")
    outcomes = [failed.but(advice=advice), failed.but(error=f"Cannot read {path}.", cached=True)]
    return show.page([show.Row(each, "http://127.0.0.1/") for each in outcomes])


def test_a_run_from_the_form_has_its_report_in_mlflow(quiet, tiny, tmp_path):
    chromium = find_browser()
    assert chromium, "Install Chromium to run this test."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        context = browser.new_context(viewport={"width": 1280, "height": 1100})
        context.set_default_timeout(180_000)
        context.route(re.compile(r"^https?://(?!127\.0\.0\.1)"), lambda route: route.abort())
        page = context.new_page()
        deployment = quiet.deployment("edgeproof-convert/nightly")
        page.goto(f"{quiet.prefect}/v2/deployments/deployment/{deployment}/run")
        form = page.get_by_role("tabpanel", name="Form")
        form.get_by_text("A Hub id, with an optional @revision").wait_for()
        form.get_by_text(built_in()["onnx-q4"]["description"]).wait_for()
        form.get_by_role("textbox", name=re.compile(r"^to\b")).fill(f"{tmp_path}/out\n")
        form.get_by_role("textbox", name="model").fill(str(tiny("gemma3")))
        form.get_by_role("textbox", name=re.compile(r"^gates\b")).fill("max_kl=2e-5")
        form.get_by_role("button", name="Select recipes").click()
        page.get_by_role("option", name="xnnpack-fp32").click()
        page.keyboard.press("Escape")
        form.get_by_role("button", name="Remove xnnpack-8da8w tag").click()
        form.get_by_role("tab", name="int").first.click()
        form.get_by_role("spinbutton").first.fill("128")
        page.get_by_role("textbox", name="Run Name").fill("from-the-form")
        page.get_by_role("button", name="Submit").click()

        named = {"flow_runs": {"name": {"any_": ["from-the-form"]}}}
        (run,) = eventually(lambda: quiet.api("flow_runs/filter", named), 180, step=1)
        assert (run["parameters"]["recipes"], run["parameters"]["context"]) == (
            ["xnnpack-fp32"],
            128,
        )
        assert quiet.ending(run["id"])["type"] == "COMPLETED"
        manifest = read_manifest(tmp_path / "out/tiny-gemma3/xnnpack-fp32")
        assert manifest.status == "passed"
        assert (manifest.gates["min_top1"], manifest.gates["max_kl"]) == (0.995, 2e-5)
        page.goto(f"{quiet.prefect}/v2/artifacts/artifact/{quiet.table(run['id'])['id']}")
        job = page.get_by_role("link", name="tiny-gemma3 · xnnpack-fp32", exact=True)
        job.click(trial=True)  # Nothing lies over it.
        link = job.get_attribute("href")

        wide = {"type": "markdown", "data": widest_results(), "flow_run_id": run["id"]}
        page.goto(f"{quiet.prefect}/v2/artifacts/artifact/{quiet.api('artifacts/', wide)['id']}")
        panel = page.get_by_role("link", name="from-the-form").last.bounding_box()
        results = page.get_by_role("table").locator("..")
        edge = "page => page.getBoundingClientRect().left + page.scrollWidth"
        assert results.evaluate(edge) < panel["x"]

        page.goto(quiet.mlflow)
        page.get_by_role("link", name="tiny-gemma3 × xnnpack-fp32").wait_for()
        assert link.startswith(quiet.mlflow.partition("#")[0])
        page.goto(link)
        report = page.frame_locator("iframe").locator("body")
        expect(report).to_contain_text(re.compile("passed", re.IGNORECASE), timeout=180_000)
        expect(report).to_contain_text("tiny-gemma3")


def test_submitting_waits_for_another_writer(quiet, home):
    path = f"deployments/{quiet.deployment('edgeproof-convert/nightly')}/create_flow_run"
    never = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2999-01-01T00:00:00Z"}}
    writer = sqlite3.connect(home / "prefect/prefect.db", timeout=60)
    with ThreadPoolExecutor() as pool, closing(writer):
        writer.execute("begin immediate")
        submitted = pool.submit(quiet.api, path, {"parameters": {"model": "m"}, "state": never})
        assert not wait([submitted], timeout=2).done
    assert submitted.result()["parameters"]["model"] == "m"


def test_a_refusal_is_its_reason_and_no_traceback(quiet, tmp_path):
    run_id = quiet.start("edgeproof-convert/nightly", model=str(tmp_path))
    state, log = quiet.ending(run_id), quiet.log(run_id)
    assert (state["type"], state["name"]) == ("FAILED", "Refused")
    assert str(tmp_path) in state["message"]
    assert str(tmp_path) in log
    assert not re.search("Traceback|unexpected", log)


def test_a_failed_gate_is_its_reason_and_its_finished_tasks_stay_so(quiet, tiny):
    keys = {"models": str(tiny("gemma3")), "recipes": "xnnpack-fp32", "context": 128}
    run_id = quiet.start("edgeproof-pipeline/nightly", pipeline=keys | {"gates": {"max_kl": 1e-30}})
    state, log, tasks = quiet.ending(run_id), quiet.log(run_id), quiet.tasks(run_id)
    assert (state["name"], state["message"]) == ("Failed", "1 failed")
    assert tasks.pop("tiny-gemma3 · xnnpack-fp32") == "Failed"
    assert set(tasks.values()) == {"Completed"}
    assert log.count("parity: mean KL") == 1
    (job,) = quiet.api(
        "task_runs/filter",
        {
            "flow_runs": {"id": {"any_": [run_id]}},
            "task_runs": {"state": {"type": {"any_": ["FAILED"]}}},
        },
    )
    reason, advice, command = job["state"]["message"].splitlines()
    assert "your own" in advice
    assert "Nothing was published." in advice
    assert command.startswith("edgeproof convert ")
    assert f"{reason}\n{advice}\n{command}" in log
    assert command in quiet.table(run_id)["data"]
    assert "package · tiny-gemma3 · xnnpack-fp32" in log
    assert not re.search("Traceback|unexpected|NoneType", log)


def test_cancelling_stops_the_stages_and_shows_what_was_published(quiet, tiny, home, tmp_path):
    idle, models = set(quiet.family.alive()), [str(tiny("gemma3")), str(tiny("cohere2"))]
    keys = {"models": models, "recipes": "xnnpack-fp32", "context": 128, "targets": str(tmp_path)}
    run_id = quiet.start("edgeproof-pipeline/nightly", pipeline=keys)
    (stage, *_) = eventually(lambda: stages_among(quiet.family.alive()))
    stage.suspend()  # So that the job cannot finish first.
    cached = {
        "flow_runs": {"id": {"any_": [run_id]}},
        "task_runs": {
            "name": {"any_": ["tiny-gemma3 · xnnpack-fp32"]},
            "state": {"type": {"any_": ["COMPLETED"]}},
        },
    }
    eventually(lambda: quiet.api("task_runs/filter", cached), step=1)
    quiet.api(f"flow_runs/{run_id}/set_state", {"state": {"type": "CANCELLING"}})
    assert quiet.ending(run_id)["type"] == "CANCELLED"
    tasks, place = quiet.tasks(run_id), tmp_path / "tiny-gemma3/xnnpack-fp32"
    assert tasks[f"publish · tiny-gemma3 · xnnpack-fp32 · {place}"] == "Completed"
    assert tasks["tiny-cohere2 · xnnpack-fp32"] == "Cancelled"
    assert set(tasks.values()) == {"Completed", "Cancelled"}
    results = quiet.table(run_id)["data"]
    assert f"Published:\n\n```\n{place}\n" in results
    assert re.search(r"tiny-cohere2 .* \| cancelled \|", results)
    assert "error" not in results.partition("Warnings")[0]
    eventually(lambda: set(quiet.family.alive()) <= idle, 120)
    parent, children = mlflow_runs(home, "prefect.flow_run_id", run_id)
    assert parent.info.status == children["tiny-cohere2, xnnpack-fp32"].info.status == "KILLED"
    assert children["tiny-gemma3, xnnpack-fp32"].info.status == "FINISHED"


def test_a_process_worker_runs_a_deployment(quiet, tiny, home, tmp_path):
    path = tmp_path / "pooled.yaml"
    settings = {
        "name": "pooled",
        "models": str(tiny("gemma3")),
        "recipes": "xnnpack-fp32",
        "context": 128,
    }
    path.write_text(json.dumps(settings | {"targets": "./target"}))
    variables = {"PREFECT_API_URL": f"{quiet.prefect}/api", "PREFECT_WORKER_QUERY_SECONDS": 1}
    with Family(EDGEPROOF_HOME=home, **variables) as family:
        command = [*EDGEPROOF, "deploy", path, "--work-pool", "pool"]
        refused = subprocess.run(command, env=family.environment, capture_output=True, text=True)
        assert refused.returncode == 2
        assert "work-pool create" in refused.stderr
        worker = [sys.executable, "-m", "prefect", "worker", "start", "-p", "pool", "-t", "process"]
        process = subprocess.Popen(worker, env=family.environment, cwd=tmp_path)
        eventually(
            lambda: "pool" in {each["name"] for each in quiet.api("work_pools/filter", {})}, step=1
        )
        subprocess.run(command, env=family.environment, check=True)
        run_id = quiet.start("edgeproof-pipeline/pooled")
        assert quiet.ending(run_id)["type"] == "COMPLETED"
    process.wait()
    assert quiet.api(f"flow_runs/{run_id}")["work_pool_name"] == "pool"
    assert read_manifest(tmp_path / "target/tiny-gemma3/xnnpack-fp32").status == "passed"


def test_a_second_service_in_the_workspace_is_refused(quiet, home, monkeypatch):
    monkeypatch.setenv("EDGEPROOF_HOME", str(home))
    with pytest.raises(InputError, match="already running"):
        up(Pipeline(models="owner/model"), 0, 0)


def test_ctrl_c_stops_everything_even_during_a_run(quiet, tiny, home):
    run_id = quiet.start(
        "edgeproof-convert/nightly", model=str(tiny("gemma2")), recipes=["xnnpack-fp32"]
    )
    eventually(lambda: stages_among(quiet.family.alive()))[0].suspend()
    quiet.process.send_signal(signal.SIGINT)
    assert quiet.process.wait(300) == 0
    assert quiet.process.stderr.read() == ""
    eventually(lambda: not quiet.family.alive(), 60)
    assert mlflow_runs(home, "prefect.flow_run_id", run_id)[0].info.status == "KILLED"
